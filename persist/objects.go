package persist

import (
	"slices"

	"github.com/crfs/crfs/internal/store/btree"
	"github.com/crfs/crfs/internal/store/zones"
	"github.com/crfs/crfs/internal/vfs"
)

// objectCost and copyCost count toward state.metadataBytes.
const objectCost, copyCost = 80, 48

// object is the data of one write, which data servers hold. It lasts for as
// long as an extent refers to it.
type object struct {
	id          vfs.ObjectID // which its first copy had
	zones.Usage              // by extents
	length      int64
	born        uint64     // the record that made it
	copies      []vfs.Copy // replaced rather than changed
}

// objectTable is the part of the state that says where objects are.
type objectTable struct {
	objects map[vfs.ObjectID]*object // by their own IDs, and by those of their copies
	servers map[vfs.ServerID]*serverSpace

	objectCount, objectBytes int64
	deadBytes                int64 // that Compact would free

	uncounted [][]btree.Leaf[extent] // of clones, for sweep
	unused    []*object              // perhaps; for sweep
	doomed    []vfs.Copy             // to be deleted once the journal is durable

	suspects  map[*inode]struct{} // files that may have too few copies, or too many
	suspected chan struct{}       // holds a token while there are any
}

// serverSpace is what a data server holds, and how much it could.
type serverSpace struct {
	copies, storedBytes int64
	// These are not stored. The free space is roomBytes less storedBytes, so it
	// follows writes and removals without waiting for the server's next report.
	totalBytes, roomBytes int64
}

func (ot *objectTable) space(server vfs.ServerID) *serverSpace {
	if ot.servers[server] == nil {
		ot.servers[server] = &serverSpace{}
	}
	return ot.servers[server]
}

func (sp *serverSpace) freeBytes() int64 {
	return min(sp.totalBytes, max(0, sp.roomBytes-sp.storedBytes))
}

// countObject adds an extent to its object, or with a sign of -1 takes it away.
// The first extent makes the object, and opObject then says where it is.
func (st *state) countObject(e extent, sign int64) {
	o := st.objects[e.object]
	if o == nil {
		o = &object{id: e.object, born: st.sequence}
		st.objects[o.id] = o
		st.objectCount++
		st.metadataBytes += objectCost
	}
	st.deadBytes -= o.deadBytes()
	o.Extents, o.Bytes = o.Extents+sign, o.Bytes+sign*int64(e.length)
	if st.deadBytes += o.deadBytes(); o.Extents == 0 {
		st.unused = append(st.unused, o)
	}
}

// placeObject ignores an object that no extent refers to, as after damage.
func (st *state) placeObject(id vfs.ObjectID, length int64, copies []vfs.Copy) error {
	o := st.objects[id]
	switch {
	case length <= 0 || length > vfs.MaxBatchBytes || o != nil && o.id != id:
		return errMalformed
	case o == nil:
		return nil
	}
	for _, c := range copies {
		if other := st.objects[c.ID]; c.ID == 0 || other != nil && other != o {
			return errMalformed
		}
	}
	st.setCopies(o, length, copies)
	return nil
}

func (st *state) setCopies(o *object, length int64, copies []vfs.Copy) {
	for _, old := range o.copies {
		if old.ID != o.id {
			delete(st.objects, old.ID)
		}
		if st.cluster != nil && !slices.Contains(copies, old) {
			st.doomed = append(st.doomed, old)
		}
	}
	st.countCopies(o, -1)
	o.length, o.copies = length, copies
	st.countCopies(o, +1)
	for _, c := range copies {
		st.objects[c.ID] = o
	}
}

func (st *state) countCopies(o *object, sign int64) {
	st.objectBytes, st.deadBytes = st.objectBytes+sign*o.length, st.deadBytes+sign*o.deadBytes()
	for _, c := range o.copies {
		sp := st.space(c.Server)
		sp.copies, sp.storedBytes = sp.copies+sign, sp.storedBytes+sign*o.length
		st.metadataBytes += sign * copyCost
	}
}

// countClonedLeaf counts some of a clone's extents toward their objects, and returns how many.
func (st *state) countClonedLeaf() int {
	leaf := popLeaf(&st.uncounted)
	for _, it := range leaf.Items {
		if it.Value.object != 0 {
			st.countObject(it.Value, +1)
		}
	}
	return len(leaf.Items)
}

// dropUnused forgets one object that has lost its last extent. Every clone must have been counted.
func (st *state) dropUnused() {
	last := len(st.unused) - 1
	o := st.unused[last]
	st.unused[last], st.unused = nil, st.unused[:last]
	if o.Extents == 0 && st.objects[o.id] == o {
		st.setCopies(o, 0, nil)
		delete(st.objects, o.id)
		st.objectCount--
		st.metadataBytes -= objectCost
	}
}

func (o *object) op() op {
	return op{kind: opObject, ino: uint64(o.id), end: o.length, copies: o.copies}
}

// scanObjects meets every object that lasts the whole scan. After each step it
// gives digest the chosen ones, without the lock. It stops if digest returns false.
func (s *Store) scanObjects(choose func(*object) bool, digest func([]object) bool) {
	var chosen []object
	visited := 0
	s.mu.RLock()
	for id, o := range s.objects { // a map may change between the steps of a range
		if id == o.id && choose(o) {
			chosen = append(chosen, *o)
		}
		if visited++; visited%s.stepItems == 0 {
			s.mu.RUnlock()
			if !digest(chosen) {
				return
			}
			chosen = chosen[:0]
			s.betweenSteps()
			s.mu.RLock()
		}
	}
	s.mu.RUnlock()
	digest(chosen)
}

// writeObjects adds the objects to a metadata snapshot, as they are now. Replay
// sets again whatever has changed since the metadata snapshot began.
func (s *Store) writeObjects(w *metaSnapshotWriter) {
	s.scanObjects(func(o *object) bool { return len(o.copies) > 0 && o.born <= w.root.Sequence }, func(objects []object) bool {
		for i := range objects {
			w.add(new(objects[i].op()))
		}
		return true
	})
}
