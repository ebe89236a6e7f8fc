package nfs3

import (
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// FSStatResult is the results of FSSTAT. What is available is what the caller
// may use of what is free.
type FSStatResult struct {
	Status
	Attr                                  PostOp
	TotalBytes, FreeBytes, AvailableBytes uint64
	TotalFiles, FreeFiles, AvailableFiles uint64
	SteadySeconds                         uint32
}

// Code implements xdr.Message.
func (r *FSStatResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.Attr.Code(c)
	if !ok {
		return
	}
	for _, count := range []*uint64{&r.TotalBytes, &r.FreeBytes, &r.AvailableBytes, &r.TotalFiles, &r.FreeFiles, &r.AvailableFiles} {
		c.Uint64(count)
	}
	c.Uint32(&r.SteadySeconds)
}

// Transfer is the sizes of READ or WRITE that a server takes.
type Transfer struct{ MaxBytes, PreferredBytes, MultipleBytes uint32 }

func (t *Transfer) code(c *xdr.Codec) {
	c.Uint32(&t.MaxBytes)
	c.Uint32(&t.PreferredBytes)
	c.Uint32(&t.MultipleBytes)
}

// The bits of FSInfoResult.Properties.
const (
	HasLinks    = 0x01
	HasSymlinks = 0x02
	Homogeneous = 0x08
	CanSetTime  = 0x10
)

// FSInfoResult is the results of FSINFO.
type FSInfoResult struct {
	Status
	Attr              PostOp
	Read, Write       Transfer
	PreferredDirBytes uint32
	MaxFileBytes      uint64
	TimeStep          vfs.Time
	Properties        uint32
}

// Code implements xdr.Message.
func (r *FSInfoResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.Attr.Code(c)
	if !ok {
		return
	}
	r.Read.code(c)
	r.Write.code(c)
	c.Uint32(&r.PreferredDirBytes)
	c.Uint64(&r.MaxFileBytes)
	codeTime(c, &r.TimeStep)
	c.Uint32(&r.Properties)
}

// PathConfResult is the results of PATHCONF.
type PathConfResult struct {
	Status
	Attr                            PostOp
	MaxLinks, MaxName               uint32
	NoTruncation, ChownRestricted   bool
	CaseInsensitive, CasePreserving bool
}

// Code implements xdr.Message.
func (r *PathConfResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.Attr.Code(c)
	if !ok {
		return
	}
	c.Uint32(&r.MaxLinks)
	c.Uint32(&r.MaxName)
	for _, flag := range []*bool{&r.NoTruncation, &r.ChownRestricted, &r.CaseInsensitive, &r.CasePreserving} {
		c.Bool(flag)
	}
}
