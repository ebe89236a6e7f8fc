package fusefs

import (
	"math"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

const (
	attrTimeout = time.Second
	permBits    = 0o7777
)

// replyAttr encodes attributes for the kernel, and returns how long it may keep them.
func (fs *filesystem) replyAttr(n *node, attr vfs.Attr, asked moment, out *fuse.Attr) time.Duration {
	if n.hidden.Load() != nil && attr.Nlink > 0 {
		attr.Nlink--
	}
	*out = fuse.Attr{
		Ino: attr.Ino, Mode: attr.Mode, Nlink: attr.Nlink,
		Owner: fuse.Owner{Uid: attr.UID, Gid: attr.GID},
		Size:  uint64(attr.Size), Blocks: uint64(attr.UsedBytes+511) / 512,
		Rdev:    uint32(unix.Mkdev(attr.Major, attr.Minor)),
		Blksize: requestBytes, // programs size their buffers by it
	}
	out.Atime, out.Atimensec = splitTime(attr.Atime)
	out.Mtime, out.Mtimensec = splitTime(attr.Mtime)
	out.Ctime, out.Ctimensec = splitTime(attr.Ctime)
	return n.noteAttrReply(attr, asked, fs.writeback)
}

func splitTime(t vfs.Time) (seconds uint64, nanos uint32) {
	moment := time.Unix(0, int64(t))
	return uint64(moment.Unix()), uint32(moment.Nanosecond())
}

// joinTime clamps a time to the years 1678 to 2262, as Linux does to a
// filesystem's range.
func joinTime(seconds uint64, nanos uint32) vfs.Time {
	const limit = math.MaxInt64/int64(time.Second) - 1
	return vfs.Time(min(max(int64(seconds), -limit), limit)*int64(time.Second) + int64(nanos))
}

func (fs *filesystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	fs.counters.getAttrs.Add(1)
	n, asked := fs.nodes.get(in.NodeId), fs.now()
	attr, err := fs.engine.GetAttr(fs.groups.guess(in.Caller), n.handle)
	if vfs.Errno(err) == syscall.ESTALE && n.id != fuse.FUSE_ROOT_ID {
		// A removed directory or FIFO can still be open, unknown to the source.
		attr, err = n.lastAttr(), nil
		attr.Nlink = 0
	}
	if err == nil {
		out.SetTimeout(fs.replyAttr(n, attr, asked, &out.Attr))
	}
	return fs.status(err)
}

func (fs *filesystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	fs.counters.setAttrs.Add(1)
	n := fs.nodes.get(in.NodeId)
	apply := fs.applyChange
	if fs.writeback && n.lastAttr().Type() == syscall.S_IFREG {
		apply = fs.applyCachedChange
	}
	attr, err := apply(n, in, changeOf(in))
	if err == nil {
		out.SetTimeout(fs.replyAttr(n, attr, whenever, &out.Attr))
		if size, ok := in.GetSize(); ok && size == 0 {
			n.noteEmptied()
		} else if ok && !fs.writeback {
			n.cached.grow(attr.Size)
		}
	}
	return fs.status(err)
}

func changeOf(in *fuse.SetAttrIn) vfs.Change {
	change := vfs.Change{
		Mode: in.Mode & permBits, UID: in.Uid, GID: in.Gid, Size: int64(in.Size),
		Atime: joinTime(in.Atime, in.Atimensec), Mtime: joinTime(in.Mtime, in.Mtimensec),
	}
	for _, pair := range [...]struct {
		valid     uint32
		sets, not vfs.Field
	}{
		{valid: fuse.FATTR_MODE, sets: vfs.SetMode},
		{valid: fuse.FATTR_UID, sets: vfs.SetUID},
		{valid: fuse.FATTR_GID, sets: vfs.SetGID},
		{valid: fuse.FATTR_SIZE, sets: vfs.SetSize},
		{valid: fuse.FATTR_ATIME, sets: vfs.SetAtime},
		{valid: fuse.FATTR_MTIME, sets: vfs.SetMtime},
		{valid: fuse.FATTR_ATIME_NOW, sets: vfs.SetAtimeNow, not: vfs.SetAtime},
		{valid: fuse.FATTR_MTIME_NOW, sets: vfs.SetMtimeNow, not: vfs.SetMtime},
	} {
		if in.Valid&pair.valid != 0 {
			change.Fields = change.Fields&^pair.not | pair.sets
		}
	}
	return change
}

func (fs *filesystem) applyChange(n *node, in *fuse.SetAttrIn, change vfs.Change) (attr vfs.Attr, err error) {
	// ftruncate goes by the rights of the open, whatever the mode is by now.
	if fh, ok := in.GetFh(); ok && change.Fields&^vfs.SetMtimeNow == vfs.SetSize {
		if file := fs.opens.get(fh).file; file.Writable() {
			return file.Truncate(change.Size)
		}
	}
	err = fs.asSetting(change.Mode, &in.InHeader, func(who vfs.Cred) (err error) {
		if change.Fields == 0 {
			attr, err = fs.engine.GetAttr(who, n.handle)
		} else {
			attr, err = fs.engine.SetAttr(who, n.handle, change)
		}
		return err
	})
	return attr, err
}

// dropAttributes has the kernel ask again. It fails only if the kernel has
// forgotten the node, which is as good.
func (fs *filesystem) dropAttributes(n *node) { fs.kernel.InodeNotify(n.id, -1, 0) }

// dropPages is dropAttributes, and also has the kernel write back and drop the
// node's pages before it returns.
func (fs *filesystem) dropPages(n *node) { fs.kernel.InodeNotify(n.id, 0, 0) }
