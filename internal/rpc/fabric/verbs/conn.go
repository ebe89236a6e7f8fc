package verbs

// #include "shim.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/spin"
)

// defaultProbeInterval is how often a connection asks its peer's device for an
// acknowledgement. Nothing else reveals that a silent peer's host has died.
const defaultProbeInterval = 15 * time.Second

// lastReceiveTimeout covers devices that never say a queue pair has let go of
// the shared receive queue.
const lastReceiveTimeout = 200 * time.Millisecond

// defaultHangUpTimeout is how long Soft-RoCE may take over the answers that a
// peer sent before it hung up.
const defaultHangUpTimeout = time.Second

type conn struct {
	*fabric.Lifetime
	endpoint    *endpoint
	engine      *engine
	leaveEngine func() error
	counters    *fabric.Counters
	qpNumber    C.uint32_t
	nativeFlush bool
	private     []byte
	closeErr    error

	sendQueue   chan struct{} // holds one for each work taken
	workSpinner spin.Spinner
	grants      grants

	maxHeld        int32 // zero if any number of the engine's buffers will do
	held           atomic.Int32
	inbox          fabric.Inbox
	arrived        chan struct{}
	receiveSpinner spin.Spinner
}

// newConn gives an endpoint its queue pair. If it succeeds, the connection owns
// the endpoint and the engine, and the caller must start it.
func newConn(e *endpoint, engine *engine, leaveEngine func() error) (*conn, error) {
	c := &conn{
		Lifetime:    fabric.NewLifetime(),
		endpoint:    e,
		engine:      engine,
		leaveEngine: leaveEngine,
		counters:    engine.domain.counters,
		sendQueue:   make(chan struct{}, connSends),
		grants:      grants{open: map[uint32]grant{}},
		arrived:     make(chan struct{}, 1),
	}
	// A provider without FLUSH refuses a queue pair that asks for it.
	c.nativeFlush = bool(e.device.traits.flush) && c.createQueuePair(true) == nil
	if !c.nativeFlush {
		if err := c.createQueuePair(false); err != nil {
			return nil, errors.Join(err, leaveEngine())
		}
	}
	engine.pollMu.Lock()
	engine.conns[c.qpNumber] = c
	engine.pollMu.Unlock()
	c.counters.Conns.Add(1)
	return c, nil
}

func (c *conn) ownReceives() int {
	if c.engine.shared {
		return 0
	}
	return c.engine.receives
}

func (c *conn) createQueuePair(flush bool) error {
	var number C.uint32_t
	result := C.shim_create_qp(c.endpoint.id, c.engine.domain.pd, c.engine.queues,
		connSends, C.int(c.ownReceives()), C.bool(flush), &number)
	c.qpNumber = number
	return checkPinning("create a queue pair", result)
}

// start posts the receives and runs handshake. If either fails, it closes c.
func (c *conn) start(options Options, handshake func() error) (_ fabric.Conn, err error) {
	for slot := 0; slot < c.ownReceives() && err == nil; slot++ {
		err = c.engine.postReceive(c.endpoint.id, slot)
	}
	if err == nil {
		err = handshake()
	}
	if err != nil {
		_ = c.End(err)
		c.tearDown(true)
		return nil, errors.Join(err, c.closeErr)
	}
	go c.supervise(options)
	return c, nil
}

func (c *conn) Private() []byte       { return c.private }
func (c *conn) Receives() int         { return c.engine.receives }
func (c *conn) Domain() fabric.Domain { return c.engine.domain }
func (c *conn) NativeFlush() bool     { return c.nativeFlush }

func (c *conn) Close() error {
	_ = c.End(fabric.ErrClosed)
	c.AwaitFinish()
	return c.closeErr
}

// supervise is the connection's one goroutine.
func (c *conn) supervise(options Options) {
	probes := time.NewTicker(cmp.Or(options.probeInterval, defaultProbeInterval))
	defer probes.Stop()
	receivesSettled := !c.engine.shared
	for c.Err() == nil {
		select {
		case ev := <-c.endpoint.events:
			if ev.kind == C.SHIM_LAST_RECEIVE {
				receivesSettled = true
				go c.probe() // it is bound to fail, after the operation that tells why
			} else if err := ev.failure(); err != nil {
				if ev.kind == hungUp && bool(c.endpoint.device.traits.soft_roce) {
					c.awaitAnswers(cmp.Or(options.hangUpTimeout, defaultHangUpTimeout))
				}
				c.engine.poll() // a completion may tell the cause better
				_ = c.End(err)
			}
		case <-probes.C:
			if len(c.sendQueue) == 0 {
				go c.probe()
			}
		case <-c.Done():
		}
	}
	c.tearDown(receivesSettled)
}

// awaitAnswers lets the operations under way finish. A peer that refuses one
// then hangs up, and Soft-RoCE, whose completions come from a kernel worker, can
// report the two in either order.
func (c *conn) awaitAnswers(timeout time.Duration) {
	for limit := time.Now().Add(timeout); len(c.sendQueue) > 0 && c.Err() == nil && time.Now().Before(limit); {
		time.Sleep(time.Millisecond)
	}
}

// probe posts an empty WRITE, which needs no key and which the peer never sees.
// Its failure ends the connection.
func (c *conn) probe() {
	_ = c.run(context.Background(), C.struct_shim_work{opcode: C.SHIM_WRITE}, nil)
}

func (c *conn) tearDown(receivesSettled bool) {
	c.AwaitIdle()
	c.halt()
	C.shim_disconnect(c.endpoint.id)
	if !receivesSettled {
		c.awaitLastReceive()
	}
	// A window holds its queue pair, and a region.
	windowsErr := c.destroyWindows()
	c.destroyQueuePair()
	for m, ok := c.inbox.Pop(); ok; m, ok = c.inbox.Pop() {
		c.Release(m)
	}
	c.closeErr = errors.Join(windowsErr, c.dropGrants(), c.leaveEngine(), c.endpoint.destroy())
	c.counters.Conns.Add(-1)
	c.Finish()
}

// halt stops the queue pair, without a word to the peer.
func (c *conn) halt() { C.shim_halt_qp(c.endpoint.id) }

// awaitLastReceive waits until every shared buffer that the queue pair took is
// in the completion queue. Destroying it sooner would lose those for everyone.
func (c *conn) awaitLastReceive() {
	for limit := time.After(lastReceiveTimeout); ; {
		select {
		case ev := <-c.endpoint.events:
			if ev.kind == C.SHIM_LAST_RECEIVE {
				return
			}
		case <-limit:
			return
		}
	}
}

func (c *conn) destroyQueuePair() {
	e := c.engine
	e.pollMu.Lock()
	defer e.pollMu.Unlock()
	// Some providers discard the completions of a destroyed queue pair, and some
	// add to them until then.
	e.pollAll()
	manager.Lock()
	C.shim_destroy_qp(c.endpoint.id)
	manager.Unlock()
	e.pollAll()
	delete(e.conns, c.qpNumber)
	for i := range e.works {
		if w := &e.works[i]; w.poster.Load() == c {
			w.complete(errFlushed)
		}
	}
}
