package daemon

import (
	"cmp"
	"slices"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/checkpoint"
	"github.com/crfs/crfs/internal/store/failover"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/server"
)

// withDefaults fills in the settings that c leaves out and that apply to its
// role, except the limits on memory, which depend on the host.
func (c Config) withDefaults() Config {
	usual := server.Config{Lease: c.Lease.Duration}.WithDefaults()
	fill(&c.Lease.Duration, usual.Lease)
	fill(&c.ScrubEvery.Duration, defaultScrubEvery)
	fill(&c.Limits.Connections, oncrpc.DefaultConnections)
	if len(c.Listen) == 0 {
		c.Listen = []string{"shm://" + defaultSocket()}
	}
	if c.isDataServer() {
		fill(&c.FailureDomain, hostName())
		fill(&c.Handover.Duration, defaultHandover)
		return c
	}
	fill(&c.Grace.Duration, usual.Grace)
	fill(&c.Limits.Sessions, usual.Limits.Sessions)
	fill(&c.Limits.OpenFiles, usual.Limits.Opens)
	fill(&c.Limits.Locks, usual.Limits.Locks)
	fill(&c.Drain.Parallel, checkpoint.DefaultParallel)
	if c.Mirror != "" {
		fill(&c.FailoverTimeout.Duration, failover.DefaultTimeout)
	}
	if c.ClusterKeyFile != "" {
		fill(&c.RebuildAfter.Duration, usual.Cluster.RebuildAfter)
	}
	c.Exports = slices.Clone(c.Exports)
	for i := range c.Exports {
		fill(&c.Exports[i].Copies, 1)
		fill(&c.Exports[i].MaxCopies, vfs.MaxCopies)
	}
	return c
}

func fill[T comparable](setting *T, usual T) { *setting = cmp.Or(*setting, usual) }

// InForce returns c as a server on this host would run with it, every default filled in.
func (c Config) InForce() (Config, error) {
	hostBytes, err := hostMemory()
	c = c.withDefaults()
	c.Limits = c.settledLimits(c.expectedMedium(), hostBytes)
	return c, err
}
