// Package zones allocates the data area of a medium. A zone is filled once, front
// to back, by the cursor of one class, and is free again when no extent or hold
// refers to it. Nothing is stored: recovery counts the extents again.
package zones

import (
	"math/bits"
	"slices"

	"github.com/crfs/crfs/internal/store/medium"
)

// Class keeps transfers of like size together, so that a small, long-lived
// file does not tie down a zone of large, short-lived ones.
type Class int

const (
	classSmall Class = iota
	classMedium
	classLarge
	classMoved // by compaction: data that has outlived its neighbours
)

// Classes is how many cursors there are, each of which may hold a partly filled zone.
const Classes = classMoved + 1

// ClassOf returns the class of a transfer.
func ClassOf(bytes int64) Class {
	switch {
	case bytes < 32<<10:
		return classSmall
	case bytes < 512<<10:
		return classMedium
	}
	return classLarge
}

// Usage is what the extents whose runs touch a zone have of it. Shared bytes count once for each.
type Usage struct{ Bytes, Extents int64 }

type zone struct {
	Usage
	freedAt  uint64 // the last record that took an extent away
	holds    int32  // by readers, writers, a cursor or a metadata snapshot
	idle     bool   // it is in Allocator.idle
	shared   bool   // clones may make Bytes too high
	dense    bool   // compaction found nothing to gain, and nothing has been freed since
	timedOut bool   // a change has waited in vain for its holds to end
}

// Allocator is not safe for concurrent use.
type Allocator struct {
	start     int64
	zoneBytes int64
	shift     int
	align     int64
	all       []zone
	liveBytes int64 // each zone's, up to its size

	free      []uint64 // a bit for each zone; nil during recovery
	freeCount int
	gained    int64 // zones ever freed of data, less those that compaction took
	lowest    int   // no word of free before this has a bit set
	idle      []int // unused zones, which are free once that is durable
	cursors   [Classes]medium.Range
	mayGain   bool // something was freed since compaction last found nothing to do
}

// New returns an allocator of count zones from an offset on. zoneBytes is a power of two.
func New(start, zoneBytes int64, count int) Allocator {
	return Allocator{start: start, zoneBytes: zoneBytes, shift: bits.TrailingZeros64(uint64(zoneBytes)), all: make([]zone, count)}
}

func (z *Allocator) Len() int          { return len(z.all) }
func (z *Allocator) ZoneBytes() int64  { return z.zoneBytes }
func (z *Allocator) FreeCount() int    { return z.freeCount }
func (z *Allocator) LiveBytes() int64  { return z.liveBytes }
func (z *Allocator) Gained() int64     { return z.gained }
func (z *Allocator) Usage(i int) Usage { return z.all[i].Usage }

// Open ends recovery: whatever is unused now is free.
func (z *Allocator) Open(align int64) {
	z.align, z.free, z.mayGain = align, make([]uint64, (len(z.all)+63)/64), true
	for i := range z.all {
		if z.all[i].unused() {
			z.setFree(i)
		}
	}
}

func (zn *zone) unused() bool { return zn.Extents == 0 && zn.holds == 0 }

func (z *Allocator) index(address int64) int { return int((address - z.start) >> z.shift) }
func (z *Allocator) Bounds(i int) medium.Range {
	return medium.Span(z.start+int64(i)<<z.shift, z.zoneBytes)
}
func (z *Allocator) Needed(bytes int64) int { return int((bytes + z.zoneBytes - 1) >> z.shift) }
func (z *Allocator) IsFree(i int) bool      { return i < len(z.all) && z.free[i/64]&(1<<(i%64)) != 0 }

func (z *Allocator) Covers(r medium.Range) bool {
	return r.Offset >= z.start && r.Offset <= z.Bounds(len(z.all)).Offset-r.Length
}

// Touched returns the first and last zone of a range that is not empty.
func (z *Allocator) Touched(r medium.Range) (first, last int) {
	return z.index(r.Offset), z.index(r.End() - 1)
}

func (z *Allocator) setFree(i int) {
	// A write that fails gives back a zone that it has just taken. To count
	// that as a gain would have it try again for ever.
	if z.all[i].freedAt != 0 {
		z.gained++
		z.mayGain = true // compaction may have stopped for want of it
	}
	z.all[i] = zone{}
	z.free[i/64] |= 1 << (i % 64)
	z.freeCount++
	z.lowest = min(z.lowest, i/64)
}

// Count adds an extent, which uses part of a run. With a sign of -1 it takes one
// away, and the space is not reused until the given journal record is durable.
func (z *Allocator) Count(run, used medium.Range, sign int64, shared bool, record uint64) {
	first, last := z.Touched(run)
	for i := first; i <= last; i++ {
		z.add(i, sign*medium.Overlap(used, z.Bounds(i)).Length, sign, shared)
		if zn := &z.all[i]; sign < 0 {
			zn.freedAt, zn.dense, z.mayGain = record, false, true
			z.noticeUnused(i)
		}
	}
}

func (z *Allocator) add(i int, bytes, extents int64, shared bool) {
	zn := &z.all[i]
	z.liveBytes -= min(zn.Bytes, z.zoneBytes)
	zn.Usage = Usage{zn.Bytes + bytes, zn.Extents + extents}
	z.liveBytes += min(zn.Bytes, z.zoneBytes)
	zn.shared = zn.shared || shared
}

