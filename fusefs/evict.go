package fusefs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// The kernel keeps inodes until it runs short of memory, which would let the
// node table grow with the number of files ever touched. So past a limit it is
// asked to forget the least recent.
const (
	maxIdleNodes = 32 << 10
	evictBatch   = 256
)

// touch makes n the last to be evicted.
func (t *nodeTable) touch(n *node) {
	if n.recency == nil {
		n.recency = t.recent.PushBack(n)
	} else {
		t.recent.MoveToBack(n.recency)
	}
}

func (t *nodeTable) overLimit() bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.recent.Len() > maxIdleNodes
}

// oldest returns some nodes that are neither recent nor open. Any that the
// kernel keeps all the same will come round again.
func (t *nodeTable) oldest() (nodes []*node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for range min(evictBatch, t.recent.Len()) {
		n := t.recent.Front().Value.(*node)
		t.touch(n)
		if !n.isOpen() {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

// untrack stops counting a node until it is found again, and says where it last was.
func (t *nodeTable) untrack(n *node) (parent uint64, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n.recency != nil {
		t.recent.Remove(n.recency)
		n.recency = nil
	}
	return n.parent, n.name
}

// evictIfOverLimit works in the background, since the kernel may take the lock of
// a directory that the request at hand holds.
func (fs *filesystem) evictIfOverLimit() {
	if fs.nodes.overLimit() && fs.evicting.CompareAndSwap(false, true) {
		go func() {
			defer fs.evicting.Store(false)
			fs.evict(fs.nodes.oldest())
		}()
	}
}

func (fs *filesystem) evict(nodes []*node) {
	ids := make([]uint64, len(nodes))
	for i, n := range nodes {
		ids[i] = n.id
	}
	if fs.kernel.PruneNotify(ids) != fuse.ENOSYS {
		return
	}
	// An older kernel can only be told to drop a name. That misses a file that
	// has been renamed, and would hide a directory from getcwd.
	for _, n := range nodes {
		if parent, name := fs.nodes.untrack(n); n.lastAttr().Type() != syscall.S_IFDIR {
			fs.kernel.EntryNotify(parent, name) // a name that is gone already is as good
		}
	}
}
