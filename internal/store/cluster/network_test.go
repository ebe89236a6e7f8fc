package cluster_test

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// dialling connects from within a life, such as one boot of a server, to the world's servers.
func (w *world) dialling(from context.Context) link.DialOptions {
	return link.DialOptions{Transport: func(u link.URL) (oncrpc.Monitored, error) {
		to := w.listener(u.Host)
		if to == nil {
			return nil, syscall.ECONNREFUSED
		}
		select {
		case <-to.serving:
		case <-to.life.Done():
		}
		c := &wire{world: w, from: from}
		if !to.enter() {
			return nil, syscall.ECONNREFUSED
		}
		c.life, c.end = context.WithCancel(to.life)
		account, err := w.resources.Open(c.end)
		if err == nil {
			c.handler, err = to.admit(oncrpc.Peer{Transport: link.TCP, Account: account, Disconnect: c.end})
		}
		if err != nil {
			panic(err)
		}
		unhook := context.AfterFunc(from, c.end)
		context.AfterFunc(c.life, func() {
			unhook()
			c.mu.Lock() // so no call begins after this
			c.closed = true
			c.mu.Unlock()
			c.calls.Wait()
			c.handler.Close()
			account.Close()
			to.conns.Done()
		})
		return c, nil
	}}
}

// wire is a connection within the process, which a simulated clock can wait for.
type wire struct {
	world    *world
	from     context.Context
	life     context.Context
	end      context.CancelFunc
	handler  oncrpc.Handler
	progress atomic.Uint64

	mu     sync.Mutex
	closed bool
	calls  sync.WaitGroup
}

func (c *wire) Do(ctx context.Context, call *oncrpc.Call) (oncrpc.Reply, error) {
	if err := call.Check(ctx); err != nil {
		return oncrpc.Reply{}, err
	}
	x := &exchange{wire: c, payload: bytes.Clone(call.Payload), answered: make(chan struct{})}
	req := &oncrpc.Request{Procedure: call.Procedure, Args: bytes.Clone(call.Args), Exchange: x}
	c.mu.Lock()
	if !c.closed && c.Err() == nil {
		c.calls.Go(func() {
			if tamper := c.world.tamper.Load(); tamper != nil {
				(*tamper)(req)
			}
			c.handler.Serve(req)
		})
	}
	c.mu.Unlock()
	select {
	case <-x.answered:
		c.progress.Add(1)
		return oncrpc.Reply{Results: x.results, PayloadBytes: copy(call.Into, x.payload)}, x.refusal
	case <-ctx.Done():
		c.end()
	case <-c.life.Done():
	}
	return oncrpc.Reply{}, oncrpc.Interrupted(ctx, oncrpc.ErrDisconnected)
}

func (c *wire) Done() <-chan struct{} { return c.life.Done() }
func (c *wire) Progress() uint64      { return c.progress.Load() }
func (c *wire) Close() error          { c.end(); return nil }

func (c *wire) Err() error {
	if c.life.Err() != nil || c.from.Err() != nil {
		return oncrpc.ErrDisconnected
	}
	return nil
}

type exchange struct {
	wire             *wire
	results, payload []byte
	refusal          error
	answered         chan struct{}
}

func (x *exchange) PayloadBytes() int                    { return len(x.payload) }
func (x *exchange) Payload() ([]byte, error)             { return x.payload, nil }
func (x *exchange) PayloadInto(dst []byte) error         { copy(dst, x.payload); return nil }
func (x *exchange) Buffer(sizeBytes int) ([]byte, error) { return make([]byte, sizeBytes), nil }

func (x *exchange) Refuse(why oncrpc.Refusal) error {
	x.refusal = why
	return x.Reply(nil, nil)
}

func (x *exchange) Reply(results, payload []byte) error {
	if err := x.wire.Err(); err != nil {
		return err
	}
	x.results, x.payload = bytes.Clone(results), bytes.Clone(payload)
	close(x.answered)
	return nil
}
