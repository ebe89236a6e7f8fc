package verbs

// #cgo noescape shim_poll
// #cgo nocallback shim_poll
// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

var (
	errNoAnswer = errors.New("the peer does not answer; its host or the link may be down")
	errFlushed  = errors.New("the queue pair has stopped")
)

// pollUntilIdle runs when the completion channel wakes the engine's watcher. It
// polls on while completions keep coming, then asks to be woken again.
func (e *engine) pollUntilIdle() {
	for {
		for e.poll() || e.spinner.Until(e.tryPoll) {
		}
		if err := check("arm the completion queue", C.shim_arm(e.queues)); err != nil {
			e.pollMu.Lock()
			e.failAll(err)
			e.pollMu.Unlock()
			return
		}
		if !e.poll() {
			e.domain.counters.Sleeps.Add(1)
			return
		}
	}
}

// poll dispatches a batch of completions, and reports whether there were any.
func (e *engine) poll() bool {
	e.pollMu.Lock()
	defer e.pollMu.Unlock()
	return e.pollLocked()
}

// tryPoll is poll, unless another goroutine is polling already.
func (e *engine) tryPoll() bool {
	if !e.pollMu.TryLock() {
		return false
	}
	defer e.pollMu.Unlock()
	return e.pollLocked()
}

func (e *engine) pollLocked() bool {
	count := C.shim_poll(e.queues.cq, &e.batch[0])
	if count < 0 {
		e.failAll(errDeviceGone)
	}
	for i := range count {
		done := &e.batch[i]
		if slot := int(done.id); slot < e.receives {
			e.received(slot, done)
		} else {
			e.works[slot-e.receives].complete(statusOf(done))
		}
	}
	return count > 0
}

func (e *engine) failAll(cause error) {
	for _, c := range e.conns {
		_ = c.End(cause)
	}
}

func (e *engine) received(slot int, done *C.struct_shim_completion) {
	c, err := e.conns[done.qp_number], statusOf(done)
	if c != nil && err == nil {
		if err = c.deliver(slot, done); err == nil {
			return
		}
	}
	// A flushed receive says nothing of the cause, which an event or the
	// completion of a send is about to give.
	if c != nil && !errors.Is(err, errFlushed) {
		_ = c.End(err)
	}
	if e.shared {
		if err := e.postReceive(0, slot); err != nil {
			e.failAll(err)
		}
	}
}

func statusOf(done *C.struct_shim_completion) error {
	switch done.status {
	case C.SHIM_OK:
		return nil
	case C.SHIM_FLUSHED:
		return errFlushed
	case C.SHIM_DENIED:
		return fabric.ErrAccess
	case C.SHIM_NOT_READY:
		return fabric.ErrNotReady
	case C.SHIM_NO_ANSWER:
		return errNoAnswer
	default:
		return fmt.Errorf("RDMA operation failed: %s", C.GoString(C.shim_status_text(done.raw_status)))
	}
}

// pollAll dispatches every completion that is in the queue now, and stops even
// if other connections keep adding more. The poll lock is held.
func (e *engine) pollAll() {
	for batches := (e.receives+e.sends)/len(e.batch) + 1; batches > 0 && e.pollLocked(); batches-- {
	}
}
