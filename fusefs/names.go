package fusefs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

// replyEntry gives the kernel an entry. The name's time-out stays zero.
func (fs *filesystem) replyEntry(in *fuse.InHeader, name string, entry vfs.Entry, asked moment, out *fuse.EntryOut) *node {
	n := fs.nodes.found(in.NodeId, name, entry)
	if fs.writeback && entry.Attr.Type() == syscall.S_IFREG {
		n = fs.upToDate(n, in, name, &entry)
	}
	out.NodeId = n.id
	out.SetAttrTimeout(fs.replyAttr(n, entry.Attr, asked, &out.Attr))
	fs.evictIfOverLimit()
	return n
}

func (fs *filesystem) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	fs.counters.lookups.Add(1)
	return fs.status(fs.as(in, func(who vfs.Cred) error {
		asked := fs.now()
		entry, target, err := fs.lookupAndPin(who, in, name)
		if err != nil {
			return err
		}
		if n := fs.replyEntry(in, name, entry, asked, out); target != "" {
			n.target.Store(new(target))
		}
		return nil
	}))
}

func (fs *filesystem) make(in *fuse.InHeader, name string, spec vfs.Spec, out *fuse.EntryOut) fuse.Status {
	return fs.status(fs.asSetting(spec.Mode, in, func(who vfs.Cred) error {
		entry, err := fs.engine.Make(who, fs.handle(in.NodeId), name, spec)
		if err == nil {
			fs.replyEntry(in, name, entry, fs.now(), out)
		}
		return err
	}))
}

func (fs *filesystem) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	device := uint64(in.Rdev)
	return fs.make(&in.InHeader, name, vfs.Spec{Mode: in.Mode, Major: unix.Major(device), Minor: unix.Minor(device)}, out)
}

func (fs *filesystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(&in.InHeader, name, vfs.Spec{Mode: syscall.S_IFDIR | in.Mode&permBits}, out)
}

func (fs *filesystem) Symlink(_ <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(in, name, vfs.Spec{Mode: syscall.S_IFLNK | 0o777, Target: target}, out)
}

func (fs *filesystem) Readlink(_ <-chan struct{}, in *fuse.InHeader) ([]byte, fuse.Status) {
	n := fs.nodes.get(in.NodeId)
	if target := n.target.Load(); target != nil {
		return []byte(*target), fuse.OK
	}
	target, err := fs.engine.ReadLink(fs.groups.guess(in.Caller), n.handle)
	return []byte(target), fs.status(err)
}

func (fs *filesystem) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.status(fs.as(&in.InHeader, func(who vfs.Cred) error {
		n := fs.nodes.get(in.Oldnodeid)
		entry, err := fs.engine.Link(fs.calls.context(in.Unique), who, n.handle, fs.handle(in.NodeId), name)
		if err != nil {
			return err
		}
		if fs.dropHiddenName(n) {
			entry.Attr.Nlink--
		}
		fs.replyEntry(&in.InHeader, name, entry, whenever, out)
		return nil
	}))
}

func (fs *filesystem) Unlink(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.status(fs.as(in, func(who vfs.Cred) error { return fs.engine.Unlink(who, fs.handle(in.NodeId), name) }))
}

func (fs *filesystem) Rmdir(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return fs.status(fs.as(in, func(who vfs.Cred) error { return fs.engine.Rmdir(who, fs.handle(in.NodeId), name) }))
}

func (fs *filesystem) Rename(_ <-chan struct{}, in *fuse.RenameIn, from, to string) fuse.Status {
	if in.Flags > uint32(vfs.Exchange) {
		return fuse.EINVAL
	}
	return fs.status(fs.as(&in.InHeader, func(who vfs.Cred) error {
		return fs.engine.Rename(fs.calls.context(in.Unique), who, fs.handle(in.NodeId), from, fs.handle(in.Newdir), to, vfs.RenameMode(in.Flags))
	}))
}

// OpenDir keeps no state: the source's cookies are the offsets of a listing.
func (fs *filesystem) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.OK
}

// FsyncDir has nothing to do, since a change of names is durable when it returns.
func (fs *filesystem) FsyncDir(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return fuse.OK }

func (fs *filesystem) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	const leastEntryBytes, maxEntries = 32, 1024
	dir, cookie := fs.nodes.get(in.NodeId), in.Offset
	if cookie < 1 {
		out.AddDirEntry(fuse.DirEntry{Name: ".", Mode: syscall.S_IFDIR, Ino: dir.lastAttr().Ino, Off: 1})
	}
	if cookie < 2 {
		out.AddDirEntry(fuse.DirEntry{Name: "..", Mode: syscall.S_IFDIR, Ino: fs.nodes.parentOf(dir).lastAttr().Ino, Off: 2})
	}
	if cookie <= 2 {
		cookie = 0
	}
	limit := min(int(in.Size)/leastEntryBytes, maxEntries)
	return fs.status(fs.as(&in.InHeader, func(who vfs.Cred) error {
		// An empty answer would end the listing.
		for listed := false; !listed; {
			page, err := fs.engine.ReadDir(who, dir.handle, cookie, limit)
			if err != nil {
				return err
			}
			for _, entry := range page.Entries {
				if cookie = entry.Cookie; fs.hidden.has(entry.Name) {
					continue
				}
				if listed = true; !out.AddDirEntry(fuse.DirEntry{Name: entry.Name, Mode: entry.Type, Ino: entry.Ino, Off: cookie}) {
					break
				}
			}
			listed = listed || page.End || len(page.Entries) == 0
		}
		return nil
	}))
}
