//go:build race

package shm

import "sync/atomic"

var crossings atomic.Uint64

// showOrder tells the race detector, which does not watch shared mappings, that
// the rings order the goroutines at their two ends.
func showOrder() { crossings.Add(1) }
