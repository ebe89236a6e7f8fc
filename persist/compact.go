package persist

import (
	"cmp"
	"iter"
	"slices"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/zones"
)

type victim struct {
	zones.Victim
	refs []extentRef
}

// extentRef is an extent whose run or table touches a victim.
type extentRef struct {
	inode  *inode
	offset int64
	extent extent
}

// liveRange is part of a run that is in use throughout. Clones may give it
// several references, and moving it as one keeps it shared.
type liveRange struct {
	extent extent
	refs   []extentRef
}

// fragmented reports whether free zones are few while much could be recovered.
func (s *Store) fragmented() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	spare, few := s.spareZones(ordinary, 0), s.zones.Len()/16
	_, freeBytes := s.ownCapacity()
	return spare < few && s.zones.Needed(freeBytes) > spare+2*few+int(zones.Classes)
}

// compact moves the data out of the sparsest zones, and reports whether another
// round may gain more. Readers and writers go on meanwhile.
//
// A victim is moved whole or not at all. Moving part of one would spend the kept
// zones and free none, and without them nothing could be moved again.
func (s *Store) compact() (progress bool, err error) {
	s.compacting.Lock()
	defer s.compacting.Unlock()
	victims, err := s.chooseVictims()
	if len(victims) == 0 || err != nil {
		return false, err
	}
	defer s.busy.Done()
	s.findRefs(victims)
	chosen, progress := s.filterVictims(victims)
	for _, v := range chosen {
		if err == nil {
			var changed bool
			changed, err = s.evacuate(v)
			progress = progress || changed
		}
		s.releaseVictim(v)
	}
	if progress {
		s.locked(s.zones.ChooseAgain)
	}
	return progress, err
}

func (s *Store) releaseVictim(v *victim) { s.locked(func() { s.zones.ReleaseVictim(v.Victim) }) }

func (s *Store) chooseVictims() (victims []*victim, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, v := range s.zones.ChooseVictims() {
		victims = append(victims, &victim{Victim: v})
	}
	if len(victims) > 0 {
		err = s.enter()
	}
	return victims, err
}

func (s *Store) findRefs(victims []*victim) {
	byZone := make([]*victim, s.zones.Len())
	for _, v := range victims {
		byZone[v.Zone] = v
	}
	add := func(u extentRef, r Range) {
		first, last := s.zones.Touched(r)
		for _, v := range byZone[first : last+1] {
			if v != nil && (len(v.refs) == 0 || v.refs[len(v.refs)-1] != u) {
				v.refs = append(v.refs, u)
			}
		}
	}
	s.scanExtents(func(n *inode, extents iter.Seq2[int64, extent]) {
		for offset, e := range extents {
			if e.object != 0 {
				continue
			}
			if add(extentRef{n, offset, e}, e.run()); e.folded() {
				add(extentRef{n, offset, e}, e.table.place())
			}
		}
	})
}

// filterVictims lets go of the victims that prove dense once sharing is allowed for,
// and of all if no whole zone would be gained. It reports whether any did prove
// dense, since others may then deserve a look.
func (s *Store) filterVictims(victims []*victim) (chosen []*victim, learned bool) {
	z := &s.zones
	var gainBytes int64
	for _, v := range victims {
		if liveBytes := v.costBytes(z.Bounds(v.Zone)); z.WorthMoving(liveBytes) {
			chosen, gainBytes = append(chosen, v), gainBytes+z.ZoneBytes()-liveBytes
		} else {
			learned = true
			s.markDense(v)
			s.releaseVictim(v)
		}
	}
	if gainBytes >= z.ZoneBytes() {
		return chosen, learned
	}
	for _, v := range chosen {
		s.releaseVictim(v)
	}
	return nil, learned
}

// costBytes is the space that moving a victim takes: for its data, and for new
// extents in two metadata snapshots.
func (v *victim) costBytes(zone Range) (bytes int64) {
	// The end of a zone may cut a live range, which gives each of its references another extent.
	var sharers int64
	for _, st := range liveRanges(v.refs) {
		sharers = max(sharers, int64(len(st.refs)-1))
	}
	// Clones that were folded differently share bytes but no run.
	slices.SortFunc(v.refs, func(a, b extentRef) int { return cmp.Compare(a.extent.used().Offset, b.extent.used().Offset) })
	for _, u := range v.refs {
		if live := medium.Overlap(u.extent.used(), zone); live.Length > 0 {
			bytes, zone = bytes+live.Length, span(live.End(), zone.End()-live.End())
		}
		bytes += 2 * u.extent.unfoldBytes()
	}
	return bytes + 2*extentCost*sharers
}

func (s *Store) markDense(v *victim) { s.locked(func() { s.zones.MarkDense(v.Victim) }) }

func liveRanges(refs []extentRef) []liveRange {
	slices.SortFunc(refs, func(a, b extentRef) int {
		return cmp.Or(cmp.Compare(a.extent.address, b.extent.address), cmp.Compare(a.extent.skip, b.extent.skip))
	})
	var all []liveRange
	for i, u := range refs {
		if len(all) > 0 {
			last := &all[len(all)-1]
			if e := &last.extent; e.run() == u.extent.run() && u.extent.skip <= e.skip+e.length {
				e.length = max(e.length, u.extent.skip+u.extent.length-e.skip)
				last.refs = last.refs[:len(last.refs)+1]
				continue
			}
		}
		all = append(all, liveRange{u.extent, refs[i : i+1]})
	}
	return all
}
