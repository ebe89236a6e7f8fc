// Package fabric is the small, verbs-shaped interface beneath RPC-over-RDMA.
// Package verbs implements it on RDMA devices, and package shm between the
// processes of one host.
//
// A [Conn] is a reliable queue pair. It carries messages, which the fabric
// copies at both ends, and one-sided operations, which move bulk data between
// registered memory at one end and granted memory at the other.
//
// Registering and granting are separate. A [Region] only pins memory, so it
// may be cached. A grant gives one connection rights to an exact range, and is
// revoked as soon as its transfer is over.
//
// A message needs a free receive buffer when it arrives. There is no retry: a
// sender that overruns its peer ends the connection. So does an access with a
// wrong key, range or right.
package fabric

import (
	"context"
	"net/netip"
)

// Limits that every fabric shares.
const (
	MaxPrivateBytes = 56
	MaxMessageBytes = 256 << 10
)

// Fabric makes connections. It is safe for concurrent use. An address is
// host:port on verbs, and the path of a socket on shm.
type Fabric interface {
	// Dial connects, and hands private to the listener.
	Dial(ctx context.Context, address string, private []byte, queue Queue) (Conn, error)
	// Listen accepts connections that all share one receive queue.
	Listen(address string, queue Queue) (Listener, error)
	Stats() Stats
}

// Queue sizes the buffers for messages.
type Queue struct {
	// MessageBytes is the largest message that this end sends or receives.
	MessageBytes int
	// Receives is how many buffers to post. Where locked memory is scarce, a
	// fabric posts fewer.
	Receives int
	// ReceivesPerConn ends an accepted connection that occupies more of the
	// shared buffers than this. Zero means no limit.
	ReceivesPerConn int
}

// Listener is safe for concurrent use.
type Listener interface {
	// Accept waits for a peer. After Close it fails with net.ErrClosed.
	Accept() (Request, error)
	// Addr returns an address that Dial takes.
	Addr() string
	// Receives returns how many buffers the connections share.
	Receives() int
	// Close leaves accepted connections open.
	Close() error
}

// Request is a peer that asks to connect. Call either Accept or Reject, once.
type Request interface {
	Peer() Peer
	// Private returns what the peer gave Dial, perhaps with zeros appended.
	Private() []byte
	Accept(private []byte) (Conn, error)
	// Reject fails the peer's Dial with ErrRejected and the start of reason.
	Reject(reason string)
}

// Peer is who dialled.
type Peer struct {
	Addr, Local netip.AddrPort // only on verbs
	Process     *Process       // only on shm
}

// Process is an identity that the kernel vouches for.
type Process struct {
	UID, GID uint32
	Groups   []uint32
}

// Conn is one end of a connection. It is safe for concurrent use, except that
// only one goroutine at a time may be in Receive.
//
// An operation that has returned takes effect before any that starts later.
// One-sided operations block, and have finished with their local memory on
// return. If one fails, or its ctx ends while it is under way, the connection
// has ended.
type Conn interface {
	// Private returns the peer's private data, perhaps with zeros appended.
	Private() []byte
	// Receives returns how many buffers this end posted, or shares.
	Receives() int
	// Domain returns where to register memory for use on this connection.
	Domain() Domain

	// Send copies its three parts into one message. It does not wait for the
	// message to arrive, so one that Close follows at once may be lost.
	Send(ctx context.Context, head, body, tail []byte) error
	// Receive returns the next message. The calling goroutine polls briefly,
	// then sleeps. The end of ctx leaves the connection as it was.
	Receive(ctx context.Context) (Message, error)
	// Release posts a message's buffer again. Every message must be released
	// once, even after Close.
	Release(m Message)

	// Read fills dst from the start of src.
	Read(ctx context.Context, dst Local, src Remote) error
	// Write writes src to the start of dst. The bytes are then sent: neither
	// visible nor durable.
	Write(ctx context.Context, dst Remote, src Local) error
	// WriteImmediate writes head and then body to the start of dst, and tells
	// the peer in a message, which takes a receive buffer. The head needs no
	// registration, and must fit in a message. Either may be empty.
	WriteImmediate(ctx context.Context, dst Remote, head []byte, body Local, immediate uint32) error
	// NativeFlush reports whether this end can send and carry out FLUSH.
	NativeFlush() bool
	// Flush makes earlier writes to a range visible or durable. It needs
	// NativeFlush at both ends.
	Flush(ctx context.Context, r Remote, level FlushLevel) error

	// Grant opens exactly memory, which is not empty, to the peer until
	// Revoke. It needs no Region where Traits.GrantsRegister is set. A fabric
	// that works in software carries out a persistent FLUSH by calling persist.
	// Only the accepting end can give RemotePersist.
	Grant(memory Local, rights Rights, persist PersistFunc) (Remote, error)
	// Revoke returns once the peer can no longer use the key, even if that
	// takes ending the connection. Close revokes every key, after which Revoke
	// only waits for that.
	Revoke(key uint32)

	// Done is closed once the connection has ended, and Err then says why.
	Done() <-chan struct{}
	Err() error
	// Close returns once the peer can no longer touch this end's memory. It
	// may be called more than once, but not from a PersistFunc.
	Close() error
}

// Message is a filled receive buffer.
type Message struct {
	// Bytes is what the peer sent, in memory that it can no longer change. It
	// is valid until Release.
	Bytes []byte

	// WasWrite marks the notice of a WriteImmediate, which has no Bytes.
	WasWrite     bool
	Immediate    uint32
	WrittenBytes int

	// Slot names the buffer to the fabric.
	Slot int
}

// FlushLevel is how far a FLUSH pushes written bytes.
type FlushLevel uint8

// The levels of FLUSH.
const (
	// Visible bytes can be read by the peer's CPU. It needs RemoteWrite.
	Visible FlushLevel = iota + 1
	// Persistent bytes survive what the peer's medium does. It needs
	// RemotePersist.
	Persistent
)
