package daemon

import (
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// Stats is the counters of every layer. Those of a closed store are nil.
type Stats struct {
	Medium    medium.Stats         `json:"medium"`
	Transport oncrpc.ResourceStats `json:"transport"`
	Store     *persist.Stats       `json:"store"`
	Server    *server.Stats        `json:"server"`
	Mirror    *mirror.Stats        `json:"mirror"`
}

// Stats returns the counts so far.
func (d *Daemon) Stats() Stats {
	stats := Stats{Medium: d.device.Stats(), Transport: d.resources.Stats()}
	if d.replica != nil {
		stats.Mirror = new(d.replica.node.Stats())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.serving != nil {
		stats.Store, stats.Server = new(d.serving.store.Stats()), new(d.serving.server.Stats())
	}
	return stats
}

// Health returns why the server cannot take writes, or nil.
func (d *Daemon) Health() error {
	if err := d.replica.health(); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.serving == nil {
		return errNotServing
	}
	return d.serving.server.Health()
}
