package client

import (
	"context"

	"github.com/crfs/crfs/internal/mount/dirfs"
	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/mount/nfsclient"
	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
)

// Stats describes a client's work. Each figure has a json tag that names
// it and a help tag that explains it.
type Stats struct {
	Survives string   `json:"survives" help:"What acknowledged data outlives."`
	Lacks    []string `json:"lacks,omitempty" help:"What this source cannot give."`
	engine.Stats

	// One of these is set, by the kind of source.
	CRFS *remote.Stats    `json:"remote,omitempty"`
	NFS  *nfsclient.Stats `json:"nfs,omitempty"`
	Dir  *dirfs.Stats     `json:"dir,omitempty"`
}

// Stats returns the client's counters. It never waits for a server.
func (c *Client) Stats() Stats {
	description := c.source.Describe()
	stats := Stats{Survives: description.Survives, Lacks: description.Lacks, Stats: c.engine.Stats()}
	switch source := c.source.(type) {
	case *remote.FS:
		stats.CRFS = new(source.Stats())
	case *nfsclient.FS:
		stats.NFS = new(source.Stats())
	case *dirfs.FS:
		stats.Dir = new(source.Stats())
	}
	return stats
}

// ServerStatus is what a crfsd says of itself.
type ServerStatus = crfsproto.Status

// ServerStatus asks the server for its state. Any other source is only checked
// for life, and gives its size and free space.
func (c *Client) ServerStatus(ctx context.Context) (ServerStatus, error) {
	if crfsd, ok := c.source.(*remote.FS); ok {
		return crfsd.Status(ctx)
	}
	usage, err := detached(ctx, func() (Usage, error) { return c.source.StatFS(c.who) })
	return ServerStatus{TotalBytes: usage.TotalBytes, FreeBytes: usage.FreeBytes}, err
}
