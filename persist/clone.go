package persist

import (
	"cmp"
	"math"
	"syscall"

	"github.com/crfs/crfs/internal/store/btree"
	"github.com/crfs/crfs/internal/vfs"
)

// Clone copies a tree to a new name, atomically and without copying its data,
// and seals the copy if asked. Open files are copied as they stand, evicted
// ones stay evicted, and a torn one refuses a sealed copy. The copy belongs to
// the caller, unless that is root. Only regular files keep their notes.
//
// Changes within the tree wait meanwhile. All other calls go on.
func (e Export) Clone(who vfs.Cred, from, toDir vfs.Handle, name string, sealed bool) (vfs.Entry, error) {
	e.request.Observe = nil
	var r *pendingClone
	return e.changeEntry(func(t *txn) (*inode, error) {
		source, err := e.inode(from)
		if err != nil {
			return nil, err
		}
		if sealed && source.dir == nil {
			return nil, syscall.ENOTDIR
		}
		parent, err := e.checkCreate(who, toDir, name)
		if err != nil {
			return nil, err
		}
		o := op{
			kind: opClone, ino: source.ino, generation: t.epoch, time: t.now,
			privileged: bit(who.UID == 0), attrs: t.inherited(who, parent, vfs.Spec{}),
		}
		if r != nil && r.op.attrs.gid != o.attrs.gid { // the parent's group has changed
			t.claim.end()
		}
		err = t.prepare(func(w *walk) error {
			r = newPendingClone(o, &t.zones)
			if r.spread = t.cluster != nil; sealed {
				r.members = newMembers()
			}
			return t.buildClone(w, who, source, r)
		})
		if err != nil {
			return nil, err
		}
		if err := t.mayAdopt(r, parent); err != nil {
			return nil, err
		}
		o = r.op
		o.other, o.pendingClone = cmp.Or(r.first, t.nextIno), r
		t.emit(&o)
		made := t.inodes[o.other]
		t.addName(parent, name, made)
		if sealed {
			t.sealTree(made, r.members, r.digest)
		}
		return made, nil
	})
}

func (s *Store) buildClone(w *walk, who vfs.Cred, source *inode, r *pendingClone) error {
	err := w.tree("copy", source, func(v visit) error {
		n := v.child
		switch {
		case n.dir != nil && !n.permits(who, vfs.Read|vfs.Execute), !n.permits(who, vfs.Read):
			return syscall.EACCES
		case isDevice(n.kind) && who.UID != 0:
			return syscall.EPERM
		case r.members != nil && n.flags&flagTorn != 0:
			return ErrTorn
		}
		n.extents.Share()
		w.items += len(n.extents.Leaves()) / btree.LeafItems
		return nil
	})
	if err != nil {
		return err
	}
	roomBytes := s.budget - s.metadataBytes
	if err := w.runUnlocked(func(w *walk) error { return r.build(w, source, roomBytes) }); err != nil {
		return err
	}
	return s.numberAhead(w, r)
}

func (t *txn) mayAdopt(r *pendingClone, into *inode) error {
	if r.first == 0 {
		if err := t.mayNumber(r.count); err != nil {
			return err
		}
	}
	more := Amount{Bytes: r.usedBytes, Files: int64(r.count)}
	return cmp.Or(into.mayReceive(r.op.privileged != 0, &r.op.attrs, more), t.mayGrow(ordinary, r.metadataBytes+blockBytes))
}

// reservation keeps the inode numbers from first on for a pending clone.
type reservation struct {
	first uint64
	done  chan struct{}
}

// mayNumber returns a restartError if so many new inodes would run into a reservation.
func (s *Store) mayNumber(count uint64) error {
	if s.reserved != nil && s.nextIno+count > s.reserved.first {
		return &restartError{await: s.reserved.done}
	}
	return nil
}

// numberAhead numbers, in steps, a pending clone that is too large for one. A clone's
// record must number it above every inode made before, so it leaves a gap for
// those that others make meanwhile.
func (s *Store) numberAhead(w *walk, r *pendingClone) error {
	if r.count <= uint64(s.stepItems) {
		return nil
	}
	for s.reserved != nil { // its holder waits for no claim
		done := s.reserved.done
		s.mu.Unlock()
		<-done
		s.mu.Lock()
	}
	s.reserved = &reservation{first: s.nextIno + r.count, done: make(chan struct{})}
	w.claim.cleanUp = func() {
		for ino := r.first; s.unadopted > 0; ino++ {
			delete(s.inodes, ino)
			s.unadopted--
			w.pause(1)
		}
		close(s.reserved.done)
		s.reserved = nil
	}
	return s.number(w, r, s.reserved.first)
}

// cloneTree numbers the copies in the order of a walk, so replay makes the same
// tree from one small op.
func (st *state) cloneTree(source *inode, o *op) error {
	if o.other < st.nextIno || o.other > maxNumber {
		return errMalformed
	}
	r := o.pendingClone
	if r == nil {
		r = newPendingClone(*o, &st.zones)
		if err := r.build(&walk{}, source, math.MaxInt64); err != nil {
			return err
		}
	}
	if r.first == 0 {
		if err := st.number(&walk{}, r, o.other); err != nil {
			return err
		}
	}
	st.adopt(r, source.export)
	return nil
}
