package persist

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/crfs/crfs/internal/vfs"
)

// check says how a name server's record of an object disagrees with an extent in it.
func (o *object) check(e extent) error {
	switch {
	case len(o.copies) == 0:
		return errors.New("the record of its data server is lost")
	case e.run().End() > o.length:
		return fmt.Errorf("it lies past the end of object %d, which has %d bytes", o.id, o.length)
	case slices.ContainsFunc(o.copies, func(c vfs.Copy) bool { return c.Server == vfs.NameServer }):
		return fmt.Errorf("object %d is on record with no data server", o.id)
	}
	return nil
}

// holdsObjects reports whether n is one of a data server's files. Its name is its first ID, in hexadecimal.
func (n *inode) holdsObjects() bool { return n.export.holdsObjects() && n.isRegular() }

// objectPlace is one stride of a data server's file.
type objectPlace struct {
	file  *inode
	index int64
}

// checkObjects counts the objects in a data server's file, and finds those with gaps.
func (s *salvage) checkObjects(n *inode) {
	var end int64
	for offset, e := range n.extents.All() {
		if offset != end && offset%ObjectStride != 0 {
			s.markBad(n, span(offset, 1), "part of it is missing")
		}
		counted := (end + ObjectStride - 1) / ObjectStride
		end = offset + int64(e.length)
		s.report.Objects += (end+ObjectStride-1)/ObjectStride - max(counted, offset/ObjectStride)
	}
}

func (s *salvage) reportObjects(st *state) {
	firstIDs := map[*inode]uint64{}
	for _, n := range inOrder(st) {
		if n.holdsObjects() && n.links == 0 {
			s.report.Damage = append(s.report.Damage, Damage{Problem: fmt.Sprintf("the IDs of %d bytes of objects are lost", n.usedBytes)})
		}
		if n.export.holdsObjects() && n.dir != nil {
			for _, entry := range n.dir.entries.All() {
				firstIDs[entry.child], _ = strconv.ParseUint(entry.name, 16, 64) // a data server makes no other names
			}
		}
	}
	id := func(at objectPlace) uint64 { return firstIDs[at.file] + uint64(at.index) }
	for _, at := range slices.SortedFunc(maps.Keys(s.badObjects), func(a, b objectPlace) int { return cmp.Compare(id(a), id(b)) }) {
		if at.file.links > 0 {
			s.report.Damage = append(s.report.Damage, Damage{Problem: fmt.Sprintf("object %d: %s", id(at), s.badObjects[at])})
		}
	}
}

// repairObjects deletes a data server's damaged objects, and those that nobody could ask for.
func (s *salvage) repairObjects(t *txn) {
	for at := range s.badObjects {
		t.emit(&op{kind: opPunch, ino: at.file.ino, offset: at.index * ObjectStride, end: (at.index + 1) * ObjectStride})
	}
	for _, n := range inOrder(t.state) {
		if n.holdsObjects() && n.links == 0 {
			t.emit(&op{kind: opDrop, ino: n.ino})
		}
	}
}
