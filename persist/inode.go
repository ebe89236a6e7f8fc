package persist

import (
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/store/btree"
	"github.com/crfs/crfs/internal/vfs"
)

type inodeFlags uint8

const (
	flagTorn    inodeFlags = 1 << iota // a writer did not get all its bytes through
	flagEvicted                        // the data is elsewhere, and keyOrigin says where
	flagCloned                         // another file may share its runs
)

// attrs are the attributes that change together, in one operation.
type attrs struct {
	size                int64
	atime, mtime, ctime vfs.Time
	version             uint64
	uid, gid            uint32
	perm                uint16
	flags               inodeFlags
}

// extent maps part of a file, whose offset is its key in a map, to part of a
// run. It remembers the whole run, so the writer's checksum survives a cut.
// The run of a folded extent is many of the writer's, which its table lists.
type extent struct {
	object       vfs.ObjectID // 0 if the run is in this store
	address      int64        // of the run, on the medium or in the object
	table        table        // 0 unless it is folded
	runBytes     uint32
	sum          uint32 // of the run
	skip, length uint32 // the part of the run that the file still uses
}

func (e extent) run() Range  { return span(e.address, int64(e.runBytes)) }
func (e extent) used() Range { return span(e.address+int64(e.skip), int64(e.length)) }
func (e extent) whole() bool { return e.length == e.runBytes }

// within returns the part of the extent at offset that lies from first up to
// end, and its offset. The part may be empty.
func (e extent) within(offset, first, end int64) (int64, extent) {
	first, end = max(first, offset), min(end, offset+int64(e.length))
	if first >= end {
		return first, extent{}
	}
	e.skip, e.length = e.skip+uint32(first-offset), uint32(end-first)
	return first, e
}

// Keys of values that are kept with the extended attributes. No caller can
// name them, since they hold a NUL.
const (
	keyTarget = "\x00target"
	keyOrigin = "\x00origin"
	keyKilled = "\x00killed" // when a writer last died with the file open
	keyNote   = "\x00note."
	// keyRepaired marks a checkpoint that a repair has withdrawn. Like any note
	// on a directory, it is not cloned.
	keyRepaired = keyNote + "repaired"
)

type xattr struct{ name, value string }

// inode is a file of any type. Pointers to it are stable, and all of it is
// guarded by the store's lock. Call state.edit before changing it.
type inode struct {
	ino          uint64
	export       *export
	generation   uint32
	kind         uint32 // S_IFMT bits
	major, minor uint32
	attrs
	extents btree.Map[extent]
	xattrs  []xattr // sorted, and replaced rather than changed
	dir     *directory

	// The rest is not stored: it follows from the operations applied.
	usedBytes  int64
	in         *inode // the directory of its latest name, which had this cookie
	cookie     int64
	links      uint32 // names that lead to it
	opens      uint32
	writers    uint32 // opens for writing
	captured   uint32 // the last metadata snapshot that has it
	seals      *membership
	claim      *claim // the last that it was under
	protection protection
	dropped    bool
}

type dirent struct {
	name  string
	child *inode
}

type directory struct {
	entries btree.Map[dirent] // by cookie
	cookies map[string]int64
	parent  *inode // nil for a root, and between the two halves of a rename
	name    string // in parent
	subdirs uint32
}

// firstCookie leaves 1 and 2 to "." and "..".
const firstCookie = 3

func (d *directory) find(name string) *inode {
	cookie, ok := d.cookies[name]
	if !ok {
		return nil
	}
	entry, _ := d.entries.Floor(cookie)
	return entry.Value.child
}

func (d *directory) nextCookie() int64 {
	last, _ := d.entries.Floor(math.MaxInt64)
	return max(last.Key+1, firstCookie)
}

// initialize makes a new inode ready for use, and returns what it costs.
func (n *inode) initialize() int64 {
	if n.kind != syscall.S_IFDIR {
		return inodeCost
	}
	n.dir = &directory{cookies: map[string]int64{}}
	return inodeCost + directoryCost
}

