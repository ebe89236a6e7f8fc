package crfsproto

import (
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

func codeHandle(c *xdr.Codec, h *vfs.Handle) { xdr.String(c, h, vfs.MaxHandle) }

// codeName codes a name or a link's target. The wire allows one byte more than
// the longest that is valid, and a longer one is cut to that, so that the
// store chooses the errno for all that are too long.
func codeName(c *xdr.Codec, name *string, longest int) { codeClipped(c, name, longest+1) }

// codeClipped codes a string, and cuts one that is longer than limit.
func codeClipped(c *xdr.Codec, v *string, limit int) {
	clipped := (*v)[:min(len(*v), limit)]
	if xdr.String(c, &clipped, limit); c.Decoding() {
		*v = clipped
	}
}

// Attr is a file's attributes.
type Attr vfs.Attr

func (a *Attr) Code(c *xdr.Codec) {
	c.Uint64(&a.Ino)
	a.codeMode(c)
	c.Uint32(&a.Nlink)
	c.Uint32(&a.UID)
	c.Uint32(&a.GID)
	c.Uint32(&a.Major)
	c.Uint32(&a.Minor)
	c.Int64(&a.Size)
	c.Int64(&a.UsedBytes)
	xdr.Hyper(c, &a.Atime)
	xdr.Hyper(c, &a.Mtime)
	xdr.Hyper(c, &a.Ctime)
	c.Uint64(&a.Version)
}

// Entry is a file that was found or made.
type Entry vfs.Entry

func (e *Entry) Code(c *xdr.Codec) {
	codeHandle(c, &e.Handle)
	(*Attr)(&e.Attr).Code(c)
}

// Usage is the space and file counts of an export.
type Usage vfs.Usage

func (u *Usage) Code(c *xdr.Codec) {
	c.Uint64(&u.TotalBytes)
	c.Uint64(&u.FreeBytes)
	c.Uint64(&u.TotalFiles)
	c.Uint64(&u.FreeFiles)
}

// Target is a file.
type Target struct{ Handle vfs.Handle }

func (t *Target) Code(c *xdr.Codec) { codeHandle(c, &t.Handle) }

// Name is a name in a directory, or an extended attribute of a file.
type Name struct {
	In   vfs.Handle
	Name string
}

func (n *Name) Code(c *xdr.Codec) {
	codeHandle(c, &n.In)
	codeName(c, &n.Name, max(vfs.MaxName, vfs.MaxXattrName))
}

// SetAttr changes a file's attributes.
type SetAttr struct {
	Handle vfs.Handle
	Change vfs.Change
}

func (s *SetAttr) Code(c *xdr.Codec) {
	codeHandle(c, &s.Handle)
	xdr.Word(c, &s.Change.Fields)
	c.Uint32(&s.Change.Mode)
	c.Uint32(&s.Change.UID)
	c.Uint32(&s.Change.GID)
	c.Int64(&s.Change.Size)
	xdr.Hyper(c, &s.Change.Atime)
	xdr.Hyper(c, &s.Change.Mtime)
}

// ReadDir asks for the entries that follow a cookie.
type ReadDir struct {
	Dir    vfs.Handle
	Cookie uint64
	Limit  int  // at most MaxDirEntries
	Plus   bool // needs PlusListings
}

func (r *ReadDir) Code(c *xdr.Codec) {
	codeHandle(c, &r.Dir)
	c.Uint64(&r.Cookie)
	xdr.Word(c, &r.Limit)
	if hasNextField(c) {
		c.Bool(&r.Plus)
	}
}

// MaxResults bounds the DirPage that answers r.
func (r *ReadDir) MaxResults() int {
	const nameBytes, foundBytes = 24 + vfs.MaxName + 1, 4 + vfs.MaxHandle + 80
	if r.Plus {
		return 12 + r.Limit*(nameBytes+foundBytes)
	}
	return 8 + r.Limit*nameBytes
}

// DirPage is part of a listing.
type DirPage vfs.DirPage

func (p *DirPage) Code(c *xdr.Codec) {
	xdr.Array(c, &p.Entries, MaxDirEntries, func(c *xdr.Codec, e *vfs.DirEntry) {
		xdr.String(c, &e.Name, vfs.MaxName)
		c.Uint64(&e.Ino)
		c.Uint32(&e.Type)
		c.Uint64(&e.Cookie)
	})
	c.Bool(&p.End)
	if p.Found == nil && (!c.Decoding() || !hasNextField(c)) {
		return
	}
	xdr.Array(c, &p.Found, MaxDirEntries, func(c *xdr.Codec, e *vfs.Entry) { (*Entry)(e).Code(c) })
	if len(p.Found) != len(p.Entries) {
		c.Fail("a listing has attributes for only some names")
	}
}

// Make adds a file of any type.
type Make struct {
	At   Name
	Spec vfs.Spec
}

func (m *Make) Code(c *xdr.Codec) {
	m.At.Code(c)
	c.Uint32(&m.Spec.Mode)
	c.Uint32(&m.Spec.Major)
	c.Uint32(&m.Spec.Minor)
	codeName(c, &m.Spec.Target, vfs.MaxLinkTarget)
}

// Link gives a file one more name.
type Link struct {
	Handle vfs.Handle
	At     Name
}

func (l *Link) Code(c *xdr.Codec) {
	codeHandle(c, &l.Handle)
	l.At.Code(c)
}

// Rename moves a name.
type Rename struct {
	From, To Name
	Mode     vfs.RenameMode
}

func (r *Rename) Code(c *xdr.Codec) {
	r.From.Code(c)
	r.To.Code(c)
	xdr.Word(c, &r.Mode)
}

// Bytes is a link's target or the value of an extended attribute.
type Bytes []byte

func (b *Bytes) Code(c *xdr.Codec) { c.Opaque((*[]byte)(b), vfs.MaxXattrValue) }

// SetXattr sets an extended attribute.
type SetXattr struct {
	At    Name
	Value Bytes
	Flags int // of setxattr(2)
}

func (s *SetXattr) Code(c *xdr.Codec) {
	s.At.Code(c)
	s.Value.Code(c)
	xdr.Word(c, &s.Flags)
}

// Names lists a file's extended attributes, in at most MaxXattrsBytes.
type Names []string

func (n *Names) Code(c *xdr.Codec) {
	xdr.Array(c, (*[]string)(n), MaxXattrsBytes/8, func(c *xdr.Codec, name *string) {
		xdr.String(c, name, vfs.MaxXattrName)
	})
}
