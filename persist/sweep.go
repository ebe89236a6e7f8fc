package persist

import (
	"slices"

	"github.com/crfs/crfs/internal/store/btree"
)

// discard takes whole leaves of extents, which n has just lost, out of the
// totals. A huge file has too many for one hold of the lock, so their space
// stays in use until a sweep.
func (st *state) discard(n *inode, lost []btree.Leaf[extent]) {
	if len(lost) == 0 {
		return
	}
	var bytes int64
	if kept := n.extents.Leaves(); len(kept) < len(lost) {
		bytes = n.usedBytes - bytesOf(kept)
	} else {
		bytes = bytesOf(lost)
	}
	n.usedBytes -= bytes
	n.charge(-bytes)
	st.discarded = append(st.discarded, lost)
}

func bytesOf(leaves []btree.Leaf[extent]) (bytes int64) {
	for _, l := range leaves {
		for i := range l.Items {
			bytes += int64(l.Items[i].Value.length)
		}
	}
	return bytes
}

// unswept counts what changes have left for sweep to do.
func (st *state) unswept() int {
	return len(st.discarded) + len(st.ending) + len(st.uncounted) + len(st.unused) + len(st.unprotected)
}

// sweep finishes, in steps, what applied ops have left of their work. Several
// may sweep at once, and each returns only when nothing is left.
func (st *state) sweep(w *walk) {
	for st.unswept() > 0 {
		switch {
		case len(st.ending) > 0:
			st.closeOpens(w, st.ending[0])
		case len(st.unprotected) > 0:
			st.protectChildren(w)
		case len(st.uncounted) > 0:
			w.pause(st.countClonedLeaf())
		case len(st.discarded) > 0:
			w.pause(st.freeLeaf())
		default:
			st.dropUnused()
			w.pause(1)
		}
	}
}

// freeLeaf frees some discarded extents, and returns how many.
func (st *state) freeLeaf() int {
	leaf := popLeaf(&st.discarded)
	for _, it := range leaf.Items {
		st.countSpace(it.Value, -1, false)
	}
	return len(leaf.Items)
}

// popLeaf takes a leaf from lists of them, none of which is empty.
func popLeaf(lists *[][]btree.Leaf[extent]) btree.Leaf[extent] {
	last := len(*lists) - 1
	leaves := (*lists)[last]
	if (*lists)[last] = leaves[1:]; len(leaves) == 1 {
		(*lists)[last], *lists = nil, (*lists)[:last]
	}
	return leaves[0]
}

func (st *state) closeOpens(w *walk, ended *session) {
	for _, opened := range ended.opens {
		st.markTorn(opened.inode)
		if st.removeOpen(opened); opened.inode.links == 0 {
			ended.orphans = append(ended.orphans, opened.inode)
		}
		w.pause(1)
	}
	st.ending = slices.DeleteFunc(st.ending, func(ses *session) bool { return ses == ended })
}

// markTorn marks n if a session was lost while writing it. It must precede any
// change that reads n's flags, which may come before the sweep does.
func (st *state) markTorn(n *inode) {
	for _, ended := range st.ending {
		if ended.writing[n] > 0 {
			delete(ended.writing, n)
			st.edit(n)
			n.flags |= flagTorn
		}
	}
}
