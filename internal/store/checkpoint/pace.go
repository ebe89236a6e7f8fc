package checkpoint

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// While jobs write, the drain pauses after each yieldBytes, which holds it to
// about 20 MiB/s.
const (
	yieldBytes = 1 << 20
	yieldPause = 50 * time.Millisecond
)

// pacer keeps the drain within its rate, and behind foreground writes.
type pacer struct {
	limiter      *rate.Limiter // nil for no limit
	writtenBytes func() uint64
	urgent       func() bool // writers are waiting for the drain itself

	mu          sync.Mutex
	sinceYield  int
	lastWritten uint64
}

func newPacer(bytesPerSecond int64, writtenBytes func() uint64, urgent func() bool) *pacer {
	p := &pacer{writtenBytes: writtenBytes, urgent: urgent}
	if bytesPerSecond > 0 {
		p.limiter = rate.NewLimiter(rate.Limit(bytesPerSecond), int(max(1, min(bytesPerSecond/10, yieldBytes))))
	}
	return p
}

// wait returns when so many bytes may leave.
func (p *pacer) wait(ctx context.Context, bytes int) error {
	p.yield(bytes)
	for p.limiter != nil && bytes > 0 {
		step := min(bytes, p.limiter.Burst())
		if err := p.limiter.WaitN(ctx, step); err != nil {
			return err
		}
		bytes -= step
	}
	return ctx.Err()
}

// yield pauses under the lock, so that all the drain's streams pause together.
func (p *pacer) yield(bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sinceYield += bytes; p.sinceYield < yieldBytes {
		return
	}
	written := p.writtenBytes()
	busy := written != p.lastWritten
	if p.sinceYield, p.lastWritten = 0, written; busy && !p.urgent() {
		time.Sleep(yieldPause)
	}
}
