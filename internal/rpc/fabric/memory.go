package fabric

import (
	"context"

	"github.com/crfs/crfs/internal/sys/offheap"
)

// Domain is a protection domain: memory registered in it can be used on any of
// its connections. It is safe for concurrent use.
type Domain interface {
	Traits() Traits
	// Register pins memory, and gives no peer any right to it. The memory must
	// stay mapped until Deregister. It may fail with ErrUnregistrable or
	// ErrLimit.
	Register(ctx context.Context, memory []byte) (Region, error)
	// Done is closed once no connection can use the domain any more. Its
	// regions must still be deregistered.
	Done() <-chan struct{}
}

// Traits says what registration means in a domain.
type Traits struct {
	// AnyMemory says that operations take any memory, with a nil Region.
	AnyMemory bool
	// LocksPages says that a region counts against RLIMIT_MEMLOCK. Otherwise
	// its size costs nothing.
	LocksPages bool
	// GrantsRegister says that each grant pins its own range anew.
	GrantsRegister bool
}

// Region is registered memory.
type Region interface {
	// Deregister is called once, when no operation or grant uses the region.
	Deregister() error
}

// Local is memory at this end, and a region that holds all of it.
type Local struct {
	Bytes  []byte
	Region Region
}

// Remote is granted memory, as its peer names it.
type Remote struct {
	Key    uint32
	Addr   uint64
	Length uint32
}

// Slice returns length bytes of r, from offset on.
func (r Remote) Slice(offset, length int) Remote {
	return Remote{Key: r.Key, Addr: r.Addr + uint64(offset), Length: uint32(length)}
}

// Rights is what a peer may do to granted memory.
type Rights uint8

// The bits of a Rights.
const (
	RemoteRead Rights = 1 << iota
	RemoteWrite
	// RemotePersist allows a persistent FLUSH. A device gives it only on pmem.
	RemotePersist
)

// PersistFunc makes a range within a grant durable.
type PersistFunc = func(offset, length int) error

// Holds reports whether inner lies wholly within outer.
func Holds(outer, inner []byte) bool {
	return len(inner) <= len(outer) && offheap.Address(inner)-offheap.Address(outer) <= uintptr(len(outer)-len(inner))
}
