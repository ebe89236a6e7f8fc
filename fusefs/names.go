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
	n.listed.Store(false)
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
		if n := fs.nodes.current(entry.Handle); n != nil && n.mayHaveMissedRings(asked) {
			fs.settleRings(n, ringWork{tellGrowth: true})
			if entry.Attr, err = fs.engine.GetAttr(who, entry.Handle); err != nil {
				fs.engine.Forget(entry.Handle, 1)
				return err
			}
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
	return fs.make(&in.InHeader, name, vfs.Spec{Mode: fs.newMode(in.Mode, in.Umask), Major: unix.Major(device), Minor: unix.Minor(device)}, out)
}

func (fs *filesystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.make(&in.InHeader, name, vfs.Spec{Mode: syscall.S_IFDIR | fs.newMode(in.Mode&permBits, in.Umask)}, out)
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
