package checkpoint

import (
	"cmp"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/drain"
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
	newest  *entry // the one that a restart reads, if any
	swept   bool   // no removal in the parent is half done; only its retention pass uses this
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
	steps []step
	attr  vfs.Attr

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

// buildIndex wakes the workers for all that it finds.
func (s *Service) buildIndex() {
	s.index = index{
		byDir: map[vfs.Handle]*entry{}, byCopy: map[drain.ID]*entry{}, families: map[vfs.Handle]*family{},
		beneath: map[step]map[*entry]struct{}{}, transfers: map[uint64]*transfer{}, withdrawals: s.store.Withdrawals(),
	}
	for _, e := range s.exports {
		for _, seal := range e.fs.Seals() {
			s.refresh(e.fs, seal.Dir)
		}
	}
}

// shelfOf returns nil for an export that the service does not look after.
func (s *Service) shelfOf(fs persist.Export) *shelf {
	for _, sh := range s.exports {
		if sh.name == fs.Name() {
			return sh
		}
	}
	return nil
}

// refresh files a directory as the store now has it, and wakes the workers that
// this concerns. It returns nil for one that is no checkpoint.
func (s *Service) refresh(fs persist.Export, dir vfs.Handle) *entry {
	ix := &s.index
	ix.mu.Lock()
	defer ix.mu.Unlock()
	sh, e := s.shelfOf(fs), ix.byDir[dir]
	if sh == nil {
		return nil
	}
	cp, sealed := find(sh.fs, dir)
	if e != nil && e.seal != cp.seal {
		s.drop(e)
		e = nil
	}
	if !sealed {
		return nil
	}
	at, steps, err := trace(cp.fs, dir)
	attr, attrErr := cp.fs.GetAttr(root, dir)
	if err != nil || attrErr != nil {
		return e // it has just been removed
	}
	fresh := e == nil
	if fresh {
		// Stale entries are swept often enough to bound them, and no more often.
		if s.unnoticedWithdrawals() > uint64(len(ix.byDir)/2) {
			s.dropWithdrawn()
		}
		e = &entry{shelf: sh, attr: attr}
	} else {
		ix.count(e, -1)
		defer ix.forgetIfEmpty(e.parent)
	}
	was, moved := e.standing, at != e.location
	was.superseded = true // which is for its family to say
	e.checkpoint, e.rank, e.location, e.steps = cp, cp.rank(), at, steps
	e.standing = standing{
		whole: cp.Damage == "", drained: s.isDrained(cp), waiting: s.waitsToDrain(cp), superseded: true,
		misplaced: s.isDrained(cp) && string(cp.Placed) != at.path, working: isWork(at.name), setAside: vfs.IsSetAside(at.name),
	}
	if !e.needsDrain() {
		e.failure, e.pause = nil, 0
	}
	ix.count(e, +1)

	if fresh && !cp.Evicted {
		s.measurer.wake(dir)
	}
	if e.needsDrain() && (moved || !was.needsDrain()) {
		s.drainer.wake(at.parent)
	}
	if (moved || e.standing != was) && !e.working {
		s.retainer.wake(at.parent)
	}
	if s.drain != nil {
		s.evictor.wake(everything)
	}
	return e
}

// trace finds a directory and the way to it, as they were at one moment.
func trace(fs persist.Export, dir vfs.Handle) (location, []step, error) {
	for {
		before, err := fs.Path(dir)
		var steps []step
		for inner, rest := dir, before; err == nil && rest != "."; rest = path.Dir(rest) {
			var outer vfs.Entry
			outer, err = fs.Lookup(root, inner, "..")
			steps, inner = append(steps, step{dir: inner}, step{outer.Handle, path.Base(rest)}), outer.Handle
		}
		after, pathErr := fs.Path(dir)
		if pathErr != nil || err != nil && after == before {
			return location{}, nil, cmp.Or(pathErr, err)
		}
		if after == before {
			return location{steps[1].dir, steps[1].name, before}, steps, nil
		}
	}
}

// count files an entry everywhere, or with a sign of -1 takes it out.
func (ix *index) count(e *entry, sign int) {
	f := ix.families[e.parent]
	if f == nil {
		f = &family{shelf: e.shelf}
		ix.families[e.parent] = f
	}
	e.shelf.count += sign
	f.members.count(e, sign)
	if e.needsDrain() {
		f.toDrain.count(e, sign)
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
	var newest *entry
	for _, e := range slices.Backward(f.members) {
		if e.whole && !e.hidden() {
			newest = e
			break
		}
	}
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

func (f *family) has(e *entry) bool {
	for _, member := range f.members[f.members.search(e.rank):] {
		if member == e || member.rank != e.rank {
			return member == e
		}
	}
	return false
}

// The functions from here to withIndex need the index's lock.

// drop forgets a checkpoint that has been withdrawn.
func (s *Service) drop(e *entry) {
	s.index.count(e, -1)
	s.index.forgetIfEmpty(e.parent)
	s.index.withdrawals++
	if e.Copy != "" && s.drain != nil {
		s.pruner.wake(everything)
	}
}

// dropped drops an entry if it is stale.
func (s *Service) dropped(e *entry) bool {
	stale := e.stands() != nil
	if stale {
		s.drop(e)
	}
	return stale
}

// unnoticedWithdrawals is 0 only if no entry is stale.
func (s *Service) unnoticedWithdrawals() uint64 { return s.store.Withdrawals() - s.index.withdrawals }

// dropWithdrawn leaves no stale entry. It is quick unless there may be one.
func (s *Service) dropWithdrawn() {
	if withdrawals := s.store.Withdrawals(); withdrawals != s.index.withdrawals {
		for _, e := range s.index.byDir {
			s.dropped(e)
		}
		s.index.withdrawals = withdrawals
	}
}

func withIndex[T any](s *Service, use func(*index) T) T {
	s.index.mu.Lock()
	defer s.index.mu.Unlock()
	return use(&s.index)
}

// matching returns the checkpoints that pass a test, in no order.
func (s *Service) matching(test func(*entry) bool) []checkpoint {
	return withIndex(s, func(ix *index) (found []checkpoint) {
		for _, e := range ix.byDir {
			if test(e) {
				found = append(found, e.checkpoint)
			}
		}
		return found
	})
}

// moved follows a rename.
func (s *Service) moved(r persist.Renaming) {
	dirs := withIndex(s, func(ix *index) (dirs []vfs.Handle) {
		for _, at := range []step{{dir: r.Entry.Handle}, {r.Dir, r.Name}} {
			for e := range ix.beneath[at] {
				dirs = append(dirs, e.seal.Dir)
			}
		}
		return dirs
	})
	for _, dir := range dirs {
		s.refresh(r.Export, dir)
	}
}

func (s *Service) holdsCheckpoints(dir vfs.Handle) bool {
	return withIndex(s, func(ix *index) bool {
		for e := range ix.beneath[step{dir: dir}] {
			if !s.dropped(e) {
				return true
			}
		}
		return false
	})
}
