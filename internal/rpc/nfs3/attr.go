package nfs3

import (
	"math"
	"math/bits"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	nanosPerSecond = 1_000_000_000
	permBits       = 0o7777

	// MaxTime is the latest time that the wire carries. The earliest is 0.
	MaxTime vfs.Time = math.MaxUint32*nanosPerSecond + nanosPerSecond - 1

	// AttrBytes is the encoded size of an Attr.
	AttrBytes = 84
)

// fileTypes holds the S_IFMT bits of each ftype3.
var fileTypes = []uint32{
	0, syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFBLK,
	syscall.S_IFCHR, syscall.S_IFLNK, syscall.S_IFSOCK, syscall.S_IFIFO,
}

// codeType codes S_IFMT bits as an ftype3.
func codeType(c *xdr.Codec, bits *uint32) {
	number := max(slices.Index(fileTypes, *bits), 0)
	xdr.Word(c, &number)
	if !c.Decoding() {
		return
	}
	if number == 0 || number >= len(fileTypes) {
		c.Fail("an unknown file type")
		number = 0
	}
	*bits = fileTypes[number]
}

// ClampTime returns the time nearest to t that the wire carries.
func ClampTime(t vfs.Time) vfs.Time { return min(max(t, 0), MaxTime) }

func codeTime(c *xdr.Codec, t *vfs.Time) {
	clamped := ClampTime(*t)
	seconds, nanos := uint32(clamped/nanosPerSecond), uint32(clamped%nanosPerSecond)
	c.Uint32(&seconds)
	c.Uint32(&nanos)
	if c.Decoding() {
		*t = vfs.Time(seconds)*nanosPerSecond + vfs.Time(nanos)
	}
}

func codeHandle(c *xdr.Codec, h *vfs.Handle) { xdr.String(c, h, vfs.MaxHandle) }

// codeOptionalHandle codes a post_op_fh3. The empty handle is the absent one.
func codeOptionalHandle(c *xdr.Codec, h *vfs.Handle) {
	if present := *h != ""; c.Bool(&present) {
		codeHandle(c, h)
	}
}

// Attr is a fattr3. The wire has no Version, so decoding derives one from the
// size and the times of change.
//
//	type mode nlink uid gid size:8 used:8 major minor fsid:8 fileid:8 atime:8 mtime:8 ctime:8
type Attr struct {
	vfs.Attr
	FSID uint64
}

// Code implements xdr.Message.
func (a *Attr) Code(c *xdr.Codec) {
	kind, perm := a.Type(), a.Mode&permBits
	codeType(c, &kind)
	c.Uint32(&perm)
	c.Uint32(&a.Nlink)
	c.Uint32(&a.UID)
	c.Uint32(&a.GID)
	c.Int64(&a.Size)
	c.Int64(&a.UsedBytes)
	c.Uint32(&a.Major)
	c.Uint32(&a.Minor)
	c.Uint64(&a.FSID)
	c.Uint64(&a.Ino)
	codeTime(c, &a.Atime)
	codeTime(c, &a.Mtime)
	codeTime(c, &a.Ctime)
	if !c.Decoding() {
		return
	}
	if a.Size < 0 {
		c.Fail("a size is out of range")
	}
	a.Mode = kind | perm&permBits
	const odd = 0x9e3779b97f4a7c15 // spreads the bits, so that changes do not cancel
	a.Version = uint64(a.Ctime)*odd ^ bits.RotateLeft64(uint64(a.Mtime)*odd, 21) ^ bits.RotateLeft64(uint64(a.Size)*odd, 42)
}

// PostOp is a post_op_attr: attributes that a server may leave out.
type PostOp struct {
	Present bool
	Attr
}

// Code implements xdr.Message.
func (p *PostOp) Code(c *xdr.Codec) {
	if c.Bool(&p.Present) {
		p.Attr.Code(c)
	}
}

// PreOp is a pre_op_attr: what a file was like just before a change.
type PreOp struct {
	Present      bool
	Size         int64
	Mtime, Ctime vfs.Time
}

// WCC is weak cache consistency data. A client whose cache matches Before knows
// that its own call alone led to After, and keeps the cache.
type WCC struct {
	Before PreOp
	After  PostOp
}

