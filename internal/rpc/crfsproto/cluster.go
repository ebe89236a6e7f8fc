package crfsproto

import (
	"slices"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// ClusterProgram is what data servers serve, and what a name server serves to them.
// It has no sessions, and a Right takes the place of the Header:
//
//	call | right | arguments... |
//
// A connection starts with HELLO and ATTACH, in which both ends prove a Pass.
// READ, WRITE and the procedures of direct placement then act on the object that
// their OpenID names, and WRITE returns a Receipt.
const ClusterProgram = 0x2c524643

// The cluster program's own procedures, for peers only.
const (
	ProcJoin  Proc = 200 + iota // Join → Joined; to the name server
	ProcSync                    // Sync → Report
	ProcList                    // List → IDs
	ProcPull                    // Pull → Receipt
	ProcLeave                   // Leave → Handover; to the name server
)

// ClusterPayloadAt is PayloadAt for the cluster program.
func ClusterPayloadAt(procedure uint32, prefix []byte) (offset int, ok bool) {
	if Proc(procedure) != ProcWrite {
		return 0, false
	}
	return skipWrite(prefix, rightBytes)
}

// Join asks for a place in the cluster, or takes it up again.
type Join struct {
	Store string // the UUID of the data server's store
	Boot  uint64 // differs at each start
	// Joined is what the store remembers, and zero at first.
	Joined     Joined
	URLs       []string
	Domain     string
	Survives   string
	TotalBytes int64
	Ephemeral  bool // once it has left, it will not be back
}

func (j *Join) Code(c *xdr.Codec) {
	text(c, &j.Store)
	c.Uint64(&j.Boot)
	j.Joined.Code(c)
	xdr.Array(c, &j.URLs, MaxURLs, text)
	text(c, &j.Domain)
	text(c, &j.Survives)
	c.Int64(&j.TotalBytes)
	c.Bool(&j.Ephemeral)
}

// Joined is a data server's place.
type Joined struct {
	Cluster string
	Server  vfs.ServerID
	Heard   Point // the latest of the name server's
}

func (j *Joined) Code(c *xdr.Codec) {
	text(c, &j.Cluster)
	xdr.Word(c, &j.Server)
	j.Heard.Code(c)
}

// Point is a durable record of a name server, and the term in which it was the last.
// A term is a random number, drawn at each start. The record alone would not do:
// an older copy of the store soon counts past it.
type Point struct{ Term, Record uint64 }

func (p *Point) Code(c *xdr.Codec) {
	c.Uint64(&p.Term)
	c.Uint64(&p.Record)
}

// MaxTerms bounds a History.
const MaxTerms = 256

// History is the last Point of each of a name server's latest terms, newest first.
type History []Point

// Includes reports whether the store has all that it had at a point.
func (h History) Includes(p Point) bool {
	return slices.ContainsFunc(h, func(last Point) bool { return last.Term == p.Term && last.Record >= p.Record })
}

// MaxIDs bounds a list of objects.
const MaxIDs = 4096

// IDs is a list of objects.
type IDs []vfs.ObjectID

// MaxIDsBytes bounds the encoding of IDs.
const MaxIDsBytes = 4 + 8*MaxIDs

func (ids *IDs) Code(c *xdr.Codec) {
	xdr.Array(c, (*[]vfs.ObjectID)(ids), MaxIDs, xdr.Hyper[vfs.ObjectID])
}

// Sync has a data server delete objects, and report. It refuses a History that lacks
// the last Point that it heard of: that name server may not know all that is published.
type Sync struct {
	History History
	Delete  IDs
}

func (s *Sync) Code(c *xdr.Codec) {
	xdr.Array(c, (*[]Point)(&s.History), MaxTerms, func(c *xdr.Codec, p *Point) { p.Code(c) })
	s.Delete.Code(c)
}

// Report is a data server's state after a Sync.
type Report struct {
	Boot                    uint64
	TotalBytes, FreeBytes   int64
	WrittenBytes, ReadBytes uint64 // since the boot
	Writes                  uint32 // under way
	Problem                 string // why it cannot take writes
	// Fresh is objects written since the last report. With Forgot, some are left out for good.
	Fresh   IDs
	Forgot  bool
	Damaged IDs // that it holds, and has found to be so
}

// MaxReportBytes bounds the encoding of a Report.
const MaxReportBytes = 64 + MaxText + 2*MaxIDsBytes

func (r *Report) Code(c *xdr.Codec) {
	c.Uint64(&r.Boot)
	c.Int64(&r.TotalBytes)
	c.Int64(&r.FreeBytes)
	c.Uint64(&r.WrittenBytes)
	c.Uint64(&r.ReadBytes)
	c.Uint32(&r.Writes)
	text(c, &r.Problem)
	r.Fresh.Code(c)
	c.Bool(&r.Forgot)
	r.Damaged.Code(c)
}

// List asks for a data server's objects, in order.
type List struct {
	From  vfs.ObjectID
	Count int
}

func (l *List) Code(c *xdr.Codec) {
	xdr.Hyper(c, &l.From)
	xdr.Word(c, &l.Count)
}

// Pull has a data server fetch an object from the first of some others that has it, and keep it under a new ID.
type Pull struct {
	From []Source
	ID   vfs.ObjectID
}

func (p *Pull) Code(c *xdr.Codec) {
	xdr.Array(c, &p.From, vfs.MaxCopies, func(c *xdr.Codec, s *Source) { s.Code(c) })
	xdr.Hyper(c, &p.ID)
}

// Leave says that a data server is about to stop. It is repeated until the Handover is done.
type Leave struct {
	Server vfs.ServerID
	Boot   uint64
	Last   bool // its time is up
}

func (l *Leave) Code(c *xdr.Codec) {
	xdr.Word(c, &l.Server)
	c.Uint64(&l.Boot)
	c.Bool(&l.Last)
}

// Handover is how far a server that is leaving has come.
type Handover struct {
	Done    bool // nothing more can be handed over
	Sole    bool // it has data that no other server does
	Retired bool
}

func (h *Handover) Code(c *xdr.Codec) {
	c.Bool(&h.Done)
	c.Bool(&h.Sole)
	c.Bool(&h.Retired)
}
