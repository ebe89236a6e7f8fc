package crfsproto

import (
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// ProcGather takes a Gather, and answers as READ does. It is of the cluster program.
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
