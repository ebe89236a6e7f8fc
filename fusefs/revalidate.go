package fusefs

import (
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

// After an open or a lock the kernel must not use attributes from before it. To
// invalidate them is not enough. The kernel then asks again, but throws the
// answer away if anything has touched the inode meanwhile, such as a write or
// the invalidation for another process's open. SEEK_END then uses the old size.
//
// So a size that has grown is forced on the kernel, and attributes are
// invalidated only if they may be stale.

// moment orders requests with opens and locks. It is taken before the source is asked.
type moment uint64

func (fs *filesystem) now() moment  { return moment(fs.clock.Load()) }
func (fs *filesystem) next() moment { return moment(fs.clock.Add(1)) }

// whenever is the moment of an answer that the kernel takes however late it comes.
const whenever = ^moment(0)

// freshness is how the kernel's attributes of a node stand. The node's mutex guards it.
type freshness struct {
	checked       vfs.Attr // as the last open or lock found them
	checkedAt     moment
	invalidatedAt moment
	mayDiffer     bool // the kernel may have taken others since

	checking sync.Mutex // makes opens and locks take turns; taken before the node's
	pagesOf  vfs.Attr   // what the kernel's pages hold; guarded by checking
}

// noteAttrReply returns how long the kernel may keep attributes.
func (n *node) noteAttrReply(attr vfs.Attr, asked moment, writeback bool) time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.attr = attr
	if f := &n.freshness; asked >= f.invalidatedAt { // else the kernel will ignore them
		f.mayDiffer = f.mayDiffer || !sameContents(f.checked, attr)
		if !writeback {
			n.cached.shrink(attr.Size)
		}
	}
	// A cached read asks for the size only if it has expired, and must find the true end.
	if n.cachedReaders.Load() > 0 || asked < n.freshness.checkedAt || n.mayHaveMissedRings(asked) || asked == whenever && attr.Type() == syscall.S_IFREG {
		return 0
	}
	return attrTimeout
}

func sameContents(a, b vfs.Attr) bool {
	return a.Size == b.Size && a.Version == b.Version && a.Ctime == b.Ctime
}

// kernelMayLag records what an open or a lock has found, and reports whether the
// kernel's attributes must be invalidated.
func (fs *filesystem) kernelMayLag(n *node, attr vfs.Attr, asked moment) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	f := &n.freshness
	if asked < f.checkedAt { // a later one has seen to it
		return false
	}
	lags := f.mayDiffer || !sameContents(f.checked, attr)
	if f.checked, f.checkedAt, f.mayDiffer = attr, asked, false; lags {
		f.invalidatedAt = fs.next()
	}
	return lags
}

// revalidate brings the kernel up to attributes that an open or a lock has just
// found. unopened is an open that the kernel has yet to hear of, or nil.
func (fs *filesystem) revalidate(n *node, attr vfs.Attr, asked moment, unopened *open) error {
	n.freshness.checking.Lock()
	defer n.freshness.checking.Unlock()
	if !fs.writeback {
		fs.dropStalePages(n, attr)
	}
	if !fs.kernelMayLag(n, attr, asked) {
		return nil
	}
	fs.dropAttributes(n)
	// To store a byte could undo a mapping's write to it.
	if fs.writeback || attr.Size <= n.cached.size.Load() || n.hasOpen((*open).hasMappers) {
		return nil
	}
	return fs.forceSize(n, attr.Size, unopened)
}

// revalidateLocked is for a lock that has just been taken.
func (fs *filesystem) revalidateLocked(o *open) error {
	n := o.node
	if fs.writeback || n.paged.Load() && n.hasWriter() {
		fs.dropPages(n)
	}
	// A write of our own must not pass for growth: its page may be newer still.
	n.cached.changing.Lock()
	asked := fs.next()
	attr, err := o.file.Attr()
	grown := attr.Size > n.cached.size.Load()
	n.cached.changing.Unlock()
	if err == nil && fs.writeback && grown {
		err = fs.forceSize(n, attr.Size, nil)
	}
	if err != nil {
		return err
	}
	if n.mappedWrites.Load() && o.file.WrittenElsewhere(attr) {
		fs.logger.Warn("another node writes a file that is mapped for writing here; mappings are not coherent between nodes", "path", fs.nodes.describe(n))
	}
	return fs.revalidate(n, attr, asked, nil)
}

// forceSize tells the kernel that another node has extended a file. The only
// size that it will take unasked is the end of a byte stored into its cache.
func (fs *filesystem) forceSize(n *node, size int64, unopened *open) error {
	// The byte must be the true one if anyone could have its page.
	var last [1]byte
	if n.hasOpen(func(o *open) bool { return o != unopened && o.file.Readable() }) && !fs.readAt(n, last[:], size-1) {
		return nil
	}
	if err := fs.growKernelSize(n, size, last[0]); err != nil {
		return err
	}
	n.cached.grow(size)
	return nil
}

// readAt fills into through any open that can, the newest first.
func (fs *filesystem) readAt(n *node, into []byte, offset int64) bool {
	var err error
	for _, o := range slices.Backward(n.allOpens()) {
		var got int
		if got, err = o.file.ReadAt(into, offset); err == nil {
			return got == len(into) // else it has shrunk again
		}
	}
	fs.logger.Warn("cannot tell the kernel a file's size", "path", fs.nodes.describe(n), "error", err)
	return false
}
