package mounter

import (
	"context"
	"time"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/fusefs"
	"github.com/crfs/crfs/internal/control"
)

// serverTimeout keeps statistics and health checks quick while a server is away.
const serverTimeout = time.Second

// Stats is the state of a mount.
type Stats struct {
	Mount         string  `json:"mount" help:"The mount point."`
	Source        string  `json:"source" help:"What is mounted."`
	UptimeSeconds float64 `json:"uptime_seconds" help:"Time since the mount was made."`
	Problem       string  `json:"problem,omitempty" help:"Why the mount is not healthy."`
	client.Stats
	FUSE   fusefs.Stats         `json:"fuse"`
	Server *client.ServerStatus `json:"server,omitempty"`
}

var statsCommand = control.Command[bool, Stats]{Name: "stats", ReadOnly: func(bool) bool { return true }}

// StatsOf asks the process of a mount for its state.
func StatsOf(ctx context.Context, mount control.Mount) (Stats, error) {
	return statsCommand.Call(ctx, mount, true)
}

func (p *process) stats(ctx context.Context) Stats {
	stats := Stats{Mount: p.dir, Source: p.source.name}
	if status, err := p.serverStatus(ctx); err != nil {
		stats.Problem = err.Error()
	} else if status != (client.ServerStatus{}) {
		stats.Server = &status
	}
	stats.Stats, stats.FUSE, stats.UptimeSeconds = p.source.client.Stats(), p.fuse.Stats(), time.Since(p.started).Seconds()
	return stats
}

func (p *process) serverStatus(ctx context.Context) (client.ServerStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	return p.source.client.ServerStatus(ctx)
}

func (p *process) health(ctx context.Context) error {
	_, err := p.serverStatus(ctx)
	if err == nil && p.source.embedded != nil {
		return p.source.embedded.Health()
	}
	return err
}
