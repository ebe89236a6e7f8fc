package checkpoint

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

// While jobs write, each server pauses after each yieldBytes that it drains, which
// holds it to about 20 MiB/s.
const (
	yieldBytes = 1 << 20
	yieldPause = 50 * time.Millisecond
)

// pacer keeps the drain within its rate, and behind foreground writes.
type pacer struct {
	limiter      atomic.Pointer[rate.Limiter] // nil for no limit
	writtenBytes func() uint64
	urgent       func() bool // writers are waiting for the drain itself
	yielders     sync.Map    // by vfs.ServerID
}

// yielder is one server's streams, which pause together.
type yielder struct {
	mu          sync.Mutex
	sinceYield  int
	lastWritten uint64
}

func newPacer(bytesPerSecond int64, writtenBytes func() uint64, urgent func() bool) *pacer {
	p := &pacer{writtenBytes: writtenBytes, urgent: urgent}
	p.setRate(bytesPerSecond)
	return p
}

// SetDrainRate changes [Config.BytesPerSecond], for transfers under way too.
func (s *Service) SetDrainRate(bytesPerSecond int64) { s.pacer.setRate(bytesPerSecond) }

func (p *pacer) setRate(bytesPerSecond int64) {
	if bytesPerSecond == 0 {
		p.limiter.Store(nil)
	} else {
		p.limiter.Store(rate.NewLimiter(rate.Limit(bytesPerSecond), int(max(1, min(bytesPerSecond/10, yieldBytes)))))
	}
}

// wait returns when so many bytes may leave a server.
func (p *pacer) wait(ctx context.Context, from vfs.ServerID, bytes int) error {
	p.yield(ctx, from, bytes)
	return p.limit(ctx, bytes)
}

// waitWhole is wait for a piece that leaves at once. A transfer's pieces take
// turns, or they would all get their last byte together, and crowd out other transfers.
func (p *pacer) waitWhole(ctx context.Context, turn *sync.Mutex, from vfs.ServerID, bytes int) error {
	p.yield(ctx, from, bytes)
	turn.Lock()
	defer turn.Unlock()
	return p.limit(ctx, bytes)
}

func (p *pacer) limit(ctx context.Context, bytes int) error {
	for limiter := p.limiter.Load(); limiter != nil && bytes > 0; limiter = p.limiter.Load() {
		step := min(bytes, limiter.Burst())
		if err := limiter.WaitN(ctx, step); err != nil {
			return err
		}
		bytes -= step
	}
	return ctx.Err()
}

func (p *pacer) yield(ctx context.Context, from vfs.ServerID, bytes int) {
	known, _ := p.yielders.LoadOrStore(from, new(yielder))
	y := known.(*yielder)
	y.mu.Lock()
	defer y.mu.Unlock()
	for y.sinceYield += bytes; y.sinceYield >= yieldBytes; y.sinceYield -= yieldBytes {
		written := p.writtenBytes()
		busy := written != y.lastWritten
		if y.lastWritten = written; busy && !p.urgent() {
			chans.Sleep(ctx.Done(), yieldPause)
		}
	}
}
