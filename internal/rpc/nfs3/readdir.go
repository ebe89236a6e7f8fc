package nfs3

import (
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// EmptyListingBytes is the encoded size of a ReadDirResult without entries.
const EmptyListingBytes = 4 + 4 + AttrBytes + 8 + 4 + 4

// ReadDirArgs is the arguments of READDIR, or of READDIRPLUS if Plus was set
// before coding.
type ReadDirArgs struct {
	Plus      bool
	Dir       vfs.Handle
	Cookie    uint64
	Verifier  Verifier
	NameBytes uint32 // with Plus: a hint that bounds the entries without attributes and handles
	MaxBytes  uint32 // bounds the results
}

// Subject implements Args.
func (a *ReadDirArgs) Subject() vfs.Handle { return a.Dir }

// Code implements xdr.Message.
func (a *ReadDirArgs) Code(c *xdr.Codec) {
	codeHandle(c, &a.Dir)
	c.Uint64(&a.Cookie)
	xdr.Hyper(c, &a.Verifier)
	if a.Plus {
		c.Uint32(&a.NameBytes)
	}
	c.Uint32(&a.MaxBytes)
}

// DirEntry is one name in a listing. Only READDIRPLUS carries the last two
// fields, and it may leave either out.
//
//	1 fileid:8 name cookie:8 | post_op_attr post_op_fh3
type DirEntry struct {
	Ino    uint64
	Name   string
	Cookie uint64
	Attr   PostOp
	Handle vfs.Handle
}

// EncodedBytes returns what the entry adds to a listing.
func (e *DirEntry) EncodedBytes(plus bool) int {
	opaque := func(length int) int { return 4 + length + xdr.Pad(length) }
	size := 4 + 8 + opaque(len(e.Name)) + 8
	if !plus {
		return size
	}
	if e.Attr.Present {
		size += AttrBytes
	}
	if e.Handle != "" {
		size += opaque(len(e.Handle))
	}
	return size + 4 + 4
}

// ReadDirResult is the results of READDIR, or of READDIRPLUS if Plus was set
// before coding.
type ReadDirResult struct {
	Plus bool
	Status
	Dir      PostOp
	Verifier Verifier
	Entries  []DirEntry
	EOF      bool
}

// Code implements xdr.Message.
func (r *ReadDirResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.Dir.Code(c)
	if !ok {
		return
	}
	xdr.Hyper(c, &r.Verifier)
	list(c, &r.Entries, func(e *DirEntry) {
		c.Uint64(&e.Ino)
		xdr.String(c, &e.Name, maxWireName)
		c.Uint64(&e.Cookie)
		if r.Plus {
			e.Attr.Code(c)
			codeOptionalHandle(c, &e.Handle)
		}
	})
	c.Bool(&r.EOF)
}
