package persist

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"slices"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

var errSealed = fmt.Errorf("part of a committed checkpoint: %w", syscall.EPERM)

// Seal records that a directory is a checkpoint. Sequence grows across the store.
type Seal struct {
	Dir      vfs.Handle
	Sequence uint64
	Time     vfs.Time
}

type seal struct {
	sequence uint64
	time     vfs.Time
	digest   uint64 // lets Check see that the tree is what was sealed
}

func digestOf(root *inode) (digest uint64) {
	for n := range root.tree() {
		digest += n.ino*0x9e3779b97f4a7c15 ^ n.version
	}
	return digest
}

func (st *state) seal(root *inode, sl seal) error {
	if _, sealed := st.seals[root]; sealed || root.dir == nil {
		return errMalformed
	}
	for n := range root.tree() {
		n.frozen++
	}
	st.seals[root] = sl
	st.lastSeal = max(st.lastSeal, sl.sequence)
	st.metadataBytes += tableRowCost
	return nil
}

func (st *state) unseal(root *inode) {
	if _, sealed := st.seals[root]; sealed {
		for n := range root.tree() {
			n.frozen--
		}
		delete(st.seals, root)
		st.metadataBytes -= tableRowCost
	}
}

// withdraw unseals the checkpoint that a directory is part of, if any.
func (t *txn) withdraw(dir *inode) {
	for ; dir != nil && dir.frozen > 0; dir = dir.dir.parent {
		if _, sealed := t.seals[dir]; sealed {
			t.emit(&op{kind: opUnseal, ino: dir.ino})
			return
		}
	}
}

// MaxPathBytes bounds the paths within a tree that is sealed or cloned, and so
// the recursion of whatever walks one. Linux can open no longer path.
const MaxPathBytes = 4095

var errTooDeep = fmt.Errorf("the path is longer than %d bytes: %w", MaxPathBytes, syscall.ENAMETOOLONG)

// checkTree returns the first objection to anything in a tree, with its path.
func checkTree(action string, root *inode, object func(*inode) error) error {
	var path []byte // each name with a slash before it
	var check func(*inode) error
	check = func(n *inode) error {
		if len(path) > 1+MaxPathBytes {
			return errTooDeep
		}
		if err := object(n); err != nil || n.dir == nil {
			return err
		}
		above := len(path)
		for _, entry := range n.dir.entries.all() {
			path = append(append(path[:above], '/'), entry.name...)
			if err := check(entry.child); err != nil {
				return err
			}
		}
		return nil
	}
	if err := check(root); err != nil {
		return &fs.PathError{Op: action, Path: cmp.Or(strings.TrimPrefix(string(path), "/"), "."), Err: err}
	}
	return nil
}

// Seal makes a tree a checkpoint, atomically, or returns the seal that it has.
// Every change within it then gets EPERM, bar Unlink and Rmdir, which unseal
// it. The caller must own, or be able to write, all of it.
func (e Export) Seal(who vfs.Cred, dir vfs.Handle) (Seal, error) {
	return e.SealUnlessKilled(who, dir, math.MaxInt64)
}

// SealUnlessKilled is Seal, but gives ErrWriterKilled if a file was closed as
// vfs.Killed at or after since, even while others are still open.
func (e Export) SealUnlessKilled(who vfs.Cred, dir vfs.Handle, since vfs.Time) (Seal, error) {
	var made Seal
	_, err := e.store.tidy(e.request, 0, func(t *txn) (*inode, error) {
		root, err := e.directory(who, dir, vfs.Execute)
		if err != nil {
			return nil, err
		}
		if _, sealed := t.seals[root]; !sealed {
			if err := cmp.Or(maySeal(who, root, since), t.mayGrow(tidying, tableRowCost)); err != nil {
				return nil, err
			}
			t.forget(root, keyRepaired)
			t.sealTree(root)
		}
		made = e.sealOf(root)
		return root, nil
	})
	if err != nil {
		return Seal{}, err
	}
	if made.Sequence == 0 { // a duplicate
		made, _ = e.SealOf(dir)
	}
	return made, nil
}

func maySeal(who vfs.Cred, root *inode, since vfs.Time) error {
	killed := checkTree("seal", root, func(n *inode) error {
		if n.killedSince(since) {
			return ErrWriterKilled
		}
		return nil
	})
	refusal := checkTree("seal", root, func(n *inode) error {
		switch {
		case !n.ownedBy(who) && !mayWriteAll(who, n):
			return syscall.EACCES
		case n.dir != nil && n.frozen > 0:
			return ErrNested
		case n.flags&flagTorn != 0:
			return ErrTorn
		case n.writers > 0:
			return ErrOpenForWriting
		}
		return nil
	})
	if refusal == nil || killed != nil && errors.Is(refusal, ErrOpenForWriting) {
		return killed
	}
	return refusal
}

// mayWriteAll excludes a sticky directory, whose writers each have only their
// own part of it.
func mayWriteAll(who vfs.Cred, n *inode) bool {
	return n.permits(who, vfs.Write) && (n.dir == nil || n.perm&syscall.S_ISVTX == 0)
}

func (t *txn) sealTree(root *inode) {
	t.emit(&op{kind: opSeal, ino: root.ino, sequence: t.lastSeal + 1, time: t.now, digest: digestOf(root)})
}

// Unseal makes a checkpoint an ordinary tree again, or one that a repair has
// withdrawn. It changes nothing in any other directory.
func (e Export) Unseal(who vfs.Cred, dir vfs.Handle) error {
	_, err := e.store.mutate(e.request, 0, func(t *txn) (*inode, error) {
		root, err := e.directory(who, dir, vfs.Execute)
		if err != nil {
			return nil, err
		}
		if !root.ownedBy(who) && !mayWriteAll(who, root) {
			return nil, syscall.EACCES
		}
		if _, sealed := t.seals[root]; sealed {
			t.emit(&op{kind: opUnseal, ino: root.ino})
		}
		t.forget(root, keyRepaired)
		return root, nil
	})
	return err
}

// WithdrawnByRepair reports whether a directory was a checkpoint until a repair
// found it damaged, and has been neither sealed nor unsealed since.
func (e Export) WithdrawnByRepair(dir vfs.Handle) bool {
	mark, _ := e.hidden(dir, keyRepaired) // a directory that is gone has none
	return mark != nil
}

func (e Export) sealOf(root *inode) Seal {
	sl := e.store.seals[root]
	return Seal{Dir: e.handle(root.ino, root.generation), Sequence: sl.sequence, Time: sl.time}
}

// SealOf returns a directory's seal, if it has one.
func (e Export) SealOf(dir vfs.Handle) (Seal, bool) {
	e.store.mu.Lock()
	defer e.store.mu.Unlock()
	root, _ := e.inode(dir)
	if _, sealed := e.store.seals[root]; !sealed {
		return Seal{}, false
	}
	return e.sealOf(root), true
}

// Seals returns the export's seals, in order of sequence.
func (e Export) Seals() []Seal {
	var all []Seal
	e.store.mu.Lock()
	for root := range e.store.seals {
		if root.export == e.export {
			all = append(all, e.sealOf(root))
		}
	}
	e.store.mu.Unlock()
	slices.SortFunc(all, func(a, b Seal) int { return cmp.Compare(a.Sequence, b.Sequence) })
	return all
}
