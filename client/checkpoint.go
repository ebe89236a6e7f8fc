package client

import (
	"context"

	"github.com/crfs/crfs/internal/mount/catalog"
	"github.com/crfs/crfs/internal/vfs"
)

// Why [Client.Latest] has nothing to offer. Any other error leaves that open,
// so a job should not start from zero on it.
var (
	ErrNoCheckpoint = catalog.ErrNone
	ErrAllDamaged   = catalog.ErrDamaged
)

func (c *Client) catalog() catalog.Catalog {
	return catalog.Catalog{Call: func(ctx context.Context, dir, copyPath string, request vfs.CheckpointRequest) (vfs.CheckpointReply, error) {
		return detached(ctx, func() (vfs.CheckpointReply, error) { return c.engine.Checkpoint(ctx, c.who, dir, copyPath, request) })
	}}
}

// Commit seals a directory as one checkpoint, which the server then retains and
// drains. It fails, naming the file, if one is still open for writing or has
// lost data. Only a crfsd has checkpoints.
func (c *Client) Commit(ctx context.Context, dir string) error {
	return c.CommitWithin(ctx, dir, vfs.WriterWait)
}

// Latest returns the path of the last checkpoint committed in parent that
// verifies: the server reads it through first.
func (c *Client) Latest(ctx context.Context, parent string) (string, error) {
	result, err := c.FindLatest(ctx, parent, LatestOptions{Verify: true})
	return result.Path, err
}
