package fusefs

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/mount/ring"
)

// Writes that libcrfs.so has intercepted wait in rings. Every request about a
// file first moves them into the engine, so it sees each write that has returned.
//
// The kernel hears nothing of them. So it may keep no attributes of such a file,
// and the file gets no ring while anyone could reach it through the page cache.

// binding is a ring that carries the writes of one open.
type binding struct {
	*attachedRing
	open *open
}

// nodeRings is the rings of one file.
type nodeRings struct {
	active    atomic.Bool   // there are rings, or the kernel is owed a size
	emptiedAt atomic.Uint64 // the moment at which that last ended
	woken     atomic.Bool   // a goroutine is about to take their writes

	telling sync.Mutex // held while the kernel is told a size; taken before mu

	mu       sync.Mutex
	bindings []binding
	rings    []*ring.Ring // of bindings
	end      int64        // of the writes that the kernel has not been told of
	last     byte         // the one before end
}

// takeLocked moves the rings' writes into the engine, and reports whether there were any.
func (fs *filesystem) takeLocked(n *node) (took bool) {
	r := &n.rings
	apply := func(i int, record ring.Record) error {
		if len(record.Data) == 0 {
			return nil
		}
		took = true
		fs.counters.interceptedBytes.Add(uint64(len(record.Data)))
		if end := record.Offset + int64(len(record.Data)); end >= r.end {
			r.end, r.last = end, record.Data[len(record.Data)-1]
		}
		return r.bindings[i].open.file.WriteAcknowledged(record.Data, record.Offset)
	}
	for {
		culprit, err := ring.Take(r.rings, apply)
		if err == nil {
			return took
		}
		r.bindings[culprit].open.file.Fail(err)
		fs.unbindLocked(n, culprit)
	}
}

func (fs *filesystem) unbindLocked(n *node, i int) {
	r := &n.rings
	fs.rings.release(r.bindings[i].attachedRing)
	fs.pollSoon() // which lets the ring go
	r.bindings, r.rings = slices.Delete(r.bindings, i, i+1), slices.Delete(r.rings, i, i+1)
}

// revokeLocked ends the bindings of the opens that match, and loses no write.
func (fs *filesystem) revokeLocked(n *node, matches func(*open) bool) {
	r := &n.rings
	var revoked []*attachedRing
	for _, b := range r.bindings {
		if matches(b.open) {
			b.Revoke()
			revoked = append(revoked, b.attachedRing)
		}
	}
	if len(revoked) == 0 {
		return
	}
	fs.takeLocked(n)
	for i, b := range slices.Backward(r.bindings) {
		if slices.Contains(revoked, b.attachedRing) {
			fs.unbindLocked(n, i)
		}
	}
}

// tellGrowthLocked forces the size on the kernel, as an open does and for the same reason.
// It lets go of the mutex meanwhile: the kernel waits for the last page, whose
// lock may be held for a request that needs the rings.
func (fs *filesystem) tellGrowthLocked(n *node) {
	r := &n.rings
	end, last := r.end, r.last
	if end > n.cached.size.Load() {
		r.mu.Unlock()
		if err := fs.growKernelSize(n, end, last); err != nil {
			fs.logger.Warn("cannot tell the kernel a file's size", "path", fs.nodes.describe(n), "error", err)
		}
		n.cached.grow(end)
		r.mu.Lock()
	}
	if r.end == end {
		r.end = 0
	}
}

// ringWork says what a request needs done with a file's rings, besides taking their writes.
type ringWork struct {
	revoke     func(*open) bool
	tellGrowth bool // not while the kernel may hold a page's lock for the request
}

func anyOpen(*open) bool { return true }

// settleRings reports whether the rings held any write.
func (fs *filesystem) settleRings(n *node, work ringWork) (took bool) {
	r := &n.rings
	if !r.active.Load() {
		return false
	}
	if work.tellGrowth {
		r.telling.Lock()
		defer r.telling.Unlock()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	took = fs.takeLocked(n)
	if work.revoke != nil {
		fs.revokeLocked(n, work.revoke)
	}
	// A writer that must wait, or be told of an error, does so in the kernel.
	fs.revokeLocked(n, func(o *open) bool { return !o.file.TakesWritesAtOnce() })
	if work.tellGrowth {
		fs.tellGrowthLocked(n)
	}
	if len(r.bindings) == 0 && r.end == 0 {
		r.emptiedAt.Store(uint64(fs.next()))
		r.active.Store(false)
		fs.rings.unwatch(n)
	}
	return took
}

// settleRingsFor comes before the work of a request.
func (fs *filesystem) settleRingsFor(r *request) {
	if r.head.Opcode == opRead && !r.usesProbe() && (*fuse.ReadIn)(unsafe.Pointer(&r.head)).ReadFlags&fuse.READ_LOCKOWNER == 0 {
		fs.noteUseOfPages(fs.opens.get(r.head.Fh))
	}
	if fs.rings.empty() {
		return
	}
	n := fs.nodes.get(r.head.NodeId)
	if n == nil {
		return
	}
	switch r.head.Opcode {
	case opForget, opBatchForget, opIoctl, opFlush, opRelease:
	case opRead, opWrite:
		fs.settleRings(n, ringWork{})
	case opSetAttr, opFallocate: // these may keep the file to themselves for long
		fs.settleRings(n, ringWork{revoke: anyOpen, tellGrowth: true})
	default:
		fs.settleRings(n, ringWork{tellGrowth: true})
	}
}

// noteUseOfPages catches a mapping that the library has not seen. Its pages would
// not show what goes through a ring.
func (fs *filesystem) noteUseOfPages(o *open) {
	if o.file.Writable() && o.ringUse.Swap(ringsForbidden) != ringsForbidden {
		fs.revokeAllRings(o.node, false)
	}
}

func (fs *filesystem) revokeRingsOf(o *open) {
	fs.settleRings(o.node, ringWork{revoke: func(other *open) bool { return other == o }, tellGrowth: true})
}

// settleAllRings comes before the engine flushes files that it finds by itself.
func (fs *filesystem) settleAllRings() {
	for _, n := range fs.rings.watched() {
		fs.settleRings(n, ringWork{})
	}
}

// mayHaveMissedRings reports whether attributes that were asked for at some
// moment, without settling the file's rings, may lack a write.
func (n *node) mayHaveMissedRings(asked moment) bool {
	return n.rings.active.Load() || moment(n.rings.emptiedAt.Load()) > asked
}
