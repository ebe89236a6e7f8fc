package server

import (
	"sync/atomic"

	"github.com/crfs/crfs/internal/store/checkpoint"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/server/internal/nfs"
)

// Stats describes a server's work.
type Stats struct {
	Survives    string `json:"survives" help:"What acknowledged data outlives."`
	InGrace     bool   `json:"in_grace" help:"Whether the server is waiting for clients to reclaim their state."`
	Connections int64  `json:"connections" help:"Open connections."`
	Sessions    int    `json:"sessions" help:"Clients with a session."`
	Opens       int64  `json:"opens" help:"Files that clients hold open."`
	Locks       int    `json:"locks" help:"Locks that clients hold."`
	Leases      int    `json:"leases" help:"Leases for direct placement and direct reads."`
	LeasedBytes int64  `json:"leased_bytes" help:"Bytes of the store under lease."`

	Calls           uint64 `json:"crfs_calls_total" help:"Calls to the CRFS program."`
	Refusals        uint64 `json:"refusals_total" help:"Connections and sessions refused."`
	SessionsExpired uint64 `json:"sessions_expired_total" help:"Sessions ended because their client fell silent."`
	LeasesRefused   uint64 `json:"leases_refused_total" help:"Direct transfers that had to take another path."`
	BadChecksums    uint64 `json:"bad_checksums_total" help:"Writes refused because they arrived damaged."`

	StagedWriteBytes  uint64 `json:"staged_write_bytes_total" help:"Bytes written by way of a server buffer."`
	InPlaceWriteBytes uint64 `json:"in_place_write_bytes_total" help:"Bytes that the server moved straight into the store."`
	DirectWriteBytes  uint64 `json:"direct_write_bytes_total" help:"Bytes that clients placed in the store themselves."`
	StagedReadBytes   uint64 `json:"staged_read_bytes_total" help:"Bytes read by way of a server buffer."`
	InPlaceReadBytes  uint64 `json:"in_place_read_bytes_total" help:"Bytes that the server sent straight from the store."`
	DirectReadBytes   uint64 `json:"direct_read_bytes_total" help:"Bytes opened to clients to fetch themselves."`

	NativeFlushes    uint64 `json:"native_flushes_total" help:"Direct writes made durable by RDMA FLUSH."`
	ReadFlushes      uint64 `json:"read_flushes_total" help:"Direct writes made durable by a read after the write."`
	RequestedFlushes uint64 `json:"requested_flushes_total" help:"Direct writes that the server made durable on request."`

	NFS         NFSStats         `json:"nfs"`
	Checkpoints checkpoint.Stats `json:"checkpoints"`
	Cluster     cluster.Stats    `json:"cluster"`
}

// NFSStats counts the work done for stock NFS clients.
type NFSStats nfs.Stats

type counters struct {
	connections atomic.Int64

	calls, refusals, sessionsExpired atomic.Uint64
}

// Stats returns the server's counters.
func (s *Server) Stats() Stats {
	c, data := &s.counters, s.data.Stats()
	return Stats{
		Survives:    s.survives(),
		InGrace:     s.sessions.inGrace.Load(),
		Connections: c.connections.Load(),
		Sessions:    s.sessions.count(),
		Opens:       int64(s.store.SessionOpens()),
		Locks:       s.locks.Len(),
		Leases:      data.Leases,
		LeasedBytes: data.LeasedBytes,

		Calls:           c.calls.Load(),
		Refusals:        c.refusals.Load(),
		SessionsExpired: c.sessionsExpired.Load(),
		LeasesRefused:   data.LeasesRefused,
		BadChecksums:    data.BadChecksums,

		StagedWriteBytes:  data.StagedWriteBytes,
		InPlaceWriteBytes: data.InPlaceWriteBytes,
		DirectWriteBytes:  data.DirectWriteBytes,
		StagedReadBytes:   data.StagedReadBytes,
		InPlaceReadBytes:  data.InPlaceReadBytes,
		DirectReadBytes:   data.DirectReadBytes,

		NativeFlushes:    data.NativeFlushes,
		ReadFlushes:      data.ReadFlushes,
		RequestedFlushes: data.RequestedFlushes,

		NFS:         NFSStats(s.nfs.Stats()),
		Checkpoints: s.checkpoints.Stats(),
		Cluster:     s.cluster.Stats(),
	}
}
