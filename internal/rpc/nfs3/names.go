package nfs3

import (
	"syscall"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// maxWireName is longer than any name, so that one which is merely too long
// gets NFS3ERR_NAMETOOLONG and not a decoding error.
const maxWireName = 4096

// Where is a diropargs3, and the arguments of LOOKUP, REMOVE and RMDIR.
type Where struct {
	Dir  vfs.Handle
	Name string
}

// Subject implements Args.
func (w *Where) Subject() vfs.Handle { return w.Dir }

// Code implements xdr.Message.
func (w *Where) Code(c *xdr.Codec) {
	codeHandle(c, &w.Dir)
	xdr.String(c, &w.Name, maxWireName)
}

// LookupResult is the results of LOOKUP.
type LookupResult struct {
	Status
	Handle    vfs.Handle
	Attr, Dir PostOp
}

// Code implements xdr.Message.
func (r *LookupResult) Code(c *xdr.Codec) {
	if r.ok(c) {
		codeHandle(c, &r.Handle)
		r.Attr.Code(c)
	}
	r.Dir.Code(c)
}

// CreateMode says what CREATE does about a name that exists.
type CreateMode uint32

// The create modes.
const (
	Unchecked CreateMode = iota // use the file that is there
	Guarded                     // fail
	Exclusive                   // fail, unless a call with the same verifier made it
)

// CreateArgs is the arguments of CREATE. Exclusive has a Verifier in place of
// the Change.
type CreateArgs struct {
	Where
	Mode     CreateMode
	Change   vfs.Change
	Verifier Verifier
}

// Code implements xdr.Message.
func (a *CreateArgs) Code(c *xdr.Codec) {
	a.Where.Code(c)
	xdr.Word(c, &a.Mode)
	switch a.Mode {
	case Unchecked, Guarded:
		codeChange(c, &a.Change)
	case Exclusive:
		xdr.Hyper(c, &a.Verifier)
	default:
		c.Fail("an unknown create mode")
	}
}

// MkdirArgs is the arguments of MKDIR.
type MkdirArgs struct {
	Where
	Change vfs.Change
}

// Code implements xdr.Message.
func (a *MkdirArgs) Code(c *xdr.Codec) {
	a.Where.Code(c)
	codeChange(c, &a.Change)
}

// SymlinkArgs is the arguments of SYMLINK. The path follows, as a payload of
// Length bytes.
type SymlinkArgs struct {
	Where
	Change vfs.Change
	Length uint32
}

// Code implements xdr.Message.
func (a *SymlinkArgs) Code(c *xdr.Codec) {
	a.Where.Code(c)
	codeChange(c, &a.Change)
	c.Uint32(&a.Length)
}

// MknodArgs is the arguments of MKNOD.
type MknodArgs struct {
	Where
	Type         uint32 // S_IFMT bits
	Change       vfs.Change
	Major, Minor uint32
}

// Code implements xdr.Message.
func (a *MknodArgs) Code(c *xdr.Codec) {
	a.Where.Code(c)
	codeType(c, &a.Type)
	switch a.Type {
	case syscall.S_IFBLK, syscall.S_IFCHR:
		codeChange(c, &a.Change)
		c.Uint32(&a.Major)
		c.Uint32(&a.Minor)
	case syscall.S_IFSOCK, syscall.S_IFIFO:
		codeChange(c, &a.Change)
	}
}

// MakeResult is the results of CREATE, MKDIR, SYMLINK and MKNOD. A server may
// leave the handle out, and it is then empty.
type MakeResult struct {
	Status
	Handle vfs.Handle
	Attr   PostOp
	Dir    WCC
}

// Code implements xdr.Message.
func (r *MakeResult) Code(c *xdr.Codec) {
	if r.ok(c) {
		codeOptionalHandle(c, &r.Handle)
		r.Attr.Code(c)
	}
	r.Dir.Code(c)
}

// RenameArgs is the arguments of RENAME.
type RenameArgs struct{ From, To Where }

// Subject implements Args.
func (a *RenameArgs) Subject() vfs.Handle { return a.From.Dir }

// Code implements xdr.Message.
func (a *RenameArgs) Code(c *xdr.Codec) {
	a.From.Code(c)
	a.To.Code(c)
}

// RenameResult is the results of RENAME.
type RenameResult struct {
	Status
	FromDir, ToDir WCC
}

// Code implements xdr.Message.
func (r *RenameResult) Code(c *xdr.Codec) {
	r.ok(c)
	r.FromDir.Code(c)
	r.ToDir.Code(c)
}

// LinkArgs is the arguments of LINK.
type LinkArgs struct {
	Handle vfs.Handle
	To     Where
}

// Subject implements Args.
func (a *LinkArgs) Subject() vfs.Handle { return a.Handle }

// Code implements xdr.Message.
func (a *LinkArgs) Code(c *xdr.Codec) {
	codeHandle(c, &a.Handle)
	a.To.Code(c)
}

// LinkResult is the results of LINK.
type LinkResult struct {
	Status
	Attr PostOp
	Dir  WCC
}

// Code implements xdr.Message.
func (r *LinkResult) Code(c *xdr.Codec) {
	r.ok(c)
	r.Attr.Code(c)
	r.Dir.Code(c)
}
