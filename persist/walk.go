package persist

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"strings"
	"sync"
	"syscall"

	"github.com/crfs/crfs/internal/store/btree"
)

// defaultStepItems is how many inodes, names or extents long work deals with in
// one hold of the lock. That takes well under a millisecond.
const defaultStepItems = 512

// MaxPathBytes bounds the paths within a tree that is sealed or cloned, and so
// the recursion of whatever walks one. Linux can open no longer path.
const MaxPathBytes = 4095

var errTooDeep = fmt.Errorf("the path is longer than %d bytes: %w", MaxPathBytes, syscall.ENAMETOOLONG)

// walk is long work under the store's lock, which it lets go of between steps.
// The zero value is for recovery, which has nobody to make way for.
type walk struct {
	store    *Store
	claim    *claim // nil if the tree need not keep still
	unlocked bool   // it holds the claim's lock instead of the store's
	items    int    // since the last pause
	path     []byte // each name with a slash before it
}

// pause lets others have the lock, if so many more items fill the step.
func (w *walk) pause(items int) {
	if w.items += items; w.store != nil && w.items >= w.store.stepItems {
		w.items = 0
		var held sync.Locker = &w.store.mu
		if w.unlocked {
			held = &w.claim.reading
		}
		held.Unlock()
		w.store.betweenSteps()
		held.Lock()
	}
}

// runUnlocked runs work that only reads a tree that w has claimed, without the store's
// lock. Work that allocates much belongs here, where the garbage collector's
// demands on it delay nobody else.
func (w *walk) runUnlocked(work func(*walk) error) error {
	w.store.mu.Unlock()
	defer w.store.mu.Lock()
	w.claim.reading.Lock()
	defer w.claim.reading.Unlock()
	return work(&walk{store: w.store, claim: w.claim, unlocked: true})
}

// advance is pause, and returns an error if the work has become useless.
func (w *walk) advance(items int) error {
	switch w.pause(items); {
	case w.store != nil && !w.unlocked && w.store.closed:
		return ErrClosed
	case w.claim != nil && w.claim.ended:
		return &restartError{await: w.claim.done}
	}
	return nil
}

// visit is one name that a walk meets. The top has depth 0, and no name.
type visit struct {
	dirent
	cookie int64
	depth  int
}

// tree claims and visits root and every name beneath it, depth first and in
// order of cookie. It returns the first objection, with its path.
func (w *walk) tree(action string, root *inode, object func(visit) error) error {
	var descend func(visit) error
	descend = func(v visit) error {
		if len(w.path) > 1+MaxPathBytes {
			return errTooDeep
		}
		if err := w.enter(v.child); err != nil {
			return err
		}
		if err := object(v); err != nil || v.child.dir == nil {
			return err
		}
		above, entries := len(w.path), v.child.dir.entries.Clone() // which may change in a pause
		for cookie, entry := range entries.All() {
			w.path = append(append(w.path[:above], '/'), entry.name...)
			if err := descend(visit{entry, cookie, v.depth + 1}); err != nil {
				return err
			}
		}
		return nil
	}
	return w.withPath(action, descend(visit{dirent: dirent{child: root}}))
}

func (w *walk) enter(n *inode) error {
	if err := w.advance(1); err != nil || w.claim == nil || w.unlocked {
		return err
	}
	if err := w.claim.checkConflict(n); err != nil {
		return err
	}
	n.claim = w.claim
	return nil
}

// withPath gives an objection the path that the walk has reached.
func (w *walk) withPath(action string, err error) error {
	if err == nil || errors.Is(err, ErrClosed) {
		return err
	}
	return &fs.PathError{Op: action, Path: cmp.Or(strings.TrimPrefix(string(w.path), "/"), "."), Err: err}
}

// scanInodes visits, under the lock, every inode that lasts the whole scan.
// After each step it calls collect, and then digest without the lock.
func (s *Store) scanInodes(visit func(*inode), collect func(last bool), digest func()) {
	s.mu.Lock()
	visited := 0
	for ino, n := range s.inodes { // a map may change between the steps of a range
		if ino < s.nextIno {
			visit(n)
		}
		if visited++; visited%s.stepItems == 0 {
			collect(false)
			s.mu.Unlock()
			digest()
			s.betweenSteps()
			s.mu.Lock()
		}
	}
	collect(true)
	s.mu.Unlock()
	digest()
}

// scanExtents visits, without the lock, the extents of every file that lasts the whole scan.
func (s *Store) scanExtents(visit func(n *inode, extents iter.Seq2[int64, extent])) {
	type file struct {
		inode   *inode
		extents btree.Map[extent]
	}
	var batch []file
	s.scanInodes(func(n *inode) {
		if n.usedBytes > 0 {
			batch = append(batch, file{n, n.extents.Clone()})
		}
	}, func(bool) {}, func() {
		for i := range batch {
			visit(batch[i].inode, batch[i].extents.All())
		}
		batch = batch[:0]
	})
}
