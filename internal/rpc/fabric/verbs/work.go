package verbs

// #cgo nocallback shim_post
// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// work is room for one operation in a send queue and in the completion queue,
// with a buffer for what the operation copies.
type work struct {
	slot   int
	poster atomic.Pointer[conn] // nil unless a completion is due
	// awaited says that the poster takes the result, and frees the work.
	awaited bool
	result  chan error
}

var errNoFlush = fmt.Errorf("%w: FLUSH needs a device that has it, and rdma-core 45 or later", errors.ErrUnsupported)

// complete is called with the engine's poll lock.
func (w *work) complete(err error) {
	c := w.poster.Swap(nil)
	if c == nil {
		return
	}
	if errors.Is(err, fabric.ErrNotReady) {
		c.counters.Overruns.Add(1)
	}
	if err != nil {
		err = c.End(err)
	}
	if w.awaited {
		w.result <- err
	} else {
		c.free(w)
	}
}

func (c *conn) free(w *work) {
	c.engine.freeWorks <- w
	<-c.sendQueue
}

func (c *conn) takeWork(ctx context.Context) (*work, error) {
	select {
	case c.sendQueue <- struct{}{}:
	case <-c.Done():
		return nil, c.Err()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	var err error
	select {
	case w := <-c.engine.freeWorks:
		return w, nil
	case <-c.Done():
		err = c.Err()
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	<-c.sendQueue
	return nil, err
}

// post starts an operation, with a copy of inline as its first local span.
func (c *conn) post(ctx context.Context, request C.struct_shim_work, awaited bool, inline ...[]byte) (*work, error) {
	inlineBytes := 0
	for _, part := range inline {
		inlineBytes += len(part)
	}
	if err := fabric.CheckMessage(inlineBytes, c.engine.messageBytes); err != nil {
		return nil, err
	}
	w, err := c.takeWork(ctx)
	if err != nil {
		return nil, err
	}
	buffer := c.engine.buffer(w.slot)[:0]
	for _, part := range inline {
		buffer = append(buffer, part...)
	}
	request.id, request.local[0] = C.uint64_t(w.slot), c.engine.region.span(buffer)
	w.awaited = awaited
	w.poster.Store(c)
	if err := check("post an RDMA operation", C.shim_post(c.endpoint.id, request)); err != nil {
		// The device may have queued it even so, and closing frees it either way.
		_ = c.End(err)
		if !awaited {
			return nil, c.Err()
		}
	}
	return w, nil
}

// run posts an operation, and returns once the device has finished with it. If
// the connection has ended, that takes the end of the queue pair.
func (c *conn) run(ctx context.Context, request C.struct_shim_work, head []byte) error {
	if err := c.Enter(); err != nil {
		return err
	}
	w, err := c.post(ctx, request, true, head)
	if err != nil {
		c.Leave()
		return err
	}
	defer c.free(w)
	if len(w.result) == 0 {
		c.workSpinner.Until(func() bool { c.engine.tryPoll(); return len(w.result) > 0 })
	}
	c.Leave()
	select {
	case err := <-w.result:
		return err
	case <-ctx.Done():
		_ = c.End(context.Cause(ctx))
		return <-w.result // closing completes whatever is left
	}
}

func (c *conn) Send(ctx context.Context, head, body, tail []byte) error {
	if err := c.Enter(); err != nil {
		return err
	}
	defer c.Leave()
	c.counters.Sends.Add(1)
	_, err := c.post(ctx, C.struct_shim_work{opcode: C.SHIM_SEND}, false, head, body, tail)
	return err
}

func (c *conn) Read(ctx context.Context, dst fabric.Local, src fabric.Remote) error {
	c.counters.Reads.Add(1)
	return c.transfer(ctx, C.struct_shim_work{opcode: C.SHIM_READ}, nil, dst, src)
}

func (c *conn) Write(ctx context.Context, dst fabric.Remote, src fabric.Local) error {
	c.counters.Writes.Add(1)
	return c.transfer(ctx, C.struct_shim_work{opcode: C.SHIM_WRITE}, nil, src, dst)
}

func (c *conn) WriteImmediate(ctx context.Context, dst fabric.Remote, head []byte, body fabric.Local, immediate uint32) error {
	c.counters.Writes.Add(1)
	return c.transfer(ctx, C.struct_shim_work{opcode: C.SHIM_WRITE_IMMEDIATE, immediate: C.uint32_t(immediate)}, head, body, dst)
}

func (c *conn) transfer(ctx context.Context, request C.struct_shim_work, head []byte, local fabric.Local, remote fabric.Remote) error {
	if err := fabric.CheckFits(len(head)+len(local.Bytes), remote); err != nil {
		return err
	}
	if len(local.Bytes) > 0 {
		r, err := c.engine.domain.regionOf(local)
		if err != nil {
			return err
		}
		request.local[1] = r.span(local.Bytes)
	}
	request.remote = remoteSpan(remote)
	return c.run(ctx, request, head)
}

func (c *conn) Flush(ctx context.Context, r fabric.Remote, level fabric.FlushLevel) error {
	if !c.nativeFlush {
		return errNoFlush
	}
	c.counters.Flushes.Add(1)
	request := C.struct_shim_work{opcode: C.SHIM_FLUSH, remote: remoteSpan(r), access: C.SHIM_FLUSH_VISIBLE}
	if level == fabric.Persistent {
		request.access = C.SHIM_FLUSH_PERSISTENT
	}
	return c.run(ctx, request, nil)
}

func remoteSpan(r fabric.Remote) C.struct_shim_span {
	return C.struct_shim_span{address: C.uint64_t(r.Addr), length: C.uint32_t(r.Length), key: C.uint32_t(r.Key)}
}