// Code implements xdr.Message.
func (w *WCC) Code(c *xdr.Codec) {
	if c.Bool(&w.Before.Present) {
		c.Int64(&w.Before.Size)
		codeTime(c, &w.Before.Mtime)
		codeTime(c, &w.Before.Ctime)
	}
	w.After.Code(c)
}

// codeChange codes a sattr3.
func codeChange(c *xdr.Codec, change *vfs.Change) {
	selects := func(field vfs.Field) bool {
		set := change.Fields&field != 0
		if c.Bool(&set) && c.Decoding() {
			change.Fields |= field
		}
		return set
	}
	if selects(vfs.SetMode) {
		c.Uint32(&change.Mode)
	}
	if selects(vfs.SetUID) {
		c.Uint32(&change.UID)
	}
	if selects(vfs.SetGID) {
		c.Uint32(&change.GID)
	}
	if selects(vfs.SetSize) {
		c.Int64(&change.Size)
	}
	codeTimeChange(c, &change.Fields, vfs.SetAtimeNow, vfs.SetAtime, &change.Atime)
	codeTimeChange(c, &change.Fields, vfs.SetMtimeNow, vfs.SetMtime, &change.Mtime)
}

func codeTimeChange(c *xdr.Codec, fields *vfs.Field, toNow, toGiven vfs.Field, given *vfs.Time) {
	const keep, serverTime, clientTime = 0, 1, 2
	how := keep
	if *fields&toNow != 0 {
		how = serverTime
	} else if *fields&toGiven != 0 {
		how = clientTime
	}
	xdr.Word(c, &how)
	switch how {
	case keep:
	case serverTime:
		*fields |= toNow
	case clientTime:
		*fields |= toGiven
		codeTime(c, given)
	default:
		c.Fail("an unknown way to set a time")
	}
}

// HandleArgs is the arguments of GETATTR, READLINK, FSSTAT, FSINFO and PATHCONF.
type HandleArgs struct{ Handle vfs.Handle }

// Subject implements Args.
func (a *HandleArgs) Subject() vfs.Handle { return a.Handle }

// Code implements xdr.Message.
func (a *HandleArgs) Code(c *xdr.Codec) { codeHandle(c, &a.Handle) }

// GetAttrResult is the results of GETATTR.
type GetAttrResult struct {
	Status
	Attr Attr
}

// Code implements xdr.Message.
func (r *GetAttrResult) Code(c *xdr.Codec) {
	if r.ok(c) {
		r.Attr.Code(c)
	}
}

// SetAttrArgs is the arguments of SETATTR. If Guarded, the change is made only
// while the file's ctime equals Ctime.
type SetAttrArgs struct {
	Handle  vfs.Handle
	Change  vfs.Change
	Guarded bool
	Ctime   vfs.Time
}

// Subject implements Args.
func (a *SetAttrArgs) Subject() vfs.Handle { return a.Handle }

// Code implements xdr.Message.
func (a *SetAttrArgs) Code(c *xdr.Codec) {
	codeHandle(c, &a.Handle)
	codeChange(c, &a.Change)
	if c.Bool(&a.Guarded) {
		codeTime(c, &a.Ctime)
	}
}

// WCCResult is the results of SETATTR, and of REMOVE and RMDIR, where it
// describes the directory.
type WCCResult struct {
	Status
	WCC WCC
}

// Code implements xdr.Message.
func (r *WCCResult) Code(c *xdr.Codec) {
	r.ok(c)
	r.WCC.Code(c)
}

// Rights is a set of things that ACCESS asks about.
type Rights uint32

// The bits of a Rights.
const (
	MayRead Rights = 1 << iota
	MayLookup
	MayModify
	MayExtend
	MayDelete
	MayExecute
)

// AccessArgs is the arguments of ACCESS.
type AccessArgs struct {
	Handle vfs.Handle
	Rights Rights
}

// Subject implements Args.
func (a *AccessArgs) Subject() vfs.Handle { return a.Handle }

// Code implements xdr.Message.
func (a *AccessArgs) Code(c *xdr.Codec) {
	codeHandle(c, &a.Handle)
	xdr.Word(c, &a.Rights)
}

// AccessResult is the results of ACCESS.
type AccessResult struct {
	Status
	Attr   PostOp
	Rights Rights
}

// Code implements xdr.Message.
func (r *AccessResult) Code(c *xdr.Codec) {
	ok := r.ok(c)
	r.Attr.Code(c)
	if ok {
		xdr.Word(c, &r.Rights)
	}
}
