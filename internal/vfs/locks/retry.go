package locks

import (
	"math/rand/v2"
	"time"

	"github.com/crfs/crfs/internal/sys/chans"
)

// The pause between tries for a lock doubles from the first to the last.
const (
	firstPause = 200 * time.Microsecond
	lastPause  = 50 * time.Millisecond
)

// Retry calls try until it reports that it is done. It returns false if cancel
// is closed first.
func Retry(cancel <-chan struct{}, try func() (done bool)) bool {
	for pause := firstPause; !try(); pause = min(2*pause, lastPause) {
		if !chans.Sleep(cancel, pause/2+rand.N(pause/2)) {
			return false
		}
	}
	return true
}
