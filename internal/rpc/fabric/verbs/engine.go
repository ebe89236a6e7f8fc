package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/sys/spin"
)

// engine is a domain with its completion queue and its message buffers. It
// serves one connection, or all that a listener has on one device.
//
// Every buffer yields at most one completion, and the queue has room for all of
// them, so no peer can overflow it.
type engine struct {
	layout
	domain  *domain
	queues  *C.struct_shim_queues
	watcher *watcher

	// memory is the receive buffers, then one send buffer for each work.
	memory      *offheap.Mapping
	region      *region
	memoryUsers atomic.Int64 // the engine, and each message not yet released
	works       []work
	freeWorks   chan *work

	srqMu  sync.RWMutex // shared by posts to the shared receive queue
	closed bool

	pollMu  sync.Mutex
	batch   *[C.SHIM_POLL_BATCH]C.struct_shim_completion
	conns   map[C.uint32_t]*conn // by queue pair
	spinner spin.Spinner
}

// layout is the size of an engine.
type layout struct {
	messageBytes, receives, sends int
	shared                        bool
}

const (
	// connSends bounds the operations that one connection has under way.
	connSends   = 16
	sharedSends = 256
)

// newLayout keeps an engine within a quarter of the memory that may be locked,
// or an eighth if it serves one connection.
func newLayout(queue fabric.Queue, shared bool) layout {
	l := layout{messageBytes: queue.MessageBytes, receives: queue.Receives, sends: connSends, shared: shared}
	buffers := int(min(fabric.LockableBytes()/8/int64(l.strideBytes()), 1<<30))
	if shared {
		l.sends, buffers = sharedSends, 2*buffers
	}
	l.sends = max(min(l.sends, buffers/8), 2)
	l.receives = max(min(l.receives, buffers-l.sends), 1)
	return l
}

// strideBytes keeps each buffer on cache lines of its own.
func (l layout) strideBytes() int { return (l.messageBytes + 63) &^ 63 }

func newEngine(d *device, l layout, method grantMethod, counters *fabric.Counters) (*engine, error) {
	domain, err := newDomain(d, method, counters)
	if err != nil {
		return nil, err
	}
	e := &engine{
		layout:    l,
		domain:    domain,
		queues:    new(C.struct_shim_queues),
		works:     make([]work, l.sends),
		freeWorks: make(chan *work, l.sends),
		batch:     new([C.SHIM_POLL_BATCH]C.struct_shim_completion),
		conns:     map[C.uint32_t]*conn{},
	}
	e.memoryUsers.Store(1)
	if err := e.start(); err != nil {
		return nil, errors.Join(err, e.close())
	}
	return e, nil
}

func (e *engine) start() (err error) {
	if e.memory, err = offheap.Alloc("messages", (e.receives+e.sends)*e.strideBytes()); err != nil {
		return err
	}
	if e.region, err = e.domain.register(e.memory.Bytes(), C.SHIM_LOCAL_WRITE); err != nil {
		return err
	}
	for i := range e.works {
		w := &e.works[i]
		w.slot, w.result = e.receives+i, make(chan error, 1)
		e.freeWorks <- w
	}
	sharedReceives := 0
	if e.shared {
		sharedReceives = e.receives
	}
	result := C.shim_create_queues(e.domain.pd, C.int(e.receives+e.sends), C.int(sharedReceives), e.queues)
	if err := checkPinning("create RDMA queues", result); err != nil {
		return err
	}
	for slot := range sharedReceives {
		if err := e.postReceive(0, slot); err != nil {
			return err
		}
	}
	e.watcher, err = watch(e.queues.fd, e.pollUntilIdle)
	return err
}

func (e *engine) buffer(slot int) []byte {
	return e.memory.Bytes()[slot*e.strideBytes():][:e.messageBytes:e.messageBytes]
}

// postReceive posts a buffer to the shared queue, or else to the queue of id.
func (e *engine) postReceive(id C.shim_id, slot int) error {
	e.srqMu.RLock()
	defer e.srqMu.RUnlock()
	if e.closed {
		return nil
	}
	return check("post a receive", C.shim_post_receive(e.queues.srq, id, C.uint64_t(slot), e.region.span(e.buffer(slot))))
}

// releaseMemory unmaps the buffers when their last user has finished.
func (e *engine) releaseMemory() error {
	if e.memoryUsers.Add(-1) > 0 || e.memory == nil {
		return nil
	}
	return e.memory.Close()
}

// close is called once the engine's queue pairs are destroyed.
func (e *engine) close() (err error) {
	if e.watcher != nil {
		err = e.watcher.stop()
	}
	e.srqMu.Lock()
	e.closed = true
	e.srqMu.Unlock()
	return errors.Join(err, check("destroy RDMA queues", C.shim_destroy_queues(e.queues)), e.domain.close(), e.releaseMemory())
}
