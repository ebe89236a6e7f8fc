// Package vfs is the handle-based filesystem interface that joins the parts of
// crfs. The store, the RPC clients and the local directory implement it; the
// client and the server consume it; package vfstest holds its contract.
//
// Three rules hold for every implementation:
//
//   - Every method is safe for concurrent use.
//   - A change to names or attributes is durable when its method returns.
//     File data is durable when [File.Sync] returns.
//   - A refusal is, or wraps, the syscall.Errno that Linux would give. What an
//     implementation cannot do is EOPNOTSUPP, never a silent success.
//
// Calls take no context. One that has been sent cannot be taken back, so it
// runs until it is answered or the implementation's own time-out passes.
package vfs

// FS is a tree of files. Permissions are checked against the caller's [Cred].
type FS interface {
	Root() Handle
	Describe() Description
	StatFS(who Cred) (Usage, error)

	GetAttr(who Cred, h Handle) (Attr, error)
	SetAttr(who Cred, h Handle, change Change) (Attr, error)

	// Lookup finds one name. It knows "." and "..", and the root is its own parent.
	Lookup(who Cred, dir Handle, name string) (Entry, error)
	// Forget gives back references. Each Entry that any method returns holds
	// one, which keeps its handle usable on sources that need state for it.
	Forget(h Handle, references uint64)
	// ReadDir lists up to limit entries that follow cookie, without "." and
	// "..". Cookie 0 is the start, and 1 and 2 are never given out. A cookie
	// stays valid while other names come and go.
	ReadDir(who Cred, dir Handle, cookie uint64, limit int) (DirPage, error)
	ReadLink(who Cred, h Handle) (string, error)

	// Make adds a file of any type. A name that exists is EEXIST.
	Make(who Cred, dir Handle, name string, spec Spec) (Entry, error)
	Link(who Cred, h, dir Handle, name string) (Entry, error)
	Unlink(who Cred, dir Handle, name string) error
	Rmdir(who Cred, dir Handle, name string) error
	Rename(who Cred, fromDir Handle, from string, toDir Handle, to string, mode RenameMode) error

	// Create makes a regular file and opens it, whatever its permission bits
	// say. A name that exists is EEXIST.
	Create(who Cred, dir Handle, name string, perm uint32, access Access) (File, Entry, error)
	// Open opens a regular file and returns attributes that come from no cache.
	Open(who Cred, h Handle, access Access) (File, Attr, error)

	GetXattr(who Cred, h Handle, name string) ([]byte, error)
	// SetXattr takes the flags of setxattr(2).
	SetXattr(who Cred, h Handle, name string, value []byte, flags int) error
	ListXattr(who Cred, h Handle) ([]string, error)
	RemoveXattr(who Cred, h Handle, name string) error
}

// PlusLister is an [FS] whose listings can bring what Lookup would. Its entries
// need no Forget.
type PlusLister interface {
	ReadDirPlus(who Cred, dir Handle, cookie uint64, limit int) (DirPage, error)
}

// File is an open regular file. Its rights were settled when it was opened,
// and it stays usable after its last name is gone.
type File interface {
	// Read fills into, and returns less only at the end of the file. Holes read
	// as zeros. It gives the bytes that were written or an error, never others.
	Read(into []byte, offset int64) (int, error)
	// Write applies a batch, which it borrows until it returns. The source has
	// then taken charge of the bytes: every reader sees them, and they cannot
	// be lost without Sync saying so. Concurrent writes have no order.
	Write(batch Batch) (Attr, error)
	// Sync makes every finished Write durable. Where Write already does, it
	// costs no round trip.
	Sync() error
	Truncate(size int64) (Attr, error)
	// Allocate takes the mode of fallocate(2).
	Allocate(mode uint32, offset, length int64) (Attr, error)
	// Find is lseek(2) with SEEK_DATA or SEEK_HOLE.
	Find(offset int64, whence int) (int64, error)
	// Close ends the open. It does not sync.
	Close(outcome Outcome) error
}

// Outcome tells the source whether a writer got all its bytes through, so that
// a file with a gap in it is never sealed into a checkpoint.
type Outcome uint8

// The outcomes of an open.
const (
	Complete Outcome = iota
	Incomplete
	// Killed says that every write got through, but that the writer's process
	// died with the file open, so it may have meant to write more.
	Killed
)

// Access is what an open may do.
type Access uint8

// The bits of an Access. They equal those of a permission triple.
const (
	Execute Access = 1 << iota // reads, but is checked against the x bit
	Write
	Read
)

// RenameMode says what a rename does about a target that exists.
type RenameMode uint8

// The modes equal the flags of renameat2(2).
const (
	Replace RenameMode = iota
	NoReplace
	Exchange
)

// Description is what a source tells its users about itself.
type Description struct {
	Survives string   // what acknowledged data outlives, such as "power loss"
	Lacks    []string // features it cannot give, in words for an operator
	ReadOnly bool
	// ExactVersions says that Attr.Version is a count, and not made of coarse times.
	ExactVersions bool
	// ACLs says that the source enforces POSIX ACLs, sets Attr.HasACL, and takes a Masked mode.
	ACLs bool
}