// Tally notes in a clone's totals what Count would add. It needs no lock.
func (z *Allocator) Tally(byZone map[int]Usage, run, used medium.Range) {
	first, last := z.Touched(run)
	for i := first; i <= last; i++ {
		sum := byZone[i]
		byZone[i] = Usage{sum.Bytes + medium.Overlap(used, z.Bounds(i)).Length, sum.Extents + 1}
	}
}

// CountShared adds what Tally has noted.
func (z *Allocator) CountShared(byZone map[int]Usage) {
	for i, u := range byZone {
		z.add(i, u.Bytes, u.Extents, true)
	}
}

// Held reports whether either end of a range lies in a held zone.
func (z *Allocator) Held(r medium.Range) bool {
	first, last := z.Touched(r)
	return z.all[first].holds+z.all[last].holds > 0
}

// Hold keeps a range from being reused until Release.
func (z *Allocator) Hold(r medium.Range) {
	first, last := z.Touched(r)
	for i := first; i <= last; i++ {
		z.all[i].holds++
	}
}

// Release ends a hold, or that of a range which was taken.
func (z *Allocator) Release(r medium.Range) {
	first, last := z.Touched(r)
	for i := first; i <= last; i++ {
		z.all[i].holds--
		z.mayGain = z.mayGain || z.sparse(i)
		z.noticeUnused(i)
	}
}

func (z *Allocator) noticeUnused(i int) {
	if zn := &z.all[i]; z.free != nil && zn.unused() && !zn.idle {
		zn.idle = true
		z.idle = append(z.idle, i)
	}
}

// Reclaim frees the idle zones that no crash can bring back into use.
func (z *Allocator) Reclaim(durable uint64) {
	z.idle = slices.DeleteFunc(z.idle, func(i int) bool {
		switch zn := &z.all[i]; {
		case !zn.unused():
			zn.idle = false
		case zn.freedAt <= durable:
			z.setFree(i)
		default:
			return false
		}
		return true
	})
}

// findFree returns the first of the lowest count free zones in a row, or -1.
// Taking the lowest keeps reusing pages that are already warm.
func (z *Allocator) findFree(count int) int {
	for z.lowest < len(z.free) && z.free[z.lowest] == 0 {
		z.lowest++
	}
	found := 0
	for i := z.lowest * 64; i < len(z.all); i++ {
		switch {
		case z.free[i/64] == 0:
			found, i = 0, i|63
		case !z.IsFree(i):
			found = 0
		case found+1 == count:
			return i - found
		default:
			found++
		}
	}
	return -1
}

func (z *Allocator) allFree(first, count int) bool {
	for i := range count {
		if !z.IsFree(first + i) {
			return false
		}
	}
	return true
}

// claim takes free zones, and holds them.
func (z *Allocator) claim(first, count int) medium.Range {
	for i := first; i < first+count; i++ {
		z.free[i/64] &^= 1 << (i % 64)
	}
	z.freeCount -= count
	r := medium.Span(z.Bounds(first).Offset, int64(count)<<z.shift)
	z.Hold(r)
	return r
}

// TakeZone returns the lowest free zone, held. There must be one.
func (z *Allocator) TakeZone() medium.Range { return z.claim(z.findFree(1), 1) }

// Available returns what a class can be given if it may claim spare zones.
func (z *Allocator) Available(c Class, spare int) int64 {
	return int64(spare)*z.zoneBytes + z.cursors[c].Length
}

// Take returns a fresh, held range. It claims at most spare zones, and leaves
// at most maxWaste bytes unused behind the class's cursor.
func (z *Allocator) Take(c Class, bytes int64, spare int, maxWaste int64) (medium.Range, bool) {
	padded := medium.RoundUp(bytes, z.align)
	cursor := z.cursors[c]
	if cursor.Length >= padded {
		return z.advance(c, bytes), true
	}
	next, more := z.index(cursor.End()), z.Needed(padded-cursor.Length)
	canExtend := cursor.Length > 0 && more <= spare && z.allFree(next, more)
	first, count := -1, z.Needed(padded)
	if count <= spare && cursor.Length <= maxWaste && (!canExtend || cursor.Length <= z.zoneBytes/8) {
		first = z.findFree(count)
	}
	switch {
	case canExtend && (first < 0 || first >= next):
		z.cursors[c].Length += z.claim(next, more).Length
	case first >= 0:
		z.closeCursor(c)
		z.cursors[c] = z.claim(first, count)
	default:
		return z.takeLeftover(bytes)
	}
	return z.advance(c, bytes), true
}

// takeLeftover mixes classes rather than refuse a write.
func (z *Allocator) takeLeftover(bytes int64) (medium.Range, bool) {
	for c := range Classes {
		if z.cursors[c].Length >= medium.RoundUp(bytes, z.align) {
			return z.advance(c, bytes), true
		}
	}
	return medium.Range{}, false
}

// advance moves a cursor, which holds the zones that lie before it.
func (z *Allocator) advance(c Class, bytes int64) medium.Range {
	old := z.cursors[c]
	padded := medium.RoundUp(bytes, z.align)
	taken, rest := medium.Span(old.Offset, bytes), medium.Span(old.Offset+padded, old.Length-padded)
	z.Hold(taken)
	if rest.Length > 0 {
		z.Hold(rest)
	}
	z.Release(old)
	z.cursors[c] = rest
	return taken
}

func (z *Allocator) closeCursor(c Class) {
	if z.cursors[c].Length > 0 {
		z.Release(z.cursors[c])
	}
	z.cursors[c] = medium.Range{}
}