// addEntry gives a directory a name that is known to fit, and returns what it costs.
func (n *inode) addEntry(name string, cookie int64, child *inode) int64 {
	n.dir.entries.Set(cookie, dirent{name, child})
	n.dir.cookies[name] = cookie
	child.links, child.in, child.cookie = child.links+1, n, cookie
	if child.dir != nil {
		child.dir.parent, child.dir.name = n, name
		n.dir.subdirs++
	}
	return nameCost + int64(len(name))
}

func (n *inode) isRegular() bool { return n.kind == syscall.S_IFREG }
func (n *inode) isEvicted() bool { return n.flags&flagEvicted != 0 }
func (n *inode) isRoot() bool    { return n.ino == n.export.rootIno }

// contains reports whether the directory inner is n or lies beneath it.
func (n *inode) contains(inner *inode) bool {
	for inner != nil && inner != n {
		inner = inner.dir.parent
	}
	return inner != nil
}

// path returns where a directory is, relative to its export.
func (n *inode) path() string {
	var names []string
	for ; n.dir.parent != nil; n = n.dir.parent {
		names = append(names, n.dir.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

// tree yields n, and then the file of every name beneath it.
func (n *inode) tree() iter.Seq[*inode] {
	return func(yield func(*inode) bool) {
		for pending := []*inode{n}; len(pending) > 0; {
			next := pending[len(pending)-1]
			if pending = pending[:len(pending)-1]; !yield(next) {
				return
			}
			if next.dir != nil {
				for _, entry := range next.dir.entries.All() {
					pending = append(pending, entry.child)
				}
			}
		}
	}
}

func (n *inode) findXattr(name string) (int, bool) {
	return slices.BinarySearchFunc(n.xattrs, name, func(x xattr, name string) int { return strings.Compare(x.name, name) })
}

func (n *inode) xattr(name string) (string, bool) {
	if index, ok := n.findXattr(name); ok {
		return n.xattrs[index].value, true
	}
	return "", false
}

// killedSince reports whether a writer died with the file open, at or after a time.
func (n *inode) killedSince(since vfs.Time) bool {
	mark, marked := n.xattr(keyKilled)
	if !marked {
		return false
	}
	when, err := strconv.ParseInt(mark, 10, 64)
	return err != nil || vfs.Time(when) >= since
}

// mappedBytes counts the bytes from first up to end that are not holes.
func (n *inode) mappedBytes(first, end int64) (total int64) {
	for offset, e := range n.extents.From(first) {
		if offset >= end {
			break
		}
		_, part := e.within(offset, first, end)
		total += int64(part.length)
	}
	return total
}

func (n *inode) stat() vfs.Attr {
	attr := vfs.Attr{
		Ino: n.ino, Mode: n.kind | uint32(n.perm), Nlink: n.links, UID: n.uid, GID: n.gid,
		Major: n.major, Minor: n.minor, Size: n.size, UsedBytes: n.usedBytes,
		Atime: n.atime, Mtime: n.mtime, Ctime: n.ctime, Version: n.version,
	}
	if len(n.xattrs) > 0 {
		attr.ACL = n.acl(vfs.AccessACL)
		attr.HasACL = attr.ACL != "" || n.acl(vfs.DefaultACL) != ""
	}
	switch {
	case n.dir != nil && !n.dropped:
		attr.Nlink, attr.Size = 2+n.dir.subdirs, blockBytes
	case n.isEvicted():
		attr.UsedBytes = n.size // tar takes a file with no blocks for one hole
	}
	return attr
}

func (n *inode) permits(who vfs.Cred, want vfs.Access) bool {
	return vfs.Attr{Mode: n.kind | uint32(n.perm), UID: n.uid, GID: n.gid, ACL: n.acl(vfs.AccessACL)}.Permits(who, want)
}

func (n *inode) ownedBy(who vfs.Cred) bool { return who.UID == 0 || who.UID == n.uid }

// clone returns a copy of what is stored of n, which later changes do not touch.
func (n *inode) clone() inode {
	c := *n
	c.extents = n.extents.Clone()
	if n.dir != nil {
		c.dir = &directory{entries: n.dir.entries.Clone()}
	}
	return c
}
