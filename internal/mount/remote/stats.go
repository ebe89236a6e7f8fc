package remote

import (
	"cmp"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/objects"
	"github.com/crfs/crfs/internal/rpc/transfer"
)

// Stats is a snapshot of this end of a session.
type Stats struct {
	Survives  string `json:"survives" help:"What acknowledged data outlives."`
	FlushMode string `json:"flush_mode" help:"How directly placed data is made durable: native, read or request; none if nothing is placed directly."`
	Opens     int    `json:"opens" help:"Files open at the server."`
	Locks     int    `json:"locks" help:"Locks held at the server."`

	SentWriteBytes   uint64 `json:"sent_write_bytes_total" help:"Bytes written by WRITE calls."`
	DirectWriteBytes uint64 `json:"direct_write_bytes_total" help:"Bytes placed straight in the server's store."`
	SentReadBytes    uint64 `json:"sent_read_bytes_total" help:"Bytes read by READ calls."`
	DirectReadBytes  uint64 `json:"direct_read_bytes_total" help:"Bytes fetched straight from the server's store."`

	LeasesRefused uint64 `json:"leases_refused_total" help:"Direct transfers that had to take another path."`
	BadChecksums  uint64 `json:"bad_checksums_total" help:"Transfers that arrived damaged."`
	Deferrals     uint64 `json:"deferrals_total" help:"Times the server deferred a call, in its grace period or while making room."`
	Reclaims      uint64 `json:"reclaims_total" help:"Server restarts and failovers that the session outlived."`
	SessionsLost  uint64 `json:"sessions_lost_total" help:"Times the server gave this client up."`

	Link        link.Stats    `json:"link"`
	DataServers objects.Stats `json:"data_servers"`
}

type counters struct {
	transfer.Counters
	deferrals, reclaims, sessionsLost atomic.Uint64
}

// Stats returns the counters. It never waits for the server.
func (fs *FS) Stats() Stats {
	at, c := fs.attached.Load(), &fs.counters
	return Stats{
		Survives:  at.terms.Survives,
		FlushMode: string(cmp.Or(at.data.Flush(), "none")),
		Opens:     fs.opens.count(),
		Locks:     fs.locks.held.Len(),

		SentWriteBytes:   c.SentWriteBytes.Load(),
		DirectWriteBytes: c.DirectWriteBytes.Load(),
		SentReadBytes:    c.SentReadBytes.Load(),
		DirectReadBytes:  c.DirectReadBytes.Load(),

		LeasesRefused: c.LeasesRefused.Load(),
		BadChecksums:  c.BadChecksums.Load(),
		Deferrals:     c.deferrals.Load(),
		Reclaims:      c.reclaims.Load(),
		SessionsLost:  c.sessionsLost.Load(),

		Link: fs.link.Stats(), DataServers: fs.objects.Stats(),
	}
}
