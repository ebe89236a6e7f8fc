package persist

import (
	"math/bits"
	"slices"

	"github.com/crfs/crfs/internal/store/medium"
)

// class keeps transfers of like size together, so that a small, long-lived
// file does not tie down a zone of large, short-lived ones.
type class int

const (
	classSmall class = iota
	classMedium
	classLarge
	classMoved // by compaction: data that has outlived its neighbours
	classCount
)

func classOf(bytes int64) class {
	switch {
	case bytes < 32<<10:
		return classSmall
	case bytes < 512<<10:
		return classMedium
	}
	return classLarge
}

type zone struct {
	liveBytes int64  // that extents use, counted once for each
	extents   int64  // whose runs touch it
	freedAt   uint64 // the last record that took an extent away
	holds     int32  // by readers, writers, a cursor or a snapshot
	idle      bool   // it is in zones.idle
	shared    bool   // clones may make liveBytes too high
	dense     bool   // compaction found nothing to gain, and nothing has been freed since
	outwaited bool   // a change has waited in vain for its holds to end
}

// zones allocates the data area. A zone is filled once, front to back, by the
// cursor of one class, and is free again when nothing refers to it. Nothing of
// this is stored: it follows from the extents.
type zones struct {
	start     int64
	zoneBytes int64
	shift     int
	align     int64
	all       []zone
	liveBytes int64 // each zone's, up to its size

	sequence  uint64   // of the record being applied
	free      []uint64 // a bit for each zone; nil during recovery
	freeCount int
	gained    int64 // zones ever freed of data, less those that compaction took
	lowest    int   // no word of free before this has a bit set
	idle      []int // unused zones, which are free once that is durable
	cursors   [classCount]Range
	loosened  bool // something was freed since compaction last found nothing to do
}

func newZones(l layout) zones {
	return zones{
		start: l.zoneStart(), zoneBytes: l.ZoneBytes, shift: bits.TrailingZeros64(uint64(l.ZoneBytes)),
		all: make([]zone, l.zoneCount()),
	}
}

// open ends recovery: whatever is unused now is free.
func (z *zones) open(align int64) {
	z.align, z.free, z.loosened = align, make([]uint64, (len(z.all)+63)/64), true
	for i := range z.all {
		if z.all[i].unused() {
			z.setFree(i)
		}
	}
}

func (zn *zone) unused() bool { return zn.extents == 0 && zn.holds == 0 }

func (z *zones) index(address int64) int { return int((address - z.start) >> z.shift) }
func (z *zones) bounds(i int) Range      { return span(z.start+int64(i)<<z.shift, z.zoneBytes) }
func (z *zones) needed(bytes int64) int  { return int((bytes + z.zoneBytes - 1) >> z.shift) }
func (z *zones) isFree(i int) bool       { return i < len(z.all) && z.free[i/64]&(1<<(i%64)) != 0 }

func (z *zones) covers(r Range) bool {
	return r.Offset >= z.start && r.Offset <= z.bounds(len(z.all)).Offset-r.Length
}

// touched returns the first and last zone of a range that is not empty.
func (z *zones) touched(r Range) (first, last int) { return z.index(r.Offset), z.index(r.End() - 1) }

func (z *zones) setFree(i int) {
	// A write that fails gives back a zone that it has just taken. To count
	// that as a gain would have it try again for ever.
	if z.all[i].freedAt != 0 {
		z.gained++
		z.loosened = true // compaction may have stopped for want of it
	}
	z.all[i] = zone{}
	z.free[i/64] |= 1 << (i % 64)
	z.freeCount++
	z.lowest = min(z.lowest, i/64)
}

// share is what some extents have of one zone.
type share struct{ bytes, extents int64 }

func (z *zones) count(e extent, sign int64, shared bool) {
	first, last := z.touched(e.run())
	for i := first; i <= last; i++ {
		z.add(i, share{sign * overlap(e.used(), z.bounds(i)).Length, sign}, shared)
	}
}

// add takes a negative share away.
func (z *zones) add(i int, sh share, shared bool) {
	zn := &z.all[i]
	z.liveBytes -= min(zn.liveBytes, z.zoneBytes)
	zn.liveBytes += sh.bytes
	z.liveBytes += min(zn.liveBytes, z.zoneBytes)
	zn.extents += sh.extents
	zn.shared = zn.shared || shared
	if sh.extents < 0 {
		zn.freedAt, zn.dense, z.loosened = z.sequence, false, true
		z.noticeUnused(i)
	}
}

