package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

// Why there is nothing to restart from. Only ErrNone means that there never was.
var (
	ErrNone         = errors.New("no checkpoint has been committed")
	ErrDamaged      = errors.New("damaged")
	ErrNotCommitted = errors.New("it is not committed; run 'crfs commit' first")
)

// errOvertaken means that a checkpoint went away after it was listed.
var errOvertaken = errors.New("the checkpoints kept changing")

var errUnmatched = errors.New("nothing has been committed, but some checkpoints look finished; set a policy that fits them, commit one, or remove them")

// attempts bounds how often a choice is made afresh.
const attempts = 10

// Choice is the checkpoint to restart from, and what was passed over.
type Choice struct {
	Checkpoint vfs.Checkpoint
	Skipped    []vfs.Checkpoint // newer ones that are damaged or unreadable, newest first
	Unmatched  []vfs.Checkpoint // if there is none: what looks finished, and no rule has committed
	InUse      []vfs.Checkpoint // directories that were not set aside, with why as their Problem
}

// Latest finds the last good checkpoint in parent. With verify it reads each
// candidate through; without, it skips only those already known to be damaged.
func (c Catalog) Latest(ctx context.Context, parent string, verify bool) (choice Choice, err error) {
	for attempt := range attempts {
		choice, err = c.choose(ctx, parent, verify)
		// A listing is not atomic, and can miss both a checkpoint and the one that
		// replaces it. A job starts from zero on ErrNone, so that takes a second look.
		if !errors.Is(err, errOvertaken) && (attempt > 0 || !errors.Is(err, ErrNone)) {
			break
		}
	}
	return choice, err
}

func (c Catalog) choose(ctx context.Context, parent string, verify bool) (choice Choice, err error) {
	// Asked first, since adoption may bring the parent itself.
	adoptionProblem, err := c.awaitAdoption(ctx)
	if err != nil {
		return choice, err
	}
	listing, err := c.List(ctx, parent, false)
	if err != nil && !errors.Is(err, syscall.ENOENT) {
		return choice, err
	}
	missing, began := err != nil, time.Now()
	for _, cp := range slices.Backward(listing.Checkpoints) {
		if usable(cp) == nil {
			if cp, err = c.probed(ctx, parent, cp, began); err != nil {
				return choice, err
			}
		}
		if cp.Unreadable {
			choice.Skipped = append(choice.Skipped, cp)
			continue
		}
		if cp.Order != 0 && verify && !vfs.IsSetAside(cp.Name) {
			if cp, err = c.verified(ctx, parent, cp); err != nil {
				return choice, err
			}
		}
		if cp.State == vfs.Damaged {
			choice.Skipped = append(choice.Skipped, cp)
		} else if cp.State != vfs.Uncommitted {
			// Adoption goes newest first, so even half done it has hidden nothing newer.
			choice.Checkpoint = cp
			return choice, nil
		}
	}
	switch away := slices.IndexFunc(choice.Skipped, func(cp vfs.Checkpoint) bool { return cp.Unreadable }); {
	case adoptionProblem != "":
		return choice, vfs.Errorf(vfs.ErrDrainAway, "the drain may hold checkpoints, and cannot be read: %s", adoptionProblem)
	case away >= 0:
		return choice, vfs.Errorf(syscall.EHOSTUNREACH, "no checkpoint can be read whole for now: %s", choice.Skipped[away].Problem)
	case len(choice.Skipped) > 0:
		return choice, fmt.Errorf("every checkpoint is %w; see 'crfs list'", ErrDamaged)
	case missing:
		return choice, fmt.Errorf("%w: the directory does not exist", ErrNone)
	}
	listing, err = c.List(ctx, parent, true)
	choice.Unmatched = listing.Unmatched()
	return choice, cmp.Or(err, ErrNone)
}

// awaitAdoption waits until a new server offers the drain's checkpoints, or has
// a problem with that.
func (c Catalog) awaitAdoption(ctx context.Context) (problem string, err error) {
	err = poll(ctx, func() (bool, error) {
		reply, err := c.call(ctx, "/", "", vfs.CheckpointRequest{Op: vfs.OpExamine})
		if problem = reply.AdoptionProblem; reply.Adopting {
			c.report("the server is reading the drain", 0, 0)
		}
		return !reply.Adopting || problem != "", err
	})
	return problem, err
}

