package oncrpc

import (
	"context"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// Remote is memory that a server has opened to one connection. Like Rights, it
// is no alias only because public packages expose it under both names.
type Remote fabric.Remote

// Slice returns length bytes of r, from offset on.
func (r Remote) Slice(offset, length int) Remote {
	return Remote(fabric.Remote(r).Slice(offset, length))
}

// Rights is what a peer may do to exposed memory.
type Rights fabric.Rights

// The bits of a Rights. Ask for RemotePersist only on real pmem.
const (
	RemoteRead    = Rights(fabric.RemoteRead)
	RemoteWrite   = Rights(fabric.RemoteWrite)
	RemotePersist = Rights(fabric.RemotePersist)
)

// Exposer opens a server's memory to the one-sided operations of one peer.
type Exposer interface {
	// NativeFlush reports whether this end's device carries out FLUSH.
	NativeFlush() bool
	// Expose opens exactly memory, and only to this connection. A fabric that
	// works in software carries out a persistent FLUSH by calling persist with
	// the range within memory; persist is nil without RemotePersist.
	Expose(memory []byte, rights Rights, persist func(offset, length int) error) (Window, error)
}

// Window is exposed memory.
type Window interface {
	Remote() Remote
	// Revoke returns once the peer can no longer touch the memory, even if
	// that takes ending the connection.
	Revoke()
}

// OneSided is a [Conn] that can reach exposed memory without its server's
// help. Operations on one connection take effect in order. Any error, and the
// end of ctx, closes the connection.
type OneSided interface {
	// Put writes src to the start of dst. The bytes are then sent: neither
	// visible nor durable.
	Put(ctx context.Context, dst Remote, src []byte) error
	// Get fills dst from the start of src. Earlier Puts are then visible.
	Get(ctx context.Context, dst []byte, src Remote) error
	// NativeFlush reports whether this end's device can send FLUSH.
	NativeFlush() bool
	// FlushVisible makes earlier Puts to a range visible to the server.
	FlushVisible(ctx context.Context, r Remote) error
	// FlushDurable makes earlier Puts to a range durable.
	FlushDurable(ctx context.Context, r Remote) error
}
