package persist

import "time"

const (
	// minPause is the shortest wait worth sleeping for. Shorter ones add up.
	minPause = time.Millisecond
	// maxPause bounds the cost of a wrong guess, since a pause goes on after the
	// metadata snapshot has ended. A wait for a full journal does not.
	maxPause = 100 * time.Millisecond
)

// pacer makes the journal last while a metadata snapshot is written. Without it, writers
// that outrun the metadata snapshot would fill the journal and then all stand still.
type pacer struct {
	metaSnapshotTook time.Duration // the last time; at first, to read it
	until            time.Time
}

// pause returns how long the writer of a record should wait. Records may come at
// the rate that would fill the room left in twice a metadata snapshot's time, so the
// brake tightens as the room shrinks, and a roomy journal never feels it.
func (p *pacer) pause(now time.Time, recordBytes int, roomBytes int64) time.Duration {
	share := float64(recordBytes) / float64(max(roomBytes, int64(recordBytes)))
	pause := min(max(p.until.Sub(now), 0)+time.Duration(2*share*float64(p.metaSnapshotTook)), maxPause)
	if p.until = now.Add(pause); pause >= minPause {
		return pause
	}
	return 0
}
