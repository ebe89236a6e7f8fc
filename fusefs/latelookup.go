package fusefs

import (
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

// An answer to a lookup can be overtaken. Before the thread that asked runs again,
// another may change the file and close it, and the kernel evict the inode. The
// old answer then makes a new inode, and with the writeback cache its size is
// never corrected: an append would overwrite the change.
//
// The only sign is a FORGET that leaves lookups over, and later requests can pass
// it. So a size that has grown is restored without waiting for the sign. What has
// been set back cannot be restored, and gets a new node once the sign has come.
// An open file needs none of this, since it keeps its inode.
type lateLookup struct {
	resized       atomic.Bool // ever: each first open restores the size
	unrestored    atomic.Bool // lately: one lookup does
	movedBack     atomic.Bool // the kernel has cut the file, or chosen its time
	needsNewInode atomic.Bool
}

func (o *lateLookup) noteResize() {
	o.resized.Store(true)
	o.unrestored.Store(true)
}

func (o *lateLookup) noteEviction() {
	o.unrestored.Store(o.resized.Load())
	o.needsNewInode.Store(o.movedBack.Load())
}

// whileClosed calls restore unless the file is open, and admits no open meanwhile.
func (n *node) whileClosed(restore func() error) error {
	if n.isOpen() { // the lock would hold up its writers
		return nil
	}
	n.cached.changing.Lock()
	defer n.cached.changing.Unlock()
	if n.isOpen() {
		return nil
	}
	return restore()
}

// growKernelSize makes the kernel's inode at least size bytes long. If the file is not
// open for reading, any last byte will do, since its page is dropped again.
func (fs *filesystem) growKernelSize(n *node, size int64, last byte) error {
	if size == 0 {
		return nil
	}
	status := fs.kernel.InodeNotifyStoreCache(n.id, size-1, []byte{last})
	if status.Ok() {
		status = fs.kernel.InodeNotify(n.id, size-1, 1)
	}
	switch status {
	case fuse.OK:
		n.cached.lateLookup.unrestored.Store(false)
	case fuse.ENOENT: // the answer may be yet to arrive
	default:
		return syscall.Errno(status)
	}
	return nil
}

func (fs *filesystem) restoreForLookup(n *node) error {
	if !n.cached.lateLookup.unrestored.Load() {
		return nil
	}
	return n.whileClosed(func() error { return fs.growKernelSize(n, n.cached.size.Load(), 0) })
}

// restoreForOpen also catches up with a change since the lookup. If the inode is
// wrong for good and the kernel can walk the path again, it fails with ESTALE.
func (fs *filesystem) restoreForOpen(o *open, attr vfs.Attr, canRetry bool) (err error) {
	n, c := o.node, &o.node.cached
	if attr.Size != c.size.Load() {
		// The open may merely have raced with a change of our own.
		if attr, err = o.file.Attr(); err != nil {
			return err
		}
	}
	switch {
	case canRetry && (attr.Size < c.size.Load() || c.lateLookup.needsNewInode.Load()):
		fs.nodes.retire(n)
		return syscall.ESTALE
	case attr.Size > c.size.Load():
		c.grow(attr.Size)
	case !c.lateLookup.resized.Load():
		return nil
	}
	return fs.growKernelSize(n, attr.Size, 0)
}
