package verbs

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"unsafe"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

const resolveTimeoutMillis = 5000

// Dial implements [fabric.Fabric].
func (f *Fabric) Dial(ctx context.Context, address string, private []byte, queue fabric.Queue) (fabric.Conn, error) {
	if err := errors.Join(queue.Check(), fabric.CheckPrivate(private)); err != nil {
		return nil, err
	}
	e, err := newEndpoint(nil)
	if err != nil {
		return nil, err
	}
	c, err := f.route(ctx, e, address, queue)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("connect to %s: %w", address, err), e.destroy())
	}
	return c.start(f.options, func() error {
		established, err := e.step(ctx, e.connect(false, private, connSends, connSends))
		if err != nil {
			return fmt.Errorf("connect to %s: %w", address, err)
		}
		c.private = established.private
		return nil
	})
}

// route finds the device that leads to address, and sets a connection up on it.
func (f *Fabric) route(ctx context.Context, e *endpoint, address string, queue fabric.Queue) (*conn, error) {
	if err := fabric.CheckLockable(); err != nil {
		return nil, err
	}
	peer, err := resolve(ctx, address)
	if err != nil {
		return nil, err
	}
	// It becomes part of the route, which the accepting end uses too.
	if site.typeOfService >= 0 {
		if err := check("set the type of service", C.shim_set_type_of_service(e.id, C.uint8_t(site.typeOfService))); err != nil {
			return nil, err
		}
	}
	if _, err := e.step(ctx, C.shim_resolve_address(e.id, &peer, resolveTimeoutMillis)); err != nil {
		return nil, err
	}
	if _, err := e.step(ctx, C.shim_resolve_route(e.id, resolveTimeoutMillis)); err != nil {
		return nil, err
	}
	if err := e.attach(); err != nil {
		return nil, err
	}
	return f.newPrivateConn(e, queue)
}

// newPrivateConn sets up a connection that shares nothing.
func (f *Fabric) newPrivateConn(e *endpoint, queue fabric.Queue) (*conn, error) {
	method := f.methodOn(e.device)
	if method == byExactWindow {
		method = byRegistration // the window would add nothing
	}
	queue.Receives = min(queue.Receives, int(e.device.traits.max_qp_receives))
	engine, err := newEngine(e.device, newLayout(queue, false), method, &f.counters)
	if err != nil {
		return nil, err
	}
	return newConn(e, engine, engine.close)
}

func (f *Fabric) methodOn(d *device) grantMethod {
	switch {
	case f.options.NoWindows || !site.windows || !bool(d.traits.windows):
		return byRegistration
	case bool(d.traits.soft_roce) && !f.options.trustWindows:
		return byExactWindow
	default:
		return byWindow
	}
}

// connect asks for a connection or accepts one, with as many RDMA READs under
// way in each direction as the device allows of those wanted.
func (e *endpoint) connect(accept bool, private []byte, initiatorDepth, responderResources int) C.int {
	traits := &e.device.traits
	return C.shim_connect(e.id, C.bool(accept), unsafe.Pointer(unsafe.SliceData(private)), C.uint8_t(len(private)),
		C.uint8_t(min(initiatorDepth, int(traits.max_initiator_depth))),
		C.uint8_t(min(responderResources, int(traits.max_responder_resources))))
}
