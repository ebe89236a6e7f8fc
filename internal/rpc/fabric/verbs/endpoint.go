package verbs

// #include "shim.h"
import "C"

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// endpoint is an rdma_cm id, and the events that concern it.
type endpoint struct {
	id     C.shim_id
	handle C.uintptr_t // names it to the libraries, and is never used again
	events chan event

	// Guarded by the manager's lock.
	onRequest func(*endpoint, event) // only of a listener; must not block
	device    *device
	port      C.uint8_t
}

type event struct {
	kind                               C.enum_shim_event_kind
	private                            []byte
	initiatorDepth, responderResources int
}

// hungUp has a Go name because tests cannot use cgo.
const hungUp = C.SHIM_DISCONNECTED

// manager takes the process's connection events to their endpoints.
var manager struct {
	// The lock also keeps a queue pair from being destroyed while librdmacm,
	// inside shim_next_event, moves it to its next state.
	sync.Mutex
	started    bool
	endpoints  map[C.uintptr_t]*endpoint
	lastHandle C.uintptr_t
}

var (
	errNoDevice = fmt.Errorf("%w: this host has no RDMA device that can be opened; "+
		"check 'rdma link', the rdma_ucm module and ibverbs-providers, or use tcp://", fabric.ErrUnavailable)
	errUnreachable  = errors.New("no RDMA route leads there; use an address of the RDMA network")
	errDisconnected = errors.New("the peer hung up")
	errDeviceGone   = errors.New("the RDMA device failed or was removed")
	errAddressMoved = errors.New("the address moved to another RDMA port")
	errPortDown     = errors.New("the RDMA link went down")
	errQueuePair    = errors.New("the queue pair failed")
)

// failure returns what an event means for a connection, or nil if it goes on.
func (e event) failure() error {
	switch e.kind {
	case C.SHIM_REJECTED:
		reason, _, _ := bytes.Cut(e.private, []byte{0})
		return fmt.Errorf("%w: %s", fabric.ErrRejected, reason)
	case C.SHIM_NO_LISTENER:
		return unix.ECONNREFUSED
	case C.SHIM_UNREACHABLE:
		return errUnreachable
	case hungUp:
		return errDisconnected
	case C.SHIM_DEVICE_GONE:
		return errDeviceGone
	case C.SHIM_ADDRESS_MOVED:
		return errAddressMoved
	case C.SHIM_PORT_DOWN:
		return errPortDown
	case C.SHIM_ACCESS_ERROR:
		return fabric.ErrAccess
	case C.SHIM_QP_ERROR:
		return errQueuePair
	default:
		return nil
	}
}

func newEndpoint(onRequest func(*endpoint, event)) (*endpoint, error) {
	if err := load(); err != nil {
		return nil, err
	}
	manager.Lock()
	defer manager.Unlock()
	if !manager.started {
		var fd C.int
		if C.shim_open_events(&fd) != 0 {
			return nil, errNoDevice
		}
		if _, err := watch(fd, dispatchEvents); err != nil {
			return nil, err
		}
		manager.started, manager.endpoints = true, map[C.uintptr_t]*endpoint{}
	}
	var id C.shim_id
	if err := check("create an RDMA endpoint", C.shim_create_id(0, &id)); err != nil {
		return nil, err
	}
	e := adopt(id)
	e.onRequest = onRequest
	return e, nil
}

// adopt is called with the manager's lock.
func adopt(id C.shim_id) *endpoint {
	manager.lastHandle++
	e := &endpoint{id: id, handle: manager.lastHandle, events: make(chan event, 8)}
	C.shim_set_handle(id, e.handle)
	manager.endpoints[e.handle] = e
	return e
}

func dispatchEvents() {
	for dispatchEvent() {
	}
}

// dispatchEvent reports whether there may be more.
func dispatchEvent() bool {
	manager.Lock()
	defer manager.Unlock()
	var raw C.struct_shim_event
	if result := C.shim_next_event(&raw); result != 0 {
		return unix.Errno(result) == unix.EINTR
	}
	ev := event{
		kind:               raw.kind,
		private:            C.GoBytes(unsafe.Pointer(&raw.private_data[0]), C.int(raw.private_bytes)),
		initiatorDepth:     int(raw.initiator_depth),
		responderResources: int(raw.responder_resources),
	}
	switch e := manager.endpoints[raw.handle]; {
	case ev.kind != C.SHIM_REQUEST:
		e.notify(ev)
	case e != nil:
		e.onRequest(adopt(raw.id), ev)
	default:
		go adopt(raw.id).reject("the server is stopping")
	}
	return true
}

// notify never waits. A full channel already holds an event that ends e.
func (e *endpoint) notify(ev event) {
	if e == nil || ev.kind == C.SHIM_IGNORED {
		return
	}
	select {
	case e.events <- ev:
	default:
	}
}

// step waits for the event that follows a call which has returned result.
func (e *endpoint) step(ctx context.Context, result C.int) (event, error) {
	if errno := unix.Errno(result); errno == unix.ENODEV || errno == unix.EADDRNOTAVAIL {
		return event{}, errUnreachable
	} else if errno != 0 {
		return event{}, errno
	}
	select {
	case ev := <-e.events:
		return ev, ev.failure()
	case <-ctx.Done():
		return event{}, context.Cause(ctx)
	}
}

// maxReasonBytes is the private data of an InfiniBand REJ.
const maxReasonBytes = 148

// reject refuses a request, and destroys e. Either tells the peer.
func (e *endpoint) reject(reason string) {
	data := []byte(reason[:min(len(reason), maxReasonBytes)])
	C.shim_reject(e.id, unsafe.Pointer(unsafe.SliceData(data)), C.uint8_t(len(data)))
	_ = e.destroy()
}

func (e *endpoint) destroy() error {
	manager.Lock()
	delete(manager.endpoints, e.handle)
	manager.Unlock()
	// The id is what keeps the device's context open, so it goes last.
	return errors.Join(e.device.release(), check("destroy an RDMA endpoint", C.shim_destroy_id(e.id)))
}

func (e *endpoint) addresses() (local, peer netip.AddrPort) {
	var rawLocal, rawPeer C.struct_shim_address
	C.shim_addresses(e.id, &rawLocal, &rawPeer)
	return fromAddress(rawLocal), fromAddress(rawPeer)
}

func fromAddress(raw C.struct_shim_address) netip.AddrPort {
	octets := *(*[16]byte)(unsafe.Pointer(&raw.ip))
	ip := netip.AddrFrom4([4]byte(octets[:4]))
	if raw.v6 {
		ip = netip.AddrFrom16(octets).Unmap()
	}
	return netip.AddrPortFrom(ip, uint16(raw.port))
}

// resolve looks up host:port. No host means every IPv4 address.
func resolve(ctx context.Context, address string) (raw C.struct_shim_address, err error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return raw, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	raw.port = C.uint16_t(port)
	if err != nil || host == "" {
		return raw, err
	}
	found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	if err != nil {
		return raw, err
	}
	octets := (*[16]byte)(unsafe.Pointer(&raw.ip))
	for _, candidate := range found {
		if v4 := candidate.IP.To4(); v4 != nil {
			copy(octets[:], v4)
			return raw, nil
		}
	}
	raw.v6 = true
	copy(octets[:], found[0].IP)
	if found[0].Zone == "" {
		return raw, nil
	}
	link, err := net.InterfaceByName(found[0].Zone)
	if err == nil {
		raw.scope = C.uint32_t(link.Index)
	}
	return raw, err
}
