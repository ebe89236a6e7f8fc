package fusefs

import (
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

// cachedFile is what the source should say of a regular file if only this
// kernel has changed it. With the writeback cache the kernel never takes a size
// or a time from the source again, so a difference calls for a new node. Without
// it only size is kept, as the least that the kernel can have.
type cachedFile struct {
	changing sync.RWMutex // shared by the kernel's changes and opens, exclusive to a comparison
	size     atomic.Int64
	mtime    atomic.Int64
	mtimeOld atomic.Bool // the kernel's changes have moved the source's time since

	kernelMtime atomic.Int64 // the last time that the kernel was given or sent
	lateLookup  lateLookup
}

func (c *cachedFile) grow(end int64) {
	for size := c.size.Load(); size < end; size = c.size.Load() {
		if c.size.CompareAndSwap(size, end) {
			c.lateLookup.noteResize()
			return
		}
	}
}

func (c *cachedFile) shrink(end int64) {
	for size := c.size.Load(); size > end && !c.size.CompareAndSwap(size, end); {
		size = c.size.Load()
	}
}

func (n *node) cacheMatches(attr vfs.Attr) bool {
	c := &n.cached
	// A writer's times are the kernel's own until it flushes them.
	return attr.Size == c.size.Load() && (n.hasWriter() || int64(attr.Mtime) == c.mtime.Load() && !c.lateLookup.needsNewInode.Load())
}

// flush is the file's Flush, and then notes the time that the writes have left,
// lest it pass for another node's. The kernel does not always set one: it sends
// none for a write within a tick of the last, and only an owner's is accepted.
func (o *open) flush() error {
	c := &o.node.cached
	old := o.file.Writable() && c.mtimeOld.Swap(false)
	err := o.file.Flush()
	if old {
		c.changing.Lock()
		defer c.changing.Unlock()
		// Without an answer the file only gets a new node.
		if attr, err := o.file.Attr(); err == nil {
			c.mtime.Store(int64(attr.Mtime))
		}
	}
	return err
}

// retireIfChangedElsewhere retires n, and says so, if its kernel inode is out of
// date. It may make the entry's attributes newer.
func (fs *filesystem) retireIfChangedElsewhere(n *node, caller fuse.Caller, entry *vfs.Entry) bool {
	if n.cacheMatches(entry.Attr) {
		return false
	}
	// The lookup may merely have raced with a change of our own.
	n.cached.changing.Lock()
	defer n.cached.changing.Unlock()
	if attr, err := fs.engine.GetAttr(fs.groups.guess(caller), entry.Handle); err == nil {
		entry.Attr = attr
	}
	changed := !n.cacheMatches(entry.Attr)
	if changed {
		fs.nodes.retire(n)
	}
	return changed
}

// upToDate returns n, which has just been found for entry, or else a new node in
// its place. Opens of the old one go on as they were. To compare before finding
// would let another lookup slip in a node with other attributes.
func (fs *filesystem) upToDate(n *node, in *fuse.InHeader, name string, entry *vfs.Entry) *node {
	for fs.retireIfChangedElsewhere(n, in.Caller, entry) {
		fs.nodes.forget(n.id, 1) // the entry's reference passes to the next node
		n = fs.nodes.found(in.NodeId, name, *entry)
	}
	if err := fs.restoreForLookup(n); err != nil {
		// An open tries again, and fails if it cannot.
		fs.logger.Warn("cannot tell the kernel a file's size", "path", fs.nodes.describe(n), "error", err)
	}
	return n
}

// applyCachedChange is applyChange for a file whose times the kernel keeps. It
// sends them as explicit times, which only an owner may set, even where it means
// "now" and on behalf of any writer.
func (fs *filesystem) applyCachedChange(n *node, in *fuse.SetAttrIn, change vfs.Change) (vfs.Attr, error) {
	n.cached.changing.RLock()
	defer n.cached.changing.RUnlock()
	const movesMtime = vfs.SetSize | vfs.SetMtime | vfs.SetMtimeNow
	_, viaOpen := in.GetFh()
	flushesTimes := change.Fields == vfs.SetMtime && (viaOpen || int64(change.Mtime) == n.cached.kernelMtime.Load())
	if change.Fields&vfs.SetMtime != 0 {
		n.cached.kernelMtime.Store(int64(change.Mtime))
	}
	if change.Fields&vfs.SetSize != 0 {
		change.Fields &^= vfs.SetMtime
	}

	wasOld := change.Fields&movesMtime != 0 && n.cached.mtimeOld.Swap(false)
	defer func() {
		if wasOld {
			n.cached.mtimeOld.Store(true)
		}
	}()
	attr, err := fs.applyChange(n, in, change)
	switch {
	case err != nil && flushesTimes:
		// The writes set a time of their own, and nobody asked for this one.
		change.Fields = 0
		attr, err = fs.applyChange(n, in, change)
	case refused(err) && change.Fields == vfs.SetAtimeNow|vfs.SetMtime:
		change.Fields = vfs.SetAtimeNow | vfs.SetMtimeNow
		attr, err = fs.applyChange(n, in, change)
	}
	if err != nil {
		return vfs.Attr{}, err
	}
	movedBack := change.Fields&vfs.SetMtime != 0 && !flushesTimes
	if change.Fields&vfs.SetSize != 0 {
		movedBack = change.Size < n.cached.size.Swap(change.Size)
		n.cached.lateLookup.noteResize()
	}
	if movedBack {
		n.cached.lateLookup.movedBack.Store(true)
	}
	if change.Fields&movesMtime != 0 {
		n.cached.mtime.Store(int64(attr.Mtime))
		wasOld = false
	}
	return attr, nil
}
