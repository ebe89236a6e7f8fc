package persist

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// Damage is one finding of Check. Path begins with "/" at the top of the export,
// and is empty for the store's own structures and for a data server's objects.
type Damage struct{ Export, Path, Problem string }

// Report is what Check found.
type Report struct {
	Files, CheckedBytes int64
	// Member is zero unless the store is a data server's. Objects counts those
	// that it holds, or those that a name server has on record.
	Member  Member
	Objects int64
	Damage  []Damage
	// Notes are findings that cost no data, and that a crash can cause.
	Notes    []string
	Repaired bool
}

// Check verifies the structure of a store that is not in service, and every
// checksum in it. Damage is reported, and is not an error.
//
// With repair, it makes the store sound again. Damaged files, and files whose
// names are lost, move to lost+found at the top of their export, with holes
// where their bad bytes were. A checkpoint that loses anything is withdrawn. A data
// server's damaged objects are deleted, and its name server then finds them missing.
func Check(m medium.Medium, repair bool) (Report, error) {
	s := &salvage{problems: map[*inode]string{}, badExtents: map[*inode][]Range{}, badObjects: map[objectPlace]string{}}
	r, err := recoverStore(m, s)
	if err != nil {
		return Report{}, err
	}
	if r.super.invalid {
		s.report.Notes = append(s.report.Notes, "one superblock is torn or damaged; serving or repairing the store restores it from the other copy")
	}
	s.report.Member, s.report.Objects = r.state.member(), r.state.objectCount
	s.checkJournal(r)
	s.checkData(r)
	s.checkNames(r.state)
	s.reportObjects(r.state)
	if repair && (len(s.report.Damage) > 0 || r.super.invalid) {
		if err := s.repair(r); err != nil {
			return s.report, fmt.Errorf("repair: %w", err)
		}
		s.report.Repaired = true
	}
	return s.report, nil
}

// checkJournal finds the blocks that cannot be read, in use or not: Open refuses
// a store if it meets one.
func (s *salvage) checkJournal(r *recovery) {
	count, first, mayHideEnd := r.journal.FindBadBlocks()
	problem := fmt.Sprintf("%d of the journal's blocks cannot be read, from offset %d on", count, first)
	if mayHideEnd {
		s.lost(r.state, problem+", and may have held its last records")
	} else if count > 0 {
		s.report.Damage = append(s.report.Damage, Damage{Problem: problem})
	}
}

func (s *salvage) checkData(r *recovery) {
	buffer := make([]byte, vfs.MaxRunBytes)
	for _, n := range inOrder(r.state) {
		s.report.Files++
		if target, _ := n.xattr(keyTarget); n.kind == syscall.S_IFLNK && target == "" {
			s.markDamaged(n, "its target is lost")
		}
		if _, ok := n.xattr(keyOrigin); ok != n.isEvicted() {
			s.markDamaged(n, "the record of its eviction is lost")
		}
		if n.holdsObjects() {
			s.checkObjects(n)
		} else if n.mappedBytes(n.size, math.MaxInt64) > 0 {
			s.markBad(n, span(n.size, math.MaxInt64-n.size), "it has data past its end")
		}
		for offset, e := range n.extents.All() {
			s.checkExtent(r, extentRef{n, offset, e}, buffer)
		}
	}
}

func (s *salvage) checkExtent(r *recovery, u extentRef, buffer []byte) {
	var err error
	switch e := u.extent; {
	case e.object != 0:
		err = r.state.objects[e.object].check(e)
	case r.state.zones.Held(e.run()):
		err = errors.New("it lies in the metadata snapshot's space")
	case e.folded():
		err = s.checkFolded(r, u, buffer)
	default:
		s.report.CheckedBytes += int64(e.length)
		err = readChecked(r.medium, buffer[:e.runBytes], e.address, e.sum)
	}
	if err != nil {
		offset := u.offset
		if u.inode.holdsObjects() {
			offset %= ObjectStride
		}
		s.markBad(u.inode, span(u.offset, int64(u.extent.length)), fmt.Sprintf("%d bytes at offset %d: %v", u.extent.length, offset, err))
	}
}

