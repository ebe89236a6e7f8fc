package persist

import (
	"errors"
	"math"
	"syscall"
)

// salvage follows a recovery past damage, and notes what it may have cost.
type salvage struct {
	report     Report
	problems   map[*inode]string // the first of each file
	badExtents map[*inode][]Range
	badObjects map[objectPlace]string // of a data server
	lostNames  []lostName
	rebuilt    []extentRef // plain extents, to replace folded ones whose tables are damaged

	inJournal    bool
	lostMetadata bool
	lastIno      uint64 // of the last op of the metadata snapshot
	gapBeforeIno uint64 // files numbered lower existed when records were lost
}

type lostName struct {
	parent *inode
	name   string
}

// markDamaged passes over a file of objects, each of which is whole or missing by itself.
func (s *salvage) markDamaged(n *inode, problem string) {
	if n != nil && n.dir == nil && !n.holdsObjects() && s.problems[n] == "" {
		s.problems[n] = problem
	}
}

// markBad notes bytes that a repair must take out of a file. An object goes whole.
func (s *salvage) markBad(n *inode, bad Range, problem string) {
	if !n.holdsObjects() {
		s.markDamaged(n, problem)
		s.badExtents[n] = append(s.badExtents[n], bad)
		return
	}
	for index := bad.Offset / ObjectStride; index <= (bad.End()-1)/ObjectStride; index++ {
		if at := (objectPlace{n, index}); s.badObjects[at] == "" {
			s.badObjects[at] = problem
		}
	}
}

// lost is told of ops that cannot be read. Which files they changed can only be
// guessed, so it blames every file that there is reason to suspect.
func (s *salvage) lost(st *state, problem string) {
	s.report.Damage = append(s.report.Damage, Damage{Problem: problem})
	s.lostMetadata = true
	if !s.inJournal {
		n := st.inodes[s.lastIno]
		s.markDamaged(n, "part of its description may be lost")
		if n != nil && n.holdsObjects() && n.usedBytes > 0 {
			last, _ := n.extents.Floor(math.MaxInt64)
			s.markBad(n, span(last.Key, 1), "part of its description may be lost")
		}
		return
	}
	s.gapBeforeIno = st.nextIno
	for _, ses := range st.sessions {
		for _, opened := range ses.opens {
			s.markDamaged(opened.inode, "it was open for writing when journal records were lost")
		}
	}
	// With no open to show for it, a writer is most likely at the file that it
	// last changed.
	if n := st.inodes[s.lastIno]; n != nil && n.isRegular() {
		s.markDamaged(n, "it was being written when journal records were lost")
	}
}

func (s *salvage) apply(st *state, o *op) {
	n := st.inodes[o.ino]
	switch o.kind {
	case opInode, opMap, opSetXattr:
		if !s.inJournal || !o.extent.folded() { // folding is no sign of a writer
			s.lastIno = o.ino
		}
	case opLink:
		if !s.inJournal {
			s.lastIno = 0
		}
	case opClose:
		s.lastIno = 0
	case opAttrs:
		if o.ino < s.gapBeforeIno && n != nil && o.attrs.version != n.version {
			s.markDamaged(n, "it was written after journal records were lost")
		}
	}
	// A recall has no open, and changes no version.
	if o.ino < s.gapBeforeIno && n != nil && n.isEvicted() && (o.kind == opMap || o.kind == opRemoveXattr && o.name == keyOrigin) {
		s.markDamaged(n, "it was being fetched from the drain when journal records were lost")
	}
	if o.kind == opLink && s.lostMetadata {
		removeConflicts(st, n, o)
	}
	err := st.apply(o)
	switch {
	case err == nil && o.kind == opClone && s.lostMetadata:
		// Its source may lack data, or names, which shifts the copies' numbers.
		for ino := o.other; ino < st.nextIno; ino++ {
			s.markDamaged(st.inodes[ino], "it was copied after metadata was lost")
		}
	case err == nil:
	case !s.lostMetadata:
		s.lost(st, err.Error())
	case o.kind == opLink && n != nil && n.dir != nil && errors.Is(err, syscall.ESTALE):
		s.lostNames = append(s.lostNames, lostName{n, o.name})
	case o.kind == opClose:
		s.markDamaged(n, "it was open for writing when journal records were lost")
	}
}

// removeConflicts removes what would stop a link, since the ops that did so are lost.
func removeConflicts(st *state, parent *inode, o *op) {
	child := st.inodes[o.other]
	if parent == nil || parent.dir == nil || child == nil {
		return
	}
	if child.dir != nil && child.dir.parent != nil && !child.contains(parent) {
		_ = st.unlink(child.dir.parent, child.dir.name) // it is there
	}
	_ = st.unlink(parent, o.name) // it may not be there
	if before, _ := parent.dir.entries.Floor(o.cookie); before.Key == o.cookie {
		o.cookie = parent.dir.nextCookie()
	}
}
