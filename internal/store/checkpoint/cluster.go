package checkpoint

import (
	"context"
	"time"

	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Movers are the data servers, as they copy and check what they hold. Whatever
// they leave undone the service does itself, and only its own failures are verdicts.
type Movers interface {
	drain.Movers
	// Put has one of them write a piece of a file to the drain. It first calls pace with the one chosen.
	Put(ctx context.Context, order drain.Order, file persist.File, pace func(vfs.ServerID) error) (tag string, done bool)
	// Check has a holder of a part read it, and reports whether that found it whole.
	Check(ctx context.Context, part vfs.Part) bool
}

// noMovers are a lone server's.
type noMovers struct{}

func (noMovers) Count() int                                      { return 0 }
func (noMovers) Sum(context.Context, drain.Order) ([]byte, bool) { return nil, false }
func (noMovers) Check(context.Context, vfs.Part) bool            { return false }

func (noMovers) Put(context.Context, drain.Order, persist.File, func(vfs.ServerID) error) (string, bool) {
	return "", false
}

// helpedDrain returns the drain for one task that the data servers share. It is nil if there is none.
func (s *Service) helpedDrain(fs persist.Export) *drain.Drain {
	if s.drain == nil {
		return nil
	}
	return s.drain.With(s.movers, s.adoptionOf(fs).Mark, s.parallel)
}

// Work waits at least minPatience for a data server, and tries again after each awayPause.
const minPatience, awayPause = 3 * time.Second, 100 * time.Millisecond

// outlastAbsence repeats a step while a data server is away. It waits about as
// long as the work since began has taken, which giving up would waste, and no
// longer, since other checkpoints wait their turn.
func outlastAbsence(ctx context.Context, began time.Time, step func() error) error {
	err := step()
	deadline := time.Now().Add(max(minPatience, time.Since(began)))
	for vfs.IsAway(err) && time.Now().Before(deadline) {
		if !chans.Sleep(ctx.Done(), awayPause) {
			return ctx.Err()
		}
		err = step()
	}
	return err
}
