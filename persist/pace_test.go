package persist

import (
	"testing"
	"time"
)

// The clock is simulated: a writer needs 2 µs for a record.
func TestPacingMakesTheJournalLast(t *testing.T) {
	const recordBytes = 2500
	write := func(roomBytes int64, each, during time.Duration) (left int64, longest time.Duration) {
		p, start := pacer{metaSnapshotTook: time.Second}, time.Now()
		for now := start; now.Sub(start) < during; roomBytes -= recordBytes {
			pause := p.pause(now, recordBytes, roomBytes)
			now, longest = now.Add(each+pause), max(longest, pause)
		}
		return roomBytes, longest
	}
	if left, longest := write(8<<20, 2*time.Microsecond, 3*time.Second); left < 1<<20 || longest > 5*time.Millisecond {
		t.Errorf("a snapshot thrice as slow as the last leaves %d bytes, after a pause of %v", left, longest)
	}
	if _, longest := write(128<<20, 100*time.Microsecond, time.Second); longest != 0 {
		t.Errorf("a writer that the journal has room for paused for %v", longest)
	}
}

// A process that was stopped during one metadata snapshot expects the next to be as slow.
func TestNoPauseOutlastsASnapshotByMuch(t *testing.T) {
	p, now := pacer{metaSnapshotTook: 10 * time.Minute}, time.Now()
	for writer := range 64 {
		if pause := p.pause(now, 2500, 8<<20); pause == 0 || pause > 100*time.Millisecond {
			t.Fatalf("writer %d pauses for %v", writer, pause)
		}
	}
}
