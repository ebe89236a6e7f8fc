package pincache

import (
	"context"
	"math"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// Read fills dst from the start of src, by RDMA READ.
func (c *Cache) Read(ctx context.Context, conn fabric.Conn, dst []byte, src fabric.Remote) error {
	return c.inPieces(ctx, conn, dst, src, func(piece fabric.Local, at fabric.Remote) error {
		return conn.Read(ctx, piece, at)
	})
}

// Write writes src to the start of dst, by RDMA WRITE.
func (c *Cache) Write(ctx context.Context, conn fabric.Conn, dst fabric.Remote, src []byte) error {
	return c.inPieces(ctx, conn, src, dst, func(piece fabric.Local, at fabric.Remote) error {
		return conn.Write(ctx, at, piece)
	})
}

// WriteImmediate writes head and body to the start of dst, and tells the peer.
// It is one operation, so the body is pinned whole. The head may be any memory.
func (c *Cache) WriteImmediate(ctx context.Context, conn fabric.Conn, dst fabric.Remote, head, body []byte, immediate uint32) error {
	return c.pinned(ctx, conn, body, func(body fabric.Local) error {
		return conn.WriteImmediate(ctx, dst, head, body, immediate)
	})
}

func (c *Cache) inPieces(ctx context.Context, conn fabric.Conn, memory []byte, remote fabric.Remote,
	move func(fabric.Local, fabric.Remote) error) error {
	if err := fabric.CheckFits(len(memory), remote); err != nil {
		return err
	}
	pieceBytes := math.MaxInt32
	if conn.Domain().Traits().LocksPages {
		pieceBytes = int(min(c.budgetBytes/4-2*int64(c.granuleBytes), 1<<30)) & -pageBytes
	}
	for done := 0; done < len(memory); done += pieceBytes {
		length := min(pieceBytes, len(memory)-done)
		err := c.pinned(ctx, conn, memory[done:done+length], func(piece fabric.Local) error {
			return move(piece, remote.Slice(done, length))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Cache) pinned(ctx context.Context, conn fabric.Conn, memory []byte, use func(fabric.Local) error) error {
	if len(memory) == 0 || conn.Domain().Traits().AnyMemory {
		return use(fabric.Local{Bytes: memory})
	}
	windows := [1]Window{{Memory: memory}}
	if err := c.acquire(ctx, conn, windows[:], forTransfer); err != nil {
		return err
	}
	defer c.release(windows[:])
	return use(windows[0].local())
}
