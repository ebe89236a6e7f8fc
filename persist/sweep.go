package persist

// discard takes whole leaves of extents, which n has just lost, out of the
// totals. A huge file has too many for one hold of the lock, so their space
// stays in use until a sweep.
func (st *state) discard(n *inode, lost []leaf[extent]) {
	if len(lost) == 0 {
		return
	}
	var bytes int64
	if kept := n.extents.leaves; len(kept) < len(lost) {
		bytes = n.usedBytes - bytesOf(kept)
	} else {
		bytes = bytesOf(lost)
	}
	n.usedBytes -= bytes
	n.export.usedBytes -= bytes
	st.discarded = append(st.discarded, lost)
}

func bytesOf(leaves []leaf[extent]) (bytes int64) {
	for _, l := range leaves {
		for i := range l.items {
			bytes += int64(l.items[i].value.length)
		}
	}
	return bytes
}

// sweep frees the space of discarded extents. Several may sweep at once.
func (st *state) sweep(w *walk) {
	for len(st.discarded) > 0 {
		last := len(st.discarded) - 1
		leaves := st.discarded[last]
		if st.discarded[last] = leaves[1:]; len(leaves) == 1 {
			st.discarded[last], st.discarded = nil, st.discarded[:last]
		}
		for _, it := range leaves[0].items {
			st.countSpace(it.value, -1, false)
		}
		w.pause(len(leaves[0].items))
	}
}