// hold keeps a range from being reused until release.
func (z *zones) hold(r Range) {
	first, last := z.touched(r)
	for i := first; i <= last; i++ {
		z.all[i].holds++
	}
}

func (z *zones) release(r Range) {
	first, last := z.touched(r)
	for i := first; i <= last; i++ {
		z.all[i].holds--
		z.loosened = z.loosened || z.sparse(i)
		z.noticeUnused(i)
	}
}

func (z *zones) noticeUnused(i int) {
	if zn := &z.all[i]; z.free != nil && zn.unused() && !zn.idle {
		zn.idle = true
		z.idle = append(z.idle, i)
	}
}

// reclaim frees the idle zones that no crash can bring back into use.
func (z *zones) reclaim(durable uint64) {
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
func (z *zones) findFree(count int) int {
	for z.lowest < len(z.free) && z.free[z.lowest] == 0 {
		z.lowest++
	}
	found := 0
	for i := z.lowest * 64; i < len(z.all); i++ {
		switch {
		case z.free[i/64] == 0:
			found, i = 0, i|63
		case !z.isFree(i):
			found = 0
		case found+1 == count:
			return i - found
		default:
			found++
		}
	}
	return -1
}

func (z *zones) allFree(first, count int) bool {
	for i := range count {
		if !z.isFree(first + i) {
			return false
		}
	}
	return true
}

// claim takes free zones, and holds them.
func (z *zones) claim(first, count int) Range {
	for i := first; i < first+count; i++ {
		z.free[i/64] &^= 1 << (i % 64)
	}
	z.freeCount -= count
	r := span(z.bounds(first).Offset, int64(count)<<z.shift)
	z.hold(r)
	return r
}

// take returns a fresh, held range. It claims at most spare zones, and leaves
// at most maxWaste bytes unused behind the class's cursor.
func (z *zones) take(c class, bytes int64, spare int, maxWaste int64) (Range, bool) {
	padded := roundUp(bytes, z.align)
	cursor := z.cursors[c]
	if cursor.Length >= padded {
		return z.advance(c, bytes), true
	}
	next, more := z.index(cursor.End()), z.needed(padded-cursor.Length)
	canExtend := cursor.Length > 0 && more <= spare && z.allFree(next, more)
	first, count := -1, z.needed(padded)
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
func (z *zones) takeLeftover(bytes int64) (Range, bool) {
	for c := range classCount {
		if z.cursors[c].Length >= roundUp(bytes, z.align) {
			return z.advance(c, bytes), true
		}
	}
	return Range{}, false
}

// takeMoved returns as much of bytes as fits one zone, for compaction.
func (z *zones) takeMoved(bytes int64) Range {
	if z.cursors[classMoved].Length == 0 {
		z.cursors[classMoved] = z.claim(z.findFree(1), 1)
		z.gained--
	}
	return z.advance(classMoved, min(bytes, z.cursors[classMoved].Length))
}

// advance moves a cursor, which holds the zones that lie before it.
func (z *zones) advance(c class, bytes int64) Range {
	old := z.cursors[c]
	padded := roundUp(bytes, z.align)
	taken, rest := span(old.Offset, bytes), span(old.Offset+padded, old.Length-padded)
	z.hold(taken)
	if rest.Length > 0 {
		z.hold(rest)
	}
	z.release(old)
	z.cursors[c] = rest
	return taken
}

func (z *zones) closeCursor(c class) {
	if z.cursors[c].Length > 0 {
		z.release(z.cursors[c])
	}
	z.cursors[c] = Range{}
}

func (z *zones) hasCursor(i int) bool {
	return slices.ContainsFunc(z.cursors[:], func(cursor Range) bool { return overlap(cursor, z.bounds(i)).Length > 0 })
}

// worthMoving reports whether a zone with so many bytes in use repays compaction.
func (z *zones) worthMoving(bytes int64) bool { return bytes <= z.zoneBytes-z.zoneBytes/16 }

// sparse reports whether compaction should look at a zone.
func (z *zones) sparse(i int) bool {
	zn := &z.all[i]
	return zn.extents > 0 && zn.holds == 0 && !zn.dense && (zn.shared || z.worthMoving(zn.liveBytes))
}

// Range is a stretch of the medium.
type Range = medium.Range

func span(offset, length int64) Range { return Range{Offset: offset, Length: length} }

func overlap(a, b Range) Range {
	offset := max(a.Offset, b.Offset)
	return span(offset, max(0, min(a.End(), b.End())-offset))
}

// roundUp rounds to a multiple of unit, which is a power of two.
func roundUp(n, unit int64) int64 { return (n + unit - 1) &^ (unit - 1) }
