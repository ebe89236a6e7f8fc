package fusefs

import (
	"slices"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

// A large file that nobody here writes is read through the kernel's page cache,
// so the ranks of a job fetch it once between them. Its pages outlast an open if
// the file is unchanged.
const (
	// minCachedBytes spares small files the requests that it takes to find a cached file's end.
	minCachedBytes = 1 << 20
	// coarsestClock is how long a change can go unseen by a version made of times.
	coarsestClock = 2 * time.Second
)

// cachesReads reports whether a new open of n should go through the page cache.
func (fs *filesystem) cachesReads(n *node, o *open, attr vfs.Attr) bool {
	// An older kernel can map a file only through such an open.
	return !o.file.Writable() && (attr.Size >= minCachedBytes && !n.hasWriter() || !fs.mapsDirectly)
}

// dropStalePages drops the pages unless attr shows that they are still right. The
// caller holds freshness.checking.
func (fs *filesystem) dropStalePages(n *node, attr vfs.Attr) {
	f := &n.freshness
	// Pages that were written may hold what never arrived.
	if written := n.pagesWritten.Swap(false); n.paged.Load() && !sameContents(f.pagesOf, attr) || written {
		fs.dropPages(n)
	}
	if f.pagesOf = attr; !fs.exactVersions && time.Since(time.Unix(0, int64(attr.Ctime))) < coarsestClock {
		f.pagesOf = vfs.Attr{}
	}
}

// dropWrittenPages follows a write that went past the cache. The kernel dropped
// its pages beforehand, but a reader may have fetched them again.
func (fs *filesystem) dropWrittenPages(n *node, offset int64, length int) {
	if n.cachedReaders.Load() > 0 {
		fs.kernel.InodeNotify(n.id, offset, int64(length))
	}
}

func (n *node) firstCachedReader() *open {
	n.mu.Lock()
	defer n.mu.Unlock()
	if at := slices.IndexFunc(n.opens, func(o *open) bool { return o.cached && !o.file.Writable() }); at >= 0 {
		return n.opens[at]
	}
	return nil
}
