package fusefs

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// writers follows the processes that write through one open, to tell a file
// that was finished from one that was closed only because its writer died. That
// is so if a process dies that has written since its last close, or if the last
// process to close is killed. A child that merely inherited the file does not count.
type writers struct {
	latest atomic.Uint64 // spares most writes the mutex

	mu     sync.Mutex
	owners []uint64 // the kernel's name for a process's descriptors
	died   bool
}

const (
	maxWriters   = 1024 // that an open remembers
	maxPageUsers = 256  // that a node remembers
)

func (w *writers) noteWrite(owner uint64) {
	if w.latest.Load() == owner {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.latest.Store(owner)
	w.owners = remember(w.owners, owner, maxWriters)
}

// remember adds to a list, and drops the oldest past a limit.
func remember[T uint64 | fuse.Caller](list []T, item T, limit int) []T {
	if slices.Contains(list, item) {
		return list
	}
	return append(list[max(len(list)+1-limit, 0):], item)
}

// noteClose must come before the kernel is answered, while the process is still there.
func (o *open) noteClose(owner uint64, closer fate) {
	w := &o.writers
	w.mu.Lock()
	defer w.mu.Unlock()
	wrote := slices.Contains(w.owners, owner)
	w.owners = slices.DeleteFunc(w.owners, func(other uint64) bool { return other == owner })
	w.latest.Store(0)
	// Pages do not say who wrote them.
	w.died = w.died || wrote && closer >= failed || o.cached && closer == killed
	o.file.SetKilled(w.died || closer == killed)
}

// noteDeath records that a writer died in a way that no close will show.
func (n *node) noteDeath() {
	for _, o := range n.allOpens() {
		o.writers.mu.Lock()
		o.writers.died = true
		o.file.SetKilled(true)
		o.writers.mu.Unlock()
	}
}

// noteEmptied starts afresh, since nothing is left of what the dead wrote.
func (n *node) noteEmptied() {
	for _, o := range n.allOpens() {
		o.writers.mu.Lock()
		o.writers.died = false
		o.writers.mu.Unlock()
	}
}

// notePageUser remembers a process that may dirty the node's pages. The kernel
// writes those back in nobody's name.
func (n *node) notePageUser(thread fuse.Caller) {
	if n.lastPageUser.Swap(thread.Pid) == thread.Pid {
		return
	}
	if process := processOf(thread); process.Pid != 0 {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.pageUsers = remember(n.pageUsers, process, maxPageUsers)
	}
}

func (n *node) allPageUsers() []fuse.Caller {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.pageUsers)
}

// checkPageUsers notices the death of a process that has a mapping and no descriptor.
func (n *node) checkPageUsers() {
	if slices.ContainsFunc(n.allPageUsers(), func(user fuse.Caller) bool { return fateOf(user) == killed }) {
		n.noteDeath()
	}
}
