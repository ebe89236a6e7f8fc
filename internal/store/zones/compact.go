package zones

import (
	"cmp"
	"slices"

	"github.com/crfs/crfs/internal/store/medium"
)

// Victim is a sparse zone, which compaction holds while it empties it.
type Victim struct {
	Zone    int
	freedAt uint64 // the zone's, when it was chosen
}

// WorthMoving reports whether a zone with so many bytes in use repays compaction.
func (z *Allocator) WorthMoving(bytes int64) bool { return bytes <= z.zoneBytes-z.zoneBytes/16 }

// sparse reports whether compaction should look at a zone.
func (z *Allocator) sparse(i int) bool {
	zn := &z.all[i]
	return zn.Extents > 0 && zn.holds == 0 && !zn.dense && (zn.shared || z.WorthMoving(zn.Bytes))
}

// ChooseVictims returns none unless a whole zone might be gained. It takes many
// at once, since finding their references means looking at every extent.
func (z *Allocator) ChooseVictims() (victims []Victim) {
	if !z.mayGain {
		return nil
	}
	z.mayGain = false
	var gainBytes int64
	for i := range z.all {
		if zn := &z.all[i]; z.sparse(i) {
			victims = append(victims, Victim{i, zn.freedAt})
			if gainBytes += z.zoneBytes; !zn.shared {
				gainBytes -= zn.Bytes
			}
		}
	}
	if gainBytes < z.zoneBytes {
		return nil
	}
	slices.SortStableFunc(victims, func(a, b Victim) int { return cmp.Compare(z.all[a.Zone].Bytes, z.all[b.Zone].Bytes) })
	victims = victims[:min(len(victims), max(32, len(z.all)/256))]
	for _, v := range victims {
		z.Hold(z.Bounds(v.Zone))
	}
	return victims
}

// ReleaseVictim ends the hold. That alone is no reason for another round.
func (z *Allocator) ReleaseVictim(v Victim) {
	mayGain := z.mayGain
	z.Release(z.Bounds(v.Zone))
	z.mayGain = mayGain
}

// ChooseAgain has the next ChooseVictims look, though nothing has been freed.
func (z *Allocator) ChooseAgain() { z.mayGain = true }

// MarkDense does nothing if more has been freed since the victim was chosen.
func (z *Allocator) MarkDense(v Victim) { z.all[v.Zone].dense = z.all[v.Zone].freedAt == v.freedAt }

// TakeMoved returns held ranges for compaction's output, each within one zone.
func (z *Allocator) TakeMoved(bytes int64, spare int) (taken []medium.Range, ok bool) {
	if bytes > z.Available(classMoved, max(spare, 0)) {
		return nil, false
	}
	for bytes > 0 {
		if z.cursors[classMoved].Length == 0 {
			z.cursors[classMoved] = z.TakeZone()
			z.gained--
		}
		r := z.advance(classMoved, min(bytes, z.cursors[classMoved].Length))
		taken, bytes = append(taken, r), bytes-r.Length
	}
	return taken, true
}

// CloseCursors gives up the zones that writers have partly filled.
func (z *Allocator) CloseCursors() {
	for c := range classMoved {
		z.closeCursor(c)
	}
}

// AwaitsReaders reports whether an emptied zone is kept only by transfers under way.
// One that it gives up on, such as an idle placement lease's, delays nobody again.
func (z *Allocator) AwaitsReaders(giveUp bool) bool {
	for i := range z.all {
		inZone := func(cursor medium.Range) bool { return medium.Overlap(cursor, z.Bounds(i)).Length > 0 }
		if zn := &z.all[i]; zn.Extents == 0 && zn.holds > 0 && zn.freedAt != 0 && !zn.timedOut && !slices.ContainsFunc(z.cursors[:], inZone) {
			if zn.timedOut = giveUp; !giveUp {
				return true
			}
		}
	}
	return false
}
