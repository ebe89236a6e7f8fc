// Package oncrpc is ONC RPC (RFC 5531): its messages, the interfaces that every
// transport implements, and the record-marked stream transport.
//
// A message may have one payload: a bulk opaque that is its last item. The
// payload travels beside the XDR bytes, which end with its length word, so the
// XDR layer never copies it and an RDMA transport can place it directly.
package oncrpc

import (
	"context"
	"errors"
)

// Procedure identifies what a call asks for.
type Procedure struct{ Program, Version, Number uint32 }

// Kind is a number that seldom is the same for two procedures.
func (p Procedure) Kind() uint32 { return p.Program*31 + p.Number }

// Auth is an AUTH_SYS credential, or AUTH_NONE if Sys is false.
type Auth struct {
	Sys      bool
	UID, GID uint32
	Groups   []uint32 // the wire carries the first 16
}

// Call is one remote procedure call. Its slices are borrowed until Do returns,
// and by then the peer has lost all access to them.
type Call struct {
	Procedure
	// XID is chosen by the caller, and kept when a call is sent again.
	XID     uint32
	Auth    Auth
	Args    []byte
	Payload []byte

	// MaxResults bounds the results, payload apart. Zero means 512 bytes.
	MaxResults int
	// Into receives the reply's payload.
	Into []byte
	// PayloadAt must be set with Into.
	PayloadAt PayloadLocator
}

// PayloadLocator finds the payload in the arguments or results that begin with
// prefix. It returns the offset that follows the payload's length word, or
// false if there is no payload or prefix is too short to tell.
type PayloadLocator func(prefix []byte) (offset int, ok bool)

// Reply is the answer to a call that the server accepted.
type Reply struct {
	Results      []byte // the caller's to keep
	PayloadBytes int    // how much of Call.Into was filled
}

// ErrDisconnected is wrapped by every error that ended a connection. A call
// that fails with it may or may not have run.
var ErrDisconnected = errors.New("connection lost")

// Conn is the calling end of one connection. It is safe for concurrent use,
// and never reconnects.
type Conn interface {
	// Do makes a call. If ctx ends first the connection is closed, since
	// nothing else can take the call's buffers back from the peer. A call that
	// the server refuses fails with a Refusal.
	Do(ctx context.Context, call *Call) (Reply, error)
	// Done is closed once the connection has ended.
	Done() <-chan struct{}
	Close() error
}

// Monitored is a [Conn] that tells how it fares. Every transport's is one.
type Monitored interface {
	Conn
	// Progress grows whenever anything arrives from the server.
	Progress() uint64
	// Err returns why the connection ended, or nil.
	Err() error
}
