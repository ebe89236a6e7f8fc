package nfs3

import (
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// Verifier is eight bytes that are only ever compared.
type Verifier uint64

// RangeArgs is the arguments of READ and of COMMIT, where a Count of 0 reaches
// to the end of the file.
type RangeArgs struct {
	Handle vfs.Handle
	Offset uint64
	Count  uint32
}

// Subject implements Args.
func (a *RangeArgs) Subject() vfs.Handle { return a.Handle }

// Code implements xdr.Message.
func (a *RangeArgs) Code(c *xdr.Codec) {
	codeHandle(c, &a.Handle)
	c.Uint64(&a.Offset)
	c.Uint32(&a.Count)
}

// codePayloadLength codes the length word of a payload whose size a count has
// already given.
func codePayloadLength(c *xdr.Codec, count uint32) {
	length := count
	c.Uint32(&length)
	if length != count {
		c.Fail("the data's length differs from its count")
	}
}

// ReadResult is the results of READ. Count bytes of payload follow a success.
//
//	status post_op_attr | count eof length | payload
type ReadResult struct {
	Status
	Attr  PostOp
	Count uint32
	EOF   bool
}

// Code implements xdr.Message.
func (r *ReadResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.Attr.Code(c)
	if ok {
		c.Uint32(&r.Count)
		c.Bool(&r.EOF)
		codePayloadLength(c, r.Count)
	}
}

// Stability says how durable a write is when it is answered.
type Stability uint32

// The stabilities, weakest first.
const (
	Unstable Stability = iota // durable once a COMMIT returns the same verifier
	DataSync
	FileSync
)

func (s *Stability) code(c *xdr.Codec) {
	if xdr.Word(c, s); *s > FileSync {
		c.Fail("an unknown stability")
	}
}

// WriteArgs is the arguments of WRITE. Count bytes of payload follow.
//
//	handle offset:8 count stability length | payload
type WriteArgs struct {
	RangeArgs
	Stability Stability
}

// Code implements xdr.Message.
func (a *WriteArgs) Code(c *xdr.Codec) {
	a.RangeArgs.Code(c)
	a.Stability.code(c)
	codePayloadLength(c, a.Count)
}

// WriteResult is the results of WRITE. Count may be less than was sent.
type WriteResult struct {
	Status
	WCC       WCC
	Count     uint32
	Stability Stability
	Verifier  Verifier
}

// Code implements xdr.Message.
func (r *WriteResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.WCC.Code(c)
	if ok {
		c.Uint32(&r.Count)
		r.Stability.code(c)
		xdr.Hyper(c, &r.Verifier)
	}
}

// CommitResult is the results of COMMIT.
type CommitResult struct {
	Status
	WCC      WCC
	Verifier Verifier
}

// Code implements xdr.Message.
func (r *CommitResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.WCC.Code(c)
	if ok {
		xdr.Hyper(c, &r.Verifier)
	}
}

// ReadLinkResult is the results of READLINK. The path follows a success, as a
// payload of Length bytes.
type ReadLinkResult struct {
	Status
	Attr   PostOp
	Length uint32
}

// Code implements xdr.Message.
func (r *ReadLinkResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.Attr.Code(c)
	if ok {
		c.Uint32(&r.Length)
	}
}
