// Package spin polls briefly for what is about to happen, since going to sleep
// and being woken costs more than a short wait does.
//
// Polling gives way to other goroutines and threads, and is skipped more and
// more often where it does not pay, so a busy or an idle host loses little.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// budget outlasts the waking of a peer that sleeps. Otherwise two ends that
	// have both stopped polling would never find that it pays again.
	budget = 200 * time.Microsecond
	// yieldInterval is long enough for a quick peer to answer without this end
	// entering the scheduler, and short enough not to hold up real work.
	yieldInterval = 4 * time.Microsecond
	// goschedAfter is later, because giving way to goroutines wakes an idle
	// thread to look for them, which takes the CPU from the peer.
	goschedAfter   = 25 * time.Microsecond
	checksPerClock = 16
	maxSkips       = 63
	// eagerWaits is how long to assume that the peer still shares this CPU.
	eagerWaits = 15
)

var (
	epoch       = time.Now()
	maxSpinners = int32(runtime.GOMAXPROCS(0))
	spinners    atomic.Int32
)

// Spinner learns whether one kind of wait is worth polling for. The zero value
// is ready, and it is safe for concurrent use.
type Spinner struct {
	skips   atomic.Int32 // waits to let pass before polling again
	penalty atomic.Int32 // the skips that the last failure earned
	eager   atomic.Int32 // waits left that begin by yielding
}

// Until polls ready, and returns false if the caller should sleep instead.
func (s *Spinner) Until(ready func() bool) bool {
	if s.skips.Load() > 0 {
		s.skips.Add(-1)
		return false
	}
	defer spinners.Add(-1)
	if spinners.Add(1) > maxSpinners {
		return false
	}
	found, waited := s.poll(ready)
	if waited < budget {
		s.penalty.Store(0)
	} else {
		// One long wait among short ones costs no skip.
		penalty := s.penalty.Load()
		s.skips.Store(penalty)
		s.penalty.Store(min(2*penalty+1, maxSkips))
	}
	return found
}

func (s *Spinner) poll(ready func() bool) (found bool, waited time.Duration) {
	start, nextYield := time.Since(epoch), yieldInterval
	eager := s.eager.Load() > 0
	if eager {
		s.eager.Add(-1)
		nextYield = 0
	}
	for ; waited < budget; waited = time.Since(epoch) - start {
		for range checksPerClock {
			if ready() {
				return true, waited
			}
		}
		if waited < nextYield {
			continue
		}
		if yieldFor(ready, waited >= goschedAfter || maxSpinners == 1) {
			// The peer most likely needed this CPU, so polling only delayed it.
			if !eager {
				s.eager.Store(eagerWaits)
			}
			return true, time.Since(epoch) - start
		}
		nextYield = time.Since(epoch) - start + yieldInterval
	}
	return ready(), waited
}

// yieldFor gives way to threads, and first to goroutines if asked.
func yieldFor(ready func() bool, toGoroutines bool) bool {
	if toGoroutines {
		if runtime.Gosched(); ready() {
			return true
		}
	}
	unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0)
	return ready()
}
