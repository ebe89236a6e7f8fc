package fusefs

import (
	"syscall"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

// The listing of a large directory brings the attributes of its regular files, and
// for a second the kernel answers stat from those. Anything that goes further
// than that checks the name first, so it never acts on a file that was replaced.
const (
	smallDirEntries = 256
	listedTimeout   = time.Second
	maxPageEntries  = 1024
	direntBytes     = 24 // before the name
)

// OpenDir keeps no state: the source's cookies are the offsets of a listing.
func (fs *filesystem) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.OK
}

// FsyncDir has nothing to do, since a change of names is durable when it returns.
func (fs *filesystem) FsyncDir(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return fuse.OK }

func (fs *filesystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.list(in, false, func(listed fuse.DirEntry, _ vfs.Entry, _ moment) bool { return out.AddDirEntry(listed) })
}

func (fs *filesystem) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	return fs.list(in, true, func(listed fuse.DirEntry, entry vfs.Entry, asked moment) bool {
		slot := out.AddDirLookupEntry(listed)
		if slot != nil && fs.mayBeListed(entry, asked) {
			n := fs.replyEntry(&in.InHeader, listed.Name, entry, asked, slot)
			n.listed.Store(true)
			slot.SetEntryTimeout(listedTimeout)
		}
		return slot != nil
	})
}

func (fs *filesystem) mayBeListed(entry vfs.Entry, asked moment) bool {
	if entry.Attr.Type() != syscall.S_IFREG || entry.Attr.Nlink != 1 { // a node remembers one name
		return false
	}
	n := fs.nodes.current(entry.Handle)
	return n == nil || !n.isOpen() && !n.mayHaveMissedRings(asked)
}

// list calls add until that reports that the reply is full.
func (fs *filesystem) list(in *fuse.ReadIn, plus bool, add func(fuse.DirEntry, vfs.Entry, moment) bool) fuse.Status {
	dir, cookie := fs.nodes.get(in.NodeId), in.Offset
	if cookie < 1 {
		add(fuse.DirEntry{Name: ".", Mode: syscall.S_IFDIR, Ino: dir.lastAttr().Ino, Off: 1}, vfs.Entry{}, 0)
	}
	if cookie < 2 {
		add(fuse.DirEntry{Name: "..", Mode: syscall.S_IFDIR, Ino: fs.nodes.parentOf(dir).lastAttr().Ino, Off: 2}, vfs.Entry{}, 0)
	}
	if cookie <= 2 {
		cookie = 0
	}
	leastBytes := direntBytes + 8
	if plus {
		leastBytes += int(unsafe.Sizeof(fuse.EntryOut{}))
	}
	limit := min(int(in.Size)/leastBytes, maxPageEntries)
	return fs.status(fs.as(&in.InHeader, func(who vfs.Cred) error {
		// An empty answer would end the listing.
		for listed := false; !listed; {
			asked := fs.now()
			page, err := fs.readPage(who, dir, cookie, limit, plus)
			if err != nil {
				return err
			}
			for i, entry := range page.Entries {
				if cookie = entry.Cookie; fs.hidden.has(entry.Name) {
					continue
				}
				var found vfs.Entry
				if page.Found != nil {
					found = page.Found[i]
				}
				if listed = true; !add(fuse.DirEntry{Name: entry.Name, Mode: entry.Type, Ino: entry.Ino, Off: cookie}, found, asked) {
					break
				}
			}
			listed = listed || page.End || len(page.Entries) == 0
		}
		return nil
	}))
}

func (fs *filesystem) readPage(who vfs.Cred, dir *node, cookie uint64, limit int, plus bool) (vfs.DirPage, error) {
	if plus && cookie == 0 {
		page, err := fs.engine.ReadDir(who, dir.handle, 0, smallDirEntries+1)
		if dir.large.Store(len(page.Entries) > smallDirEntries); !dir.large.Load() {
			return page, err
		}
	}
	if plus && dir.large.Load() {
		return fs.engine.ReadDirPlus(who, dir.handle, cookie, limit)
	}
	return fs.engine.ReadDir(who, dir.handle, cookie, limit)
}

// checkListed fails with ESTALE, upon which the kernel looks the name up again,
// if a request may have come by a listed name that is no longer the file's.
func (fs *filesystem) checkListed(in *fuse.InHeader, n *node) error {
	if !n.listed.Load() || fs.pathRetries.of(in.Pid) != nil {
		return nil
	}
	entry, err := fs.engine.Lookup(fs.groups.guess(in.Caller), fs.nodes.parentOf(n).handle, fs.nodes.nameOf(n))
	if err == nil {
		fs.engine.Forget(entry.Handle, 1)
	}
	if entry.Handle != n.handle { // the second lookup meets any error for itself
		return syscall.ESTALE
	}
	return nil
}

// checkListedFor covers the requests, other than an open, that act on a file by its path.
func (fs *filesystem) checkListedFor(r *request) error {
	id := r.head.NodeId
	switch r.head.Opcode {
	case opLink:
		id = r.call.nodes[1]
	case opSetAttr, opSetXattr, opRemoveXattr:
	default:
		return nil
	}
	// A call on a descriptor looks the same, and would not be tried again.
	if n := fs.nodes.get(id); n != nil && n.listed.Load() && !n.isOpen() {
		return fs.checkListed(&r.head.InHeader, n)
	}
	return nil
}

// forgetListing gives back the lookups in a reply that the kernel never got.
func (fs *filesystem) forgetListing(reply []byte) {
	const entryBytes, nameLengthAt = int(unsafe.Sizeof(fuse.EntryOut{})), 16
	for len(reply) > 0 {
		if id := (*fuse.EntryOut)(unsafe.Pointer(&reply[0])).NodeId; id != 0 {
			fs.Forget(id, 1)
		}
		nameBytes := int(*(*uint32)(unsafe.Pointer(&reply[entryBytes+nameLengthAt])))
		reply = reply[entryBytes+direntBytes+(nameBytes+7)&^7:]
	}
}
