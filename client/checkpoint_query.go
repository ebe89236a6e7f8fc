package client

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/crfs/crfs/internal/mount/catalog"
	"github.com/crfs/crfs/internal/vfs"
)

// CheckpointState is how far a directory has come. It prints as 'crfs list' shows it.
type CheckpointState = vfs.CheckpointState

// The states of a directory.
const (
	Uncommitted CheckpointState = vfs.Uncommitted // an ordinary directory
	Committed   CheckpointState = vfs.Committed   // sealed, on a server without a drain
	Draining    CheckpointState = vfs.Draining    // sealed, and being copied or waiting for that
	Drained     CheckpointState = vfs.Drained     // in the store and in the drain
	Evicted     CheckpointState = vfs.Evicted     // its data is read from the drain
	Damaged     CheckpointState = vfs.Damaged     // a read or a verification failed
)

// Checkpoint describes a directory, committed or not.
type Checkpoint struct {
	Path         string
	State        CheckpointState
	Time         time.Time // of the commit, or else of the last change to its names
	Files, Bytes int64
	DrainedBytes int64
	Copy         string // where its files lie in the drain
	Problem      string // why it is damaged, not draining or not committed, or lacks copies
	// Copies is the fewest that any of its data has within reach. It is Protected once that is WantedCopies, or it has drained.
	Copies, WantedCopies int
	Protected            bool
}

func checkpointAt(path string, cp vfs.Checkpoint) Checkpoint {
	return Checkpoint{
		Path: path, State: cp.State, Time: time.Unix(0, int64(cp.Time)),
		Files: cp.Files, Bytes: cp.Bytes, DrainedBytes: min(cp.DrainedBytes, cp.Bytes), Copy: cp.Copy, Problem: cp.Problem,
		Copies: cp.Copies, WantedCopies: cp.WantedCopies, Protected: cp.Protected,
	}
}

func checkpointsIn(parent string, listed []vfs.Checkpoint) (checkpoints []Checkpoint) {
	for _, cp := range listed {
		checkpoints = append(checkpoints, checkpointAt(catalog.Join(parent, cp.Name), cp))
	}
	return checkpoints
}

// StatCheckpoint describes a directory.
func (c *Client) StatCheckpoint(ctx context.Context, dir string) (Checkpoint, error) {
	cp, err := c.catalog().Examine(ctx, dir)
	if err != nil {
		return Checkpoint{}, pathError("statcheckpoint", dir, err)
	}
	return checkpointAt(dir, cp), nil
}

// Listing is the directories in a parent.
type Listing struct {
	// Checkpoints holds the committed ones, oldest first, and then the others by name.
	Checkpoints []Checkpoint
	// Incomplete, if set, says why the drain may hold more.
	Incomplete string
}

// ListCheckpoints describes the directories in parent.
func (c *Client) ListCheckpoints(ctx context.Context, parent string) (Listing, error) {
	listing, err := c.catalog().List(ctx, parent, true)
	return Listing{checkpointsIn(parent, listing.Checkpoints), listing.Incomplete}, pathError("list", parent, err)
}

// LatestOptions are the choices of [Client.FindLatest].
type LatestOptions struct {
	// Verify has the server read each candidate through. Without it, only those
	// already known to be damaged are skipped.
	Verify bool
	// SetAside renames the damaged checkpoints and every uncommitted directory
	// that has no open writer, so that a job can write those names again.
	SetAside bool
}

// LatestResult is what [Client.FindLatest] chose and did. Its checkpoints have
// no Files or Bytes.
type LatestResult struct {
	Path     string            // of the checkpoint to restart from; empty after an error
	Skipped  []Checkpoint      // newer ones that are damaged or cannot be read, newest first
	SetAside map[string]string // new paths by old
	InUse    []Checkpoint      // not set aside, with why as their Problem
}

// FindLatest is Latest with choices. Even with an error, the result says what
// was skipped and set aside.
func (c *Client) FindLatest(ctx context.Context, parent string, options LatestOptions) (LatestResult, error) {
	var choice catalog.Choice
	var moves []catalog.Move
	var err error
	if options.SetAside {
		choice, moves, err = c.catalog().LatestAlone(ctx, parent, options.Verify)
	} else {
		choice, err = c.catalog().Latest(ctx, parent, options.Verify)
	}
	result := LatestResult{Skipped: checkpointsIn(parent, choice.Skipped), SetAside: map[string]string{}, InUse: checkpointsIn(parent, choice.InUse)}
	for _, move := range moves {
		result.SetAside[catalog.Join(parent, move.From)] = catalog.Join(parent, move.To)
	}
	if err == nil {
		result.Path = catalog.Join(parent, choice.Checkpoint.Name)
	}
	return result, pathError("latest", parent, err)
}

// CheckedFile is a regular file of a checkpoint that was read through. Its fields are:
//
//	Path    string // within the checkpoint
//	Size    int64
//	Sum     uint32 // CRC32C
//	Problem string // empty if the file is whole
type CheckedFile = vfs.CheckedFile

// Verify has the server read a checkpoint through and check every byte. If any
// files are damaged, it returns them with [ErrDamaged].
func (c *Client) Verify(ctx context.Context, dir string) ([]CheckedFile, error) {
	return c.verify(ctx, dir, false)
}

// Manifest is Verify, but returns every file, the damaged ones first.
func (c *Client) Manifest(ctx context.Context, dir string) ([]CheckedFile, error) {
	return c.verify(ctx, dir, true)
}

func (c *Client) verify(ctx context.Context, dir string, manifest bool) ([]CheckedFile, error) {
	files, err := c.catalog().Verify(ctx, dir, manifest)
	if err != nil {
		return nil, pathError("verify", dir, err)
	}
	if i := slices.IndexFunc(files, func(file CheckedFile) bool { return file.Problem != "" }); i >= 0 {
		err = fmt.Errorf("%q is %w: %s", files[i].Path, ErrDamaged, files[i].Problem)
	}
	return files, pathError("verify", dir, err)
}

// WaitDrained returns once the drain holds a checked copy of a checkpoint. Only
// ctx bounds the wait for a drain that fails; StatCheckpoint says why it does.
func (c *Client) WaitDrained(ctx context.Context, dir string) error {
	_, err := c.catalog().Wait(ctx, dir)
	return pathError("wait", dir, err)
}

// WaitProtected returns once a checkpoint has all its copies, or has drained.
func (c *Client) WaitProtected(ctx context.Context, dir string) error {
	_, err := c.catalog().WaitProtected(ctx, dir)
	return pathError("wait", dir, err)
}
