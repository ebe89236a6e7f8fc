//go:build race

package shm

import "sync/atomic"

var crossings atomic.Uint64

// tellRaceDetector says to the race detector, which does not watch shared
// mappings, that the rings order the goroutines at their two ends.
func tellRaceDetector() { crossings.Add(1) }
