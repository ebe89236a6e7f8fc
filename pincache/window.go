package pincache

import (
	"context"
	"math"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// Window is memory to open to a peer. One without Memory is skipped.
type Window struct {
	Memory  []byte
	Rights  fabric.Rights
	Persist fabric.PersistFunc
	// Remote is set by Grant: it is what to tell the peer.
	Remote fabric.Remote

	pin  *pin
	why  purpose
	open bool
}

func (w *Window) local() fabric.Local {
	if w.pin == nil {
		return fabric.Local{Bytes: w.Memory}
	}
	return fabric.Local{Bytes: w.Memory, Region: w.pin.region}
}

// Grant opens all the windows to conn's peer, or none, and waits for room to
// pin them. A caller that holds windows must not wait here for more.
func (c *Cache) Grant(ctx context.Context, conn fabric.Conn, windows []Window) error {
	return c.acquire(ctx, conn, windows, forCall)
}

// TryGrant is Grant for windows that may stay open for long. It fails with
// fabric.ErrLimit rather than wait, or take more than half of the budget.
func (c *Cache) TryGrant(conn fabric.Conn, windows []Window) error {
	return c.attempt(context.Background(), conn, windows, forLease)
}

// Revoke returns once the peer can no longer touch the windows. It must follow
// every grant, even on a closed connection, and skips windows that are not open.
func (c *Cache) Revoke(conn fabric.Conn, windows []Window) {
	pinned := false
	for i := range windows {
		w := &windows[i]
		if w.open {
			conn.Revoke(w.Remote.Key)
			w.open = false
		}
		pinned = pinned || w.pin != nil
	}
	if pinned {
		c.release(windows)
	}
}

// MaxGrantBytes returns how much one Grant on conn can open within the budget.
// A larger one waits to be alone, and then works only if the kernel agrees.
func (c *Cache) MaxGrantBytes(conn fabric.Conn) int {
	if !conn.Domain().Traits().LocksPages {
		return math.MaxInt32
	}
	return int(min(c.budgetBytes/4*3-4*int64(c.granuleBytes), math.MaxInt32))
}
