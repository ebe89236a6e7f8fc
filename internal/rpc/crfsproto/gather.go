package crfsproto

import (
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// MaxMapLength is the most bytes that one MAP describes.
const MaxMapLength = 32 << 20

// MapRange asks where some bytes of a view of an open file are. The offsets in
// it, and in the Map, are the view's.
type MapRange struct {
	ID     OpenID
	Stride vfs.Stride
	Offset int64
	Length int
}

func (r *MapRange) Code(c *xdr.Codec) {
	xdr.Hyper(c, &r.ID)
	c.Int64(&r.Stride.Start)
	c.Int64(&r.Stride.RecordBytes)
	c.Int64(&r.Stride.StepBytes)
	c.Int64(&r.Offset)
	xdr.Word(c, &r.Length)
	if c.Decoding() && (r.Length > MaxMapLength || !r.Stride.Valid()) {
		c.Fail("a map is too long, or its stride is wrong")
	}
}

// ProcGather, of the cluster program, takes a Gather and answers as READ does.
const ProcGather Proc = 220

// Slice is some of the bytes that a right covers, from Skip bytes into them.
type Slice struct {
	Right        Right
	Skip, Length int
}

// Gather asks one data server for slices of its objects, back to back.
type Gather []Slice

// Length returns the bytes of all the slices.
func (g Gather) Length() (bytes int) {
	for _, p := range g {
		bytes += p.Length
	}
	return bytes
}

func (g *Gather) Code(c *xdr.Codec) {
	xdr.Array(c, (*[]Slice)(g), MaxMapRanges, func(c *xdr.Codec, p *Slice) {
		p.Right.Code(c)
		xdr.Word(c, &p.Skip)
		xdr.Word(c, &p.Length)
	})
	if c.Decoding() && g.Length() > vfs.MaxBatchBytes {
		c.Fail("a read is too long")
	}
}
