package zones

import (
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
)

func TestSpaceIsReusedOnlyOnceItsFreeingIsDurable(t *testing.T) {
	const start, zoneBytes, record = 4096, 128 << 10, 5
	z := New(start, zoneBytes, 1)
	z.Open(64)
	take := func() (medium.Range, bool) { return z.Take(ClassOf(zoneBytes), zoneBytes, z.FreeCount(), 0) }
	run, ok := take()
	if !ok || run != medium.Span(start, zoneBytes) {
		t.Fatalf("took %v, %v", run, ok)
	}
	z.Count(run, run, +1, false, 0)
	z.Release(run)
	z.Hold(run) // a reader
	z.Count(run, run, -1, false, record)
	if z.Reclaim(record); z.FreeCount() != 0 {
		t.Fatal("the zone is free while it is held")
	}
	z.Release(run)
	if z.Reclaim(record - 1); z.FreeCount() != 0 {
		t.Fatal("the zone is free while a crash could bring its extent back")
	}
	z.Reclaim(record)
	if again, ok := take(); !ok || again != run {
		t.Errorf("took %v, %v; want %v again", again, ok, run)
	}
}