// checkFolded checks each run by itself, so that damage costs no more than if it were not folded.
func (s *salvage) checkFolded(r *recovery, u extentRef, buffer []byte) error {
	runs, tableErr := u.extent.readTable(r.medium)
	if tableErr != nil {
		var err error
		if runs, err = u.extent.rebuildTable(r.medium); err != nil {
			return fmt.Errorf("%w, and so is its data: %w", tableErr, err)
		}
		problem := fmt.Sprintf("the table of checksums at offset %d is damaged, but its data is whole", u.extent.table.place().Offset)
		if !slices.Contains(s.report.Damage, Damage{Problem: problem}) {
			s.report.Damage = append(s.report.Damage, Damage{Problem: problem})
		}
	}
	for offset, e := range unfolded(u.offset, u.extent, runs) {
		if s.checkExtent(r, extentRef{u.inode, offset, e}, buffer); tableErr != nil {
			s.rebuilt = append(s.rebuilt, extentRef{u.inode, offset, e})
		}
	}
	return nil
}

func inOrder(st *state) []*inode {
	return slices.SortedFunc(maps.Values(st.inodes), func(a, b *inode) int { return cmp.Compare(a.ino, b.ino) })
}

// isDisconnected reports whether a file has lost its last name to damage. One that lost
// it to an unlink is an orphan, which a client may still have open.
func (s *salvage) isDisconnected(n *inode) bool {
	return n.links == 0 && !n.isRoot() && (s.lostMetadata || !n.isRegular())
}

func hasRoot(st *state, e *export) bool {
	root := st.inodes[e.rootIno]
	return root != nil && root.dir != nil && root.export == e && root.links == 0
}

// checkNames reports every path that leads to damage.
func (s *salvage) checkNames(st *state) {
	var found []Damage
	add := func(n *inode, name, problem string) {
		found = append(found, Damage{n.export.name, name, problem})
	}
	for _, e := range st.exports {
		if !hasRoot(st, e) {
			found = append(found, Damage{e.name, "/", "the top directory is lost"})
		}
	}
	for _, n := range st.inodes {
		if n.holdsObjects() {
			continue
		}
		if s.isDisconnected(n) {
			add(n, foundPath(n), "its name is lost")
		} else if problem := s.problems[n]; n.links == 0 && problem != "" {
			add(n, foundPath(n), problem)
		}
		if sl, sealed := st.seals[n]; sealed && sl.digest != digestOf(n) {
			add(n, foundPath(n), "the checkpoint is not what was committed")
		}
		if n.dir == nil || len(s.problems) == 0 {
			continue
		}
		for _, entry := range n.dir.entries.All() {
			if problem := s.problems[entry.child]; problem != "" {
				add(n, path.Join(foundPath(n), entry.name), problem)
			}
		}
	}
	for _, lost := range s.lostNames {
		if !lost.parent.dropped && lost.parent.dir.find(lost.name) == nil {
			add(lost.parent, path.Join(foundPath(lost.parent), lost.name), "the file is lost")
		}
	}
	slices.SortFunc(found, func(a, b Damage) int { return cmp.Or(cmp.Compare(a.Export, b.Export), cmp.Compare(a.Path, b.Path)) })
	s.report.Damage = append(s.report.Damage, slices.Compact(found)...)
}

// foundPath returns the path of a directory or of a file with no name. What has
// no path from the top gets the one that a repair will give it.
func foundPath(n *inode) string {
	top, below := n, ""
	if n.dir != nil {
		for below = n.path(); top.dir.parent != nil; {
			top = top.dir.parent
		}
	}
	if top.isRoot() {
		return path.Join("/", below)
	}
	return path.Join("/", lostAndFound, foundName(top, ""), below)
}
