package client

import (
	"context"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

// CommitWithin is Commit, but gives open files wait to be closed, in place of 5 s.
func (c *Client) CommitWithin(ctx context.Context, dir string, wait time.Duration) error {
	_, err := c.catalog().Commit(ctx, dir, wait)
	return pathError("commit", dir, err)
}

// Uncommit makes a checkpoint an ordinary directory again. A copy that has
// drained stays in the drain.
func (c *Client) Uncommit(ctx context.Context, dir string) error {
	_, err := c.catalog().Uncommit(ctx, dir)
	return pathError("uncommit", dir, err)
}

// Snapshot commits a copy-on-write copy of dir at dest, which must not exist.
// dir stays open to its writers.
func (c *Client) Snapshot(ctx context.Context, dir, dest string) error {
	if dest == "" {
		return linkError("snapshot", dir, dest, syscall.ENOENT)
	}
	_, err := c.catalog().Snapshot(ctx, dir, dest)
	return linkError("snapshot", dir, dest, err)
}

// Restore makes a writable copy-on-write copy of a checkpoint at dest, which
// must not exist.
func (c *Client) Restore(ctx context.Context, checkpoint, dest string) error {
	if dest == "" {
		return linkError("restore", checkpoint, dest, syscall.ENOENT)
	}
	_, err := c.catalog().Restore(ctx, checkpoint, dest)
	return linkError("restore", checkpoint, dest, err)
}

// Policy is what the server does with the directories in one parent. Its zero
// value does nothing. Its fields are:
//
//	Keep           int    // how many checkpoints stay; 0 is all
//	PruneDrain     bool   // a checkpoint that Keep removes loses its drained copy too
//	CommitOn       string // commit a directory when a file in it is renamed to this name
//	CommitOnRename string // commit a directory when it is renamed to match this pattern
//	Copies         int    // of all beneath the parent; 0 is as many as above it
//	LazyCopies     bool   // a write waits only for the first copy
//	Writer         string // "dcp", "huggingface", "lammps", "lightning" or "orbax"
//	Rules          Rules  // those of the Writer, unless they are set
//	PruneAfter     time.Duration // how long the drain keeps a removed checkpoint; 0 is for good
type Policy = vfs.Policy

// Rules say which names in a parent are a program's checkpoints, and when one is finished.
// Its fields are the flags of 'crfs policy': Match, Ignore, Ranks, Renamed, LastFile, Pointer and EndMark.
type Rules = vfs.Rules

// Policy returns the policy of parent.
func (c *Client) Policy(ctx context.Context, parent string) (Policy, error) {
	reply, err := c.catalog().Policy(ctx, parent)
	return reply.Policy, pathError("policy", parent, err)
}

// SetPolicy replaces the policy of parent.
func (c *Client) SetPolicy(ctx context.Context, parent string, policy Policy) error {
	_, err := c.catalog().SetPolicy(ctx, parent, policy)
	return pathError("setpolicy", parent, err)
}
