package vfs

import (
	"slices"
	"syscall"
)

// Limits on names and handles, in bytes.
const (
	MaxHandle     = 64
	MaxName       = 255
	MaxLinkTarget = 4095
	MaxXattrName  = 255
	MaxXattrValue = 64 << 10
)

// Handle names a file for as long as it exists, whatever it is called. It is
// opaque bytes, and two handles of one FS are equal exactly when their files
// are. The handle of a file that is gone gives ESTALE.
type Handle string

// Cred is who makes a call. UID 0 passes every permission check.
type Cred struct {
	UID, GID uint32
	Groups   []uint32
	Host     string // where a server got the call from; only for its log
}

// Audit returns the attributes with which a server logs what the caller did to a path.
func (c Cred) Audit(export, path string) []any {
	return []any{"export", export, "path", path, "uid", c.UID, "host", c.Host}
}

// InGroup reports whether gid is the caller's own group or a supplementary one.
func (c Cred) InGroup(gid uint32) bool {
	return c.GID == gid || slices.Contains(c.Groups, gid)
}

// Time is nanoseconds since the Unix epoch.
type Time int64

// Attr is a file's attributes.
type Attr struct {
	Ino                 uint64
	Mode                uint32 // type and permission bits, as in stat(2)
	Nlink               uint32
	UID, GID            uint32
	Major, Minor        uint32 // of a device node
	Size                int64
	UsedBytes           int64
	Atime, Mtime, Ctime Time
	// Version differs whenever the contents do, so it validates cached data.
	Version uint64
	// HasACL says that the file has an access ACL or a default one.
	HasACL bool
	// ACL is the access ACL, which only a store fills in. Mode overrides the entries that it covers.
	ACL ACL
}

// Type returns the S_IFMT bits of the mode.
func (a Attr) Type() uint32 { return a.Mode & syscall.S_IFMT }

// Permits reports whether the permission bits and the ACL give who all of want.
func (a Attr) Permits(who Cred, want Access) bool {
	granted := a.Mode
	switch {
	case who.UID == 0:
		return want&Execute == 0 || a.Type() == syscall.S_IFDIR || a.Mode&0o111 != 0
	case who.UID == a.UID:
		granted >>= 6
	case a.ACL != "" && a.Mode&0o070 != 0: // Linux ignores an ACL whose mask is empty
		if enough, applies := a.ACL.grants(who, a.GID, want); applies {
			return enough && Access(granted>>3)&want == want
		}
	case who.InGroup(a.GID):
		granted >>= 3
	}
	return Access(granted)&want == want
}

// Entry is a file that was found or made.
type Entry struct {
	Handle Handle
	Attr   Attr
}

// Spec describes a file to make.
type Spec struct {
	Mode         uint32 // type and permission bits, with the umask applied; see Masked
	Major, Minor uint32 // of a device node
	Target       string // of a symbolic link
}

// Field selects attributes in a Change.
type Field uint16

// The fields of a Change.
const (
	SetMode Field = 1 << iota
	SetUID
	SetGID
	SetSize
	SetAtime
	SetMtime
	SetAtimeNow // to the source's clock; needs only write permission
	SetMtimeNow
)

// Change sets the attributes that Fields selects.
type Change struct {
	Fields       Field
	Mode         uint32
	UID, GID     uint32
	Size         int64
	Atime, Mtime Time
}

// DirEntry is one name in a directory.
type DirEntry struct {
	Name   string
	Ino    uint64
	Type   uint32 // S_IFMT bits, or 0 if the source does not say
	Cookie uint64 // resumes the listing after this entry
}

// DirPage is part of a listing. It is empty only at the end.
type DirPage struct {
	Entries []DirEntry
	End     bool
	// Found is nil, or has an Entry for each of Entries, which is zero if it is unknown.
	Found []Entry
}

// Usage is the space and file counts of statfs(2).
type Usage struct {
	TotalBytes, FreeBytes uint64
	TotalFiles, FreeFiles uint64
}
