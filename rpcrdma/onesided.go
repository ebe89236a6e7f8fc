package rpcrdma

import (
	"context"
	"sync"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/pincache"
)

// Put writes src to the start of dst. The bytes are then sent, not yet visible.
func (c *Conn) Put(ctx context.Context, dst oncrpc.Remote, src []byte) error {
	c.meter.Put.Add(len(src))
	return c.completed(ctx, c.write(ctx, fabric.Remote(dst), src))
}

// Get fills dst from the start of src.
func (c *Conn) Get(ctx context.Context, dst []byte, src oncrpc.Remote) error {
	c.meter.Get.Add(len(dst))
	return c.completed(ctx, c.read(ctx, dst, fabric.Remote(src)))
}

// NativeFlush reports whether this end's device can send FLUSH.
func (c *Conn) NativeFlush() bool { return c.conn.NativeFlush() }

// FlushVisible makes earlier Puts to a range visible to the server.
func (c *Conn) FlushVisible(ctx context.Context, r oncrpc.Remote) error {
	return c.flush(ctx, r, fabric.Visible)
}

// FlushDurable makes earlier Puts to a range durable.
func (c *Conn) FlushDurable(ctx context.Context, r oncrpc.Remote) error {
	return c.flush(ctx, r, fabric.Persistent)
}

func (c *Conn) flush(ctx context.Context, r oncrpc.Remote, level fabric.FlushLevel) error {
	c.meter.Flushes.Add(1)
	c.meter.RoundTrips.Add(1)
	return c.completed(ctx, c.conn.Flush(ctx, fabric.Remote(r), level))
}

func (c *Conn) completed(ctx context.Context, err error) error {
	if err != nil {
		return c.abort(ctx, err)
	}
	c.progress.Add(1)
	return nil
}

// exposer opens a server's memory to the peer of one connection.
type exposer struct{ served *servedConn }

func (e exposer) NativeFlush() bool {
	conn := e.served.accepted()
	return conn != nil && conn.NativeFlush()
}

func (e exposer) Expose(memory []byte, rights oncrpc.Rights, persist func(offset, length int) error) (oncrpc.Window, error) {
	s := e.served
	if s.accepted() == nil {
		return nil, oncrpc.ErrDisconnected
	}
	w := &exposure{served: s, window: [1]pincache.Window{{Memory: memory, Rights: fabric.Rights(rights), Persist: persist}}}
	if err := s.Pins.TryGrant(s.conn, w.window[:]); err != nil {
		return nil, err
	}
	s.meter.Exposures.Add(1)
	return w, nil
}

type exposure struct {
	served *servedConn
	window [1]pincache.Window
	once   sync.Once
}

func (w *exposure) Remote() oncrpc.Remote { return oncrpc.Remote(w.window[0].Remote) }

func (w *exposure) Revoke() {
	w.once.Do(func() { w.served.Pins.Revoke(w.served.conn, w.window[:]) })
}
