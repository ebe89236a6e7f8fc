package crfsproto

import (
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

// Flush is a way to make directly placed data durable, or a set of them.
type Flush uint8

// The ways to flush.
const (
	// FlushByRequest leaves it to the server, as part of the PUBLISH.
	FlushByRequest Flush = 1 << iota
	// FlushByRead follows the writes with a one-sided read.
	FlushByRead
	// FlushNative follows the writes with an RDMA FLUSH to persistence.
	FlushNative
)

// LeaseID names a lease on its connection. No lease has ID 0.
type LeaseID uint64

func codeLeaseIDs(c *xdr.Codec, ids *[]LeaseID) {
	xdr.Array(c, ids, MaxConnLeases, xdr.Hyper[LeaseID])
}

func codeRemote(c *xdr.Codec, r *oncrpc.Remote) {
	c.Uint32(&r.Key)
	c.Uint64(&r.Addr)
	c.Uint32(&r.Length)
}

// Want asks for a lease on fresh space.
type Want struct {
	SizeBytes int // at most vfs.MaxBatchBytes
	Flush     Flush
}

func (w *Want) Code(c *xdr.Codec) {
	xdr.Word(c, &w.SizeBytes)
	xdr.Word(c, &w.Flush)
}

// Lease is fresh space that one connection may write until it publishes or
// releases it.
type Lease struct {
	ID     LeaseID
	Remote oncrpc.Remote
	Probe  oncrpc.Remote // what FlushByRead reads
}

func (l *Lease) Code(c *xdr.Codec) {
	xdr.Hyper(c, &l.ID)
	codeRemote(c, &l.Remote)
	codeRemote(c, &l.Probe)
}

// Publish is a WRITE whose payload lies at the start of a lease, flushed in the
// way that the lease was wanted for. The lease ends, whatever the outcome.
type Publish struct {
	Write Write
	Lease LeaseID
	Next  Want // a size of 0 wants none
}

func (p *Publish) Code(c *xdr.Codec) {
	p.Write.Code(c)
	xdr.Hyper(c, &p.Lease)
	p.Next.Code(c)
}

// Published is the outcome of a Publish, with the next lease if one was to be had.
type Published struct {
	Outcome xdr.Message // what a WRITE would have returned
	Next    Lease
}

func (p *Published) Code(c *xdr.Codec) {
	p.Outcome.Code(c)
	p.Next.Code(c)
}

// Locate asks for a lease on stored bytes, and gives back earlier ones.
type Locate struct {
	Range
	Done []LeaseID
}

func (l *Locate) Code(c *xdr.Codec) {
	l.Range.Code(c)
	codeLeaseIDs(c, &l.Done)
}

// MaxPieces bounds the pieces of a Located.
const MaxPieces = 16

// Piece is the next Remote.Length bytes of a file. One with no checks is a hole.
type Piece struct {
	Remote oncrpc.Remote
	Checks Checks
}

// Located says where the start of a range lies, or all of it.
type Located struct {
	Lease  LeaseID
	Pieces []Piece // with MaxReadRuns checks between them
	End    bool    // the file ends where the pieces do
}

// MaxLocatedBytes bounds the encoding of a Located.
const MaxLocatedBytes = 16 + 20*MaxPieces + 8*MaxReadRuns

func (l *Located) Code(c *xdr.Codec) {
	xdr.Hyper(c, &l.Lease)
	xdr.Array(c, &l.Pieces, MaxPieces, func(c *xdr.Codec, p *Piece) {
		codeRemote(c, &p.Remote)
		p.Checks.Code(c)
	})
	c.Bool(&l.End)
}

// Release gives back leases.
type Release struct{ Done []LeaseID }

func (r *Release) Code(c *xdr.Codec) { codeLeaseIDs(c, &r.Done) }