// probed returns cp once its data servers have answered, or have had their time.
func (c Catalog) probed(ctx context.Context, parent string, cp vfs.Checkpoint, began time.Time) (now vfs.Checkpoint, err error) {
	err = poll(ctx, func() (bool, error) {
		if now, err = c.probe(ctx, Join(parent, cp.Name), began, false); now.Pending && time.Since(began) > time.Second {
			c.report("waiting: "+now.Problem, 0, 0)
		}
		return !now.Pending, err
	})
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ESTALE) || err == nil && now.Order != cp.Order {
		err = errOvertaken
	}
	return now, err
}

// verified returns cp as it is after a verification.
func (c Catalog) verified(ctx context.Context, parent string, cp vfs.Checkpoint) (vfs.Checkpoint, error) {
	dir := Join(parent, cp.Name)
	damaged, err := c.Verify(ctx, dir, false)
	var now vfs.Checkpoint
	if err == nil {
		now, err = c.Examine(ctx, dir)
	}
	switch {
	case errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ESTALE) || errors.Is(err, ErrNotCommitted):
		return cp, errOvertaken
	case err != nil:
		return cp, fmt.Errorf("verify %q: %w", cp.Name, err)
	case now.Order != cp.Order || len(damaged) > 0 && now.State != vfs.Damaged:
		return cp, errOvertaken
	}
	return now, nil
}

// Move is a directory's old name and its new one.
type Move struct{ From, To string }

// LatestAlone is Latest, and sets aside what a restarted job would trip over.
// It does so too if there is nothing to restart from.
func (c Catalog) LatestAlone(ctx context.Context, parent string, verify bool) (choice Choice, moves []Move, err error) {
	for range attempts {
		var verdict error
		if choice, verdict = c.Latest(ctx, parent, verify); !IsVerdict(verdict) {
			return choice, moves, verdict
		}
		if len(choice.Unmatched) > 0 {
			return choice, moves, errUnmatched
		}
		more, inUse, err := c.setAside(ctx, parent, choice.Skipped)
		choice.InUse = inUse
		if moves = append(moves, more...); err != nil {
			return choice, moves, err
		}
		// The last commit of a killed job may have landed since the choice.
		now, err := c.Latest(ctx, parent, false)
		if !IsVerdict(err) {
			return choice, moves, err
		}
		if now.Checkpoint.Order == choice.Checkpoint.Order {
			return choice, moves, verdict
		}
	}
	return choice, moves, errOvertaken
}

// IsVerdict reports whether an error of Latest is an answer, not a failure to find one.
func IsVerdict(err error) bool {
	return err == nil || errors.Is(err, ErrNone) || errors.Is(err, ErrDamaged)
}

// setAside hides the damaged and the uncommitted directories in parent, bar
// those that are being written, and the checkpoints that were found unreadable.
func (c Catalog) setAside(ctx context.Context, parent string, skipped []vfs.Checkpoint) (moves []Move, inUse []vfs.Checkpoint, err error) {
	listing, err := c.List(ctx, parent, false)
	for _, cp := range listing.Checkpoints {
		unreadable := slices.ContainsFunc(skipped, func(s vfs.Checkpoint) bool { return s.Unreadable && s.Order == cp.Order })
		if usable(cp) == nil && !unreadable || vfs.IsSetAside(cp.Name) {
			continue
		}
		moved, err := c.one(ctx, Join(parent, cp.Name), "", vfs.CheckpointRequest{Op: vfs.OpSetAside, Probe: unreadable})
		if errors.Is(err, syscall.ENOENT) {
			continue // another rank was first
		}
		if err != nil {
			return moves, inUse, fmt.Errorf("set %q aside: %w", cp.Name, err)
		}
		if vfs.IsSetAside(moved.Name) {
			moves = append(moves, Move{cp.Name, moved.Name})
		} else if moved.State == vfs.Uncommitted && moved.Problem != "" {
			inUse = append(inUse, moved)
		}
	}
	if errors.Is(err, syscall.ENOENT) {
		err = nil
	}
	return moves, inUse, err
}
