package verbs

// #include "shim.h"
import "C"

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// device is a context that librdmacm has opened. It is watched for events for
// as long as an endpoint uses it.
type device struct {
	context C.shim_context
	traits  C.struct_shim_device
	watcher *watcher
	users   int
}

var devices = struct {
	sync.Mutex
	open map[C.shim_context]*device
}{open: map[C.shim_context]*device{}}

// attach finds the device that a resolved or requesting endpoint is on.
func (e *endpoint) attach() error {
	var port C.uint8_t
	context := C.shim_context_of(e.id, &port)
	if context == 0 {
		return errUnreachable
	}
	d, err := holdDevice(context)
	manager.Lock()
	defer manager.Unlock()
	e.device, e.port = d, port
	return err
}

func holdDevice(context C.shim_context) (_ *device, err error) {
	devices.Lock()
	defer devices.Unlock()
	d := devices.open[context]
	if d == nil {
		d = &device{context: context}
		if err := check("query the RDMA device", C.shim_query_device(context, &d.traits)); err != nil {
			return nil, err
		}
		if described := describe(&d.traits); described.Unusable != "" {
			return nil, fmt.Errorf("%w: %s is %s; use InfiniBand, RoCE or tcp://", fabric.ErrUnavailable, described.Name, described.Unusable)
		}
		if err := unix.SetNonblock(int(d.traits.async_fd), true); err != nil {
			return nil, fmt.Errorf("watch the RDMA device: %w", err)
		}
		// What happened while nobody watched must not end a new connection.
		d.dispatchEvents()
		if d.watcher, err = watch(d.traits.async_fd, d.dispatchEvents); err != nil {
			return nil, err
		}
		devices.open[context] = d
	}
	d.users++
	return d, nil
}

func (d *device) release() error {
	if d == nil {
		return nil
	}
	devices.Lock()
	defer devices.Unlock()
	if d.users--; d.users > 0 {
		return nil
	}
	delete(devices.open, d.context)
	return d.watcher.stop()
}

func (d *device) dispatchEvents() {
	var raw C.struct_shim_event
	for C.shim_next_device_event(d.context, &raw) == 0 {
		manager.Lock()
		if raw.handle != 0 {
			manager.endpoints[raw.handle].notify(event{kind: raw.kind})
		} else {
			for _, e := range manager.endpoints {
				if e.device == d && (raw.port == 0 || raw.port == e.port) {
					e.notify(event{kind: raw.kind})
				}
			}
		}
		manager.Unlock()
	}
}
