package server

import (
	"errors"
	"github.com/crfs/crfs/server/internal/nfs"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/store/checkpoint"
	"github.com/crfs/crfs/internal/vfs"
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
}

// NFSStats counts the work done for stock NFS clients.
type NFSStats nfs.Stats

type counters struct {
	connections atomic.Int64

	calls, refusals, sessionsExpired, leasesRefused, badChecksums atomic.Uint64
	stagedWriteBytes, inPlaceWriteBytes, directWriteBytes         atomic.Uint64
	stagedReadBytes, inPlaceReadBytes, directReadBytes            atomic.Uint64
	nativeFlushes, readFlushes, requestedFlushes                  atomic.Uint64
}

// wrote counts the outcome of a write by the given path.
func (c *counters) wrote(path *atomic.Uint64, sizeBytes int, err error) {
	if err == nil {
		path.Add(uint64(sizeBytes))
	} else if errors.Is(err, vfs.ErrChecksum) {
		c.badChecksums.Add(1)
	}
}

func (c *counters) flushesBy(way crfsproto.Flush) *atomic.Uint64 {
	switch way {
	case crfsproto.FlushNative:
		return &c.nativeFlushes
	case crfsproto.FlushByRead:
		return &c.readFlushes
	default:
		return &c.requestedFlushes
	}
}

// Stats returns the server's counters.
func (s *Server) Stats() Stats {
	c := &s.counters
	leases, leasedBytes := s.leases.used()
	return Stats{
		Survives:    s.store.Medium().Info().Survives,
		InGrace:     s.sessions.inGrace.Load(),
		Connections: c.connections.Load(),
		Sessions:    s.sessions.count(),
		Opens:       int64(s.store.SessionOpens()),
		Locks:       s.locks.Len(),
		Leases:      leases,
		LeasedBytes: leasedBytes,

		Calls:           c.calls.Load(),
		Refusals:        c.refusals.Load(),
		SessionsExpired: c.sessionsExpired.Load(),
		LeasesRefused:   c.leasesRefused.Load(),
		BadChecksums:    c.badChecksums.Load(),

		StagedWriteBytes:  c.stagedWriteBytes.Load(),
		InPlaceWriteBytes: c.inPlaceWriteBytes.Load(),
		DirectWriteBytes:  c.directWriteBytes.Load(),
		StagedReadBytes:   c.stagedReadBytes.Load(),
		InPlaceReadBytes:  c.inPlaceReadBytes.Load(),
		DirectReadBytes:   c.directReadBytes.Load(),

		NativeFlushes:    c.nativeFlushes.Load(),
		ReadFlushes:      c.readFlushes.Load(),
		RequestedFlushes: c.requestedFlushes.Load(),

		NFS:         NFSStats(s.nfs.Stats()),
		Checkpoints: s.checkpoints.Stats(),
	}
}
