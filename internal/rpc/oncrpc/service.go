package oncrpc

import (
	"fmt"
	"net/netip"
)

// Service is what a transport's listener serves.
type Service interface {
	// Admit is called for each new connection. An error closes it.
	Admit(peer Peer) (Handler, error)
}

// Peer is the far end of a served connection.
type Peer struct {
	Transport string         // "tcp", "tls", "rdma" or "shm"
	Addr      netip.AddrPort // not on shm
	Local     netip.AddrPort // not on shm
	Process   *Auth          // only on shm: what the kernel vouches for, with all groups
	Exposer   Exposer        // nil on tcp and tls; usable once Admit has returned
	Account   *Account       // what the connection holds of the server's memory
	// Disconnect ends the connection and the peer's access to this end's
	// memory. It does not wait for calls being served.
	Disconnect func()
}

// Private reports whether no one on the network can read the connection.
func (p Peer) Private() bool { return p.Transport == "tls" || p.Transport == "shm" }

func (p Peer) String() string {
	if p.Process != nil {
		return fmt.Sprintf("user %d on %s", p.Process.UID, p.Transport)
	}
	return fmt.Sprintf("%s on %s", p.Addr, p.Transport)
}

// Handler serves the calls of one connection.
type Handler interface {
	// PayloadAt is the PayloadLocator for the arguments of a procedure.
	PayloadAt(proc Procedure, prefix []byte) (offset int, ok bool)
	// Serve answers one call, exactly once, before it returns. It may block,
	// and is called concurrently.
	Serve(req *Request)
	// Close is called once the connection has ended and no Serve is running.
	Close()
}

// Request is a call being served. It and every slice that it gives out are
// valid until Serve returns.
type Request struct {
	Procedure
	XID  uint32
	Auth Auth
	Args []byte
	Exchange
}

// Exchange is the transport's side of a Request. An error from any method has
// ended the call, and the connection too unless the peer could be told.
type Exchange interface {
	PayloadBytes() int
	// Payload returns the payload in memory that the peer cannot change. One
	// that was too large for a SEND, or on TCP is a page or more, is
	// page-aligned, with capacity up to the next page boundary.
	Payload() ([]byte, error)
	// PayloadInto is the alternative to Payload: it moves the bytes to dst,
	// straight from the peer where the transport can.
	PayloadInto(dst []byte) error
	// Buffer lends page-aligned memory for the reply's payload.
	Buffer(sizeBytes int) ([]byte, error)
	// Reply sends the results, and has finished with both slices on return.
	Reply(results, payload []byte) error
	Refuse(why Refusal) error
}

// Refusal is a server's reason for not running a call.
type Refusal struct {
	Code      RefusalCode
	Low, High uint32 // the versions served, with VersionMismatch
}

// RefusalCode is an accept_stat of RFC 5531, or one of the last two.
type RefusalCode uint32

// The refusal codes.
const (
	ProgramUnavailable RefusalCode = iota + 1
	VersionMismatch
	ProcedureUnavailable
	GarbageArgs
	SystemError
	Denied   // MSG_DENIED
	NeedsTLS // which reaches the caller as ErrNeedsTLS
)

func (r Refusal) Error() string {
	switch r.Code {
	case ProgramUnavailable:
		return "the server does not offer this RPC program"
	case VersionMismatch:
		return fmt.Sprintf("the server offers only versions %d to %d of this RPC program", r.Low, r.High)
	case ProcedureUnavailable:
		return "the server does not offer this RPC procedure"
	case GarbageArgs:
		return "the server could not decode the arguments"
	case Denied:
		return "the server rejected the credentials"
	default:
		return "the server failed to run the call"
	}
}
