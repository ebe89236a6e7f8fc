package verbs

// #include "shim.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/chans"
)

const backlog = 1024

type listener struct {
	fabric   *Fabric
	address  string
	queue    fabric.Queue
	layout   layout
	requests chan *request
	closed   chan struct{}
	close    func() error

	binding  sync.Mutex
	endpoint *endpoint // nil while the address is on no device, and once closed

	mu      sync.Mutex
	engines map[*device]*sharedEngine
}

// sharedEngine lasts while a listener has connections on its device.
type sharedEngine struct {
	*engine
	users int
}

// Listen implements [fabric.Fabric].
func (f *Fabric) Listen(address string, queue fabric.Queue) (fabric.Listener, error) {
	if err := queue.Check(); err != nil {
		return nil, err
	}
	l := &listener{
		fabric:   f,
		queue:    queue,
		layout:   newLayout(queue, true),
		requests: make(chan *request, backlog),
		closed:   make(chan struct{}),
		engines:  map[*device]*sharedEngine{},
	}
	l.close = sync.OnceValue(l.stop)
	var err error
	if l.endpoint, err = l.bind(address); err != nil {
		return nil, err
	}
	bound, _ := l.endpoint.addresses()
	l.address = bound.String()
	return l, nil
}

func (l *listener) bind(address string) (*endpoint, error) {
	e, err := newEndpoint(l.enqueue)
	if err != nil {
		return nil, err
	}
	if err := e.listen(address); err != nil {
		return nil, errors.Join(fmt.Errorf("listen on %s: %w", address, err), e.destroy())
	}
	return e, nil
}

func (e *endpoint) listen(address string) error {
	local, err := resolve(context.Background(), address)
	if err != nil {
		return err
	}
	switch errno := unix.Errno(C.shim_listen(e.id, &local, backlog)); errno {
	case 0:
		return nil
	case unix.ENODEV, unix.EADDRNOTAVAIL:
		return fmt.Errorf("%w; use an address of an RDMA device, which 'rdma link' lists, or 0.0.0.0", errno)
	default:
		return errno
	}
}

// bound returns the endpoint that listens, and makes a new one if it was lost.
func (l *listener) bound() (_ *endpoint, err error) {
	l.binding.Lock()
	defer l.binding.Unlock()
	if chans.Closed(l.closed) {
		return nil, net.ErrClosed
	}
	if l.endpoint == nil {
		// A driver may be waiting for this process to let go of its device.
		C.shim_forget_lost_devices()
		l.endpoint, err = l.bind(l.address)
	}
	return l.endpoint, err
}

func (l *listener) unbind() error {
	l.binding.Lock()
	defer l.binding.Unlock()
	e := l.endpoint
	if l.endpoint = nil; e == nil {
		return nil
	}
	return e.destroy()
}

func (l *listener) Addr() string  { return l.address }
func (l *listener) Receives() int { return l.layout.receives }
func (l *listener) Close() error  { return l.close() }

func (l *listener) enqueue(e *endpoint, ev event) {
	select {
	case l.requests <- &request{l, e, ev}:
	default:
		go e.reject("too many peers are connecting")
	}
}

// Accept fails while the address is on no device, and works again once it is.
func (l *listener) Accept() (fabric.Request, error) {
	e, err := l.bound()
	if err != nil {
		return nil, err
	}
	select {
	case r := <-l.requests:
		return r, nil
	case ev := <-e.events:
		return nil, fmt.Errorf("listen on %s: %w", l.address, errors.Join(ev.failure(), l.unbind()))
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) stop() error {
	close(l.closed)
	err := l.unbind()
	for {
		select {
		case r := <-l.requests:
			r.Reject("the server is stopping")
		default:
			return err
		}
	}
}

// newConn sets up a connection on the engine of its device.
func (l *listener) newConn(e *endpoint) (*conn, error) {
	if err := e.attach(); err != nil {
		return nil, err
	}
	d, method := e.device, l.fabric.methodOn(e.device)
	if method == byRegistration || int(d.traits.max_srq_receives) < l.layout.receives {
		queue := l.queue
		if queue.ReceivesPerConn > 0 {
			queue.Receives = min(queue.Receives, queue.ReceivesPerConn)
		}
		return l.fabric.newPrivateConn(e, queue)
	}
	engine, err := l.joinEngine(d, method)
	if err != nil {
		return nil, err
	}
	c, err := newConn(e, engine, func() error { return l.leaveEngine(d) })
	if err == nil {
		c.maxHeld = int32(l.queue.ReceivesPerConn)
	}
	return c, err
}

func (l *listener) joinEngine(d *device, method grantMethod) (*engine, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.engines[d] == nil {
		engine, err := newEngine(d, l.layout, method, &l.fabric.counters)
		if err != nil {
			return nil, err
		}
		l.engines[d] = &sharedEngine{engine: engine}
	}
	l.engines[d].users++
	return l.engines[d].engine, nil
}

func (l *listener) leaveEngine(d *device) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	shared := l.engines[d]
	if shared.users--; shared.users > 0 {
		return nil
	}
	delete(l.engines, d)
	return shared.close()
}

type request struct {
	listener *listener
	endpoint *endpoint
	event    event
}

func (r *request) Peer() fabric.Peer {
	local, peer := r.endpoint.addresses()
	return fabric.Peer{Addr: peer, Local: local}
}

func (r *request) Private() []byte      { return r.event.private }
func (r *request) Reject(reason string) { r.endpoint.reject(reason) }

// Accept does not wait for the peer to confirm. If it never does, the
// connection ends.
func (r *request) Accept(private []byte) (fabric.Conn, error) {
	var c *conn
	err := cmp.Or(fabric.CheckPrivate(private), fabric.CheckLockable())
	if err == nil {
		c, err = r.listener.newConn(r.endpoint)
	}
	if err != nil {
		r.Reject(err.Error())
		return nil, err
	}
	c.private = r.event.private
	return c.start(r.listener.fabric.options, func() error {
		initiatorDepth := min(max(r.event.initiatorDepth, 1), connSends)
		return check("accept a connection", r.endpoint.connect(true, private, initiatorDepth, r.event.responderResources))
	})
}
