package persist

import (
	"slices"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/store/btree"
	"github.com/crfs/crfs/internal/store/zones"
)

// pendingClone is a copy of a tree that is not yet part of the state. Nothing leads
// to it and no total counts it, so one that is given up, or cut short by a
// crash, leaves nothing behind. Its source keeps its runs in use.
type pendingClone struct {
	op      op       // the clone that it is for
	members *members // if it is to be sealed
	spread  bool     // the store has data servers, so each copy must be looked at

	copies btree.Map[*inode]
	count  uint64
	linked map[*inode]*inode // the copies of files that have several names

	first, digest uint64 // once it is numbered

	// What it will add to the state's totals.
	metadataBytes, usedBytes, extents int64
	ledger                            ledger
	sources                           map[string]int64
	zones                             *zones.Allocator
	shares                            map[int]zones.Usage
	objectLeaves                      []btree.Leaf[extent]
	foldable                          foldQueue
}

func newPendingClone(o op, z *zones.Allocator) *pendingClone {
	return &pendingClone{op: o, ledger: ledger{}, linked: map[*inode]*inode{}, sources: map[string]int64{}, zones: z, shares: map[int]zones.Usage{}}
}

// build gives up once the pending clone is past roomBytes of metadata.
func (r *pendingClone) build(w *walk, top *inode, roomBytes int64) error {
	var above []*inode // the copies of the directories that the walk is in
	return w.tree("copy", top, func(v visit) error {
		if r.metadataBytes > roomBytes {
			return &noRoomError{refusal: errOverBudget}
		}
		n, known := r.linked[v.child]
		if !known {
			n = r.copy(v.child)
		}
		if above = append(above[:v.depth], n); v.depth > 0 {
			r.metadataBytes += above[v.depth-1].addEntry(v.name, v.cookie, n)
		}
		if known {
			return nil
		}
		return r.countExtents(w, n)
	})
}

func (r *pendingClone) copy(source *inode) *inode {
	n := &inode{
		export: source.export, generation: r.op.generation, kind: source.kind, major: source.major, minor: source.minor,
		attrs: source.attrs, extents: source.extents.Clone(), xattrs: source.xattrs, usedBytes: source.usedBytes,
		protection: protection{unset: r.spread},
	}
	n.ctime, n.flags = r.op.time, n.flags|flagCloned
	if owner := &r.op.attrs; r.op.privileged == 0 {
		if n.uid != owner.uid || n.gid != owner.gid {
			n.perm &^= syscall.S_ISUID | syscall.S_ISGID
		}
		n.uid, n.gid = owner.uid, owner.gid
	}
	private := func(x xattr) bool {
		return x.name == keyKilled || !n.isRegular() && strings.HasPrefix(x.name, keyNote)
	}
	if slices.ContainsFunc(n.xattrs, private) {
		n.xattrs = slices.DeleteFunc(slices.Clone(n.xattrs), private)
	}
	for _, x := range n.xattrs {
		if r.metadataBytes += valueCost(x.name, x.value); x.name == keyOrigin {
			r.sources[sourceOf(x.value)]++
		}
	}
	if r.members != nil {
		r.members.add(n)
	}
	if source.links > 1 {
		r.linked[source] = n
	}
	r.copies.Set(int64(r.count), n)
	r.count++
	r.metadataBytes += n.initialize()
	r.usedBytes += n.usedBytes
	r.ledger.add(&n.attrs, 0, Amount{Bytes: n.usedBytes, Files: 1})
	return n
}

func (r *pendingClone) countExtents(w *walk, n *inode) error {
	var before btree.Item[extent]
	for _, l := range n.extents.Leaves() {
		inObjects := false
		for _, it := range l.Items {
			if it.Value.object != 0 {
				inObjects = true
			} else {
				r.zones.Tally(r.shares, it.Value.run(), it.Value.used())
			}
			if it.Value.folded() {
				r.zones.Tally(r.shares, it.Value.table.place(), Range{})
			}
			r.foldable.notice(n, before, it)
			before = it
		}
		if inObjects {
			r.objectLeaves = append(r.objectLeaves, l)
		}
		r.extents += int64(len(l.Items))
		r.metadataBytes += int64(len(l.Items)) * extentCost
		if err := w.advance(len(l.Items)); err != nil {
			return err
		}
	}
	return nil
}

// number puts a pending clone in the table of inodes, at or above nextIno, where
// nobody looks.
func (st *state) number(w *walk, r *pendingClone, first uint64) error {
	r.first = first
	for i, n := range r.copies.All() {
		n.ino = first + uint64(i)
		st.inodes[n.ino] = n
		st.unadopted++
		r.digest += n.digest() * uint64(max(n.links, 1))
		if err := w.advance(1); err != nil {
			return err
		}
	}
	return nil
}

// adopt makes a numbered pending clone part of the state.
func (st *state) adopt(r *pendingClone, into *export) {
	st.nextIno = r.first + r.count
	st.unadopted -= int(r.count)
	st.metadataBytes += r.metadataBytes
	st.extents += r.extents
	for owner, u := range r.ledger { // with the default copies, until the sweep gives them their protection
		into.ledger.addTo(owner, 0, Amount{Bytes: u.bytes[0], Files: u.files})
	}
	for source, files := range r.sources {
		st.sources[source] += files
	}
	st.zones.CountShared(r.shares)
	if st.folding {
		st.foldable = append(st.foldable, r.foldable...)
	}
	if len(r.objectLeaves) > 0 {
		st.uncounted = append(st.uncounted, r.objectLeaves)
	}
}
