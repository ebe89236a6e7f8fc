package checkpoint

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// index files the checkpoints by what is to be done with them, so that no step
// costs more as they grow in number. It holds nothing that the seals and records
// do not, and whoever changes one of those calls refresh.
//
// An unlink withdraws a seal unannounced, so an entry may be stale. Whatever
// that could mislead checks the entries first.
type index struct {
	mu        sync.Mutex // never held over I/O, or the walk of a tree
	byDir     map[vfs.Handle]*entry
	byCopy    map[drain.ID]*entry
	families  map[vfs.Handle]*family // by parent
	beneath   map[step]map[*entry]struct{}
	transfers map[uint64]*transfer // by the seal's sequence

	damaged, waitingToDrain int
	withdrawals             uint64 // of the store's, those that have left no entry behind
}

// shelf is an export's part of the index.
type shelf struct {
	fs       persist.Export
	name     string
	readOnly bool
	count    int
	// These have data that eviction can drop, now or once they have drained.
	freeableBytes int64
	unmeasured    int
	// Of them, the drained ones, and how many superseded ones are on their way.
	superseded, newest oldestFirst
	supersededDraining int
}

// family is the checkpoints in one parent.
type family struct {
	shelf   *shelf
	members oldestFirst
	toDrain oldestFirst
	good    map[rights]int // how many members are whole and not hidden
	newest  *entry         // the one that a restart reads, if any
	swept   bool           // no removal in the parent is half done; only its retention pass uses this
}

// step is a directory on the way to a checkpoint, or with a name, its place in
// its parent. A rename that exchanges two reports one of each.
type step struct {
	dir  vfs.Handle
	name string
}

type entry struct {
	standing
	rank  uint64
	shelf *shelf
	checkpoint
	location
	steps  []step
	rights rights

	contents  *contents  // nil until it is measured
	measuring sync.Mutex // taken before the index's

	// Its last attempt to drain, if that failed.
	failure error
	pause   time.Duration
	retryAt time.Time
}

// standing is what the workers go by.
type standing struct {
	whole      bool // not known to be damaged
	drained    bool
	waiting    bool // to drain
	misplaced  bool // the drain has its old path
	working    bool // it is being removed or adopted
	setAside   bool
	superseded bool
}

func (st standing) hidden() bool     { return st.working || st.setAside }
func (st standing) needsDrain() bool { return !st.working && (st.waiting || st.misplaced) }

type oldestFirst []*entry

func (l oldestFirst) search(rank uint64) int {
	i, _ := slices.BinarySearchFunc(l, rank, func(e *entry, rank uint64) int { return cmp.Compare(e.rank, rank) })
	return i
}

// count adds an entry, or with a sign of -1 takes it away.
func (l *oldestFirst) count(e *entry, sign int) {
	i := l.search(e.rank)
	if sign > 0 {
		*l = slices.Insert(*l, i, e)
	} else if i += slices.Index((*l)[i:], e); i == 0 {
		(*l)[0], *l = nil, (*l)[1:]
	} else {
		*l = slices.Delete(*l, i, i+1)
	}
}

// count files an entry everywhere, or with a sign of -1 takes it out.
func (ix *index) count(e *entry, sign int) {
	f := ix.families[e.parent]
	if f == nil {
		f = &family{shelf: e.shelf, good: map[rights]int{}}
		ix.families[e.parent] = f
	}
	e.shelf.count += sign
	f.members.count(e, sign)
	if e.needsDrain() {
		f.toDrain.count(e, sign)
	}
	if e.whole && !e.hidden() {
		if f.good[e.rights] += sign; f.good[e.rights] == 0 {
			delete(f.good, e.rights)
		}
	}
	if !e.whole {
		ix.damaged += sign
	} else if e.waiting {
		ix.waitingToDrain += sign
	}
	e.shelve(sign)
	f.elect()
	if sign > 0 {
		ix.addKeys(e)
	} else {
		ix.removeKeys(e)
	}
}

func (ix *index) forgetIfEmpty(parent vfs.Handle) {
	if len(ix.families[parent].members) == 0 {
		delete(ix.families, parent)
	}
}

func (ix *index) addKeys(e *entry) {
	if ix.byDir[e.seal.Dir] = e; e.Copy != "" {
		ix.byCopy[e.Copy] = e
	}
	for _, at := range e.steps {
		if ix.beneath[at] == nil {
			ix.beneath[at] = map[*entry]struct{}{}
		}
		ix.beneath[at][e] = struct{}{}
	}
}

func (ix *index) removeKeys(e *entry) {
	if delete(ix.byDir, e.seal.Dir); ix.byCopy[e.Copy] == e {
		delete(ix.byCopy, e.Copy)
	}
	for _, at := range e.steps {
		if delete(ix.beneath[at], e); len(ix.beneath[at]) == 0 {
			delete(ix.beneath, at)
		}
	}
}

// shelve is the part of count that eviction goes by.
func (e *entry) shelve(sign int) {
	sh := e.shelf
	if e.Evicted || !e.drained && !e.needsDrain() {
		return
	}
	if e.contents == nil {
		sh.unmeasured += sign
	} else {
		sh.freeableBytes += int64(sign) * e.contents.residentBytes
	}
	switch {
	case e.drained && e.superseded:
		sh.superseded.count(e, sign)
	case e.drained:
		sh.newest.count(e, sign)
	case e.superseded && e.failure == nil:
		sh.supersededDraining += sign
	}
}

// amend changes what shelve goes by, in an entry that may have been dropped.
func (ix *index) amend(e *entry, change func()) {
	if ix.byDir[e.seal.Dir] == e {
		e.shelve(-1)
		defer e.shelve(+1)
	}
	change()
}

// elect marks the newest member, and all others as superseded.
func (f *family) elect() {
	newest := f.last(func(e *entry) bool { return e.whole && !e.hidden() })
	if newest == f.newest {
		return
	}
	for _, e := range []*entry{f.newest, newest} {
		if e != nil && f.has(e) {
			e.shelve(-1)
			e.superseded = e != newest
			e.shelve(+1)
		}
	}
	f.newest = newest
}

// last returns the newest member that passes a test, or nil.
func (f *family) last(test func(*entry) bool) *entry {
	for _, e := range slices.Backward(f.members) {
		if test(e) {
			return e
		}
	}
	return nil
}

func (f *family) has(e *entry) bool {
	for _, member := range f.members[f.members.search(e.rank):] {
		if member == e || member.rank != e.rank {
			return member == e
		}
	}
	return false
}
