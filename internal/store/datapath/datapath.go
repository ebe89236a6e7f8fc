// Package datapath serves the calls that move data between a connection and a
// store: staged, in place, or by direct placement. A name server uses it for
// files and a data server for objects.
package datapath

import (
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Config is the part of a server's configuration that concerns transfers.
type Config struct {
	Lease                   time.Duration // how long a placement lease lasts
	MaxLeases               int
	MaxLeaseBytes           int64
	ReadAfterWriteIsDurable bool
	Log                     *slog.Logger
}

// Service is what the connections to one store share.
type Service struct {
	store    *persist.Store
	config   Config
	leases   placementBudget
	counters counters
}

// New returns a Service for a store.
func New(store *persist.Store, config Config) *Service {
	s := &Service{store: store, config: config}
	s.leases.maxCount, s.leases.maxBytes = config.MaxLeases, min(config.MaxLeaseBytes, store.Info().CapacityBytes/8)
	return s
}

// Conn is one connection, and its placement leases.
type Conn struct {
	service *Service
	peer    oncrpc.Peer
	leases  placementTable
}

// Conn takes a connection, which must be closed.
func (s *Service) Conn(peer oncrpc.Peer) *Conn { return &Conn{service: s, peer: peer} }

// Close follows the connection's last call.
func (c *Conn) Close() {
	c.ReleaseAll()
	c.leases.expiring.Wait()
}

// Stats counts transfers.
type Stats struct {
	Leases            int    `json:"leases" help:"Leases for direct placement and direct reads."`
	LeasedBytes       int64  `json:"leased_bytes" help:"Bytes of the store under lease."`
	LeasesRefused     uint64 `json:"leases_refused_total" help:"Direct transfers that had to take another path."`
	BadChecksums      uint64 `json:"bad_checksums_total" help:"Writes refused because they arrived damaged."`
	StagedWriteBytes  uint64 `json:"staged_write_bytes_total" help:"Bytes written by way of a server buffer."`
	InPlaceWriteBytes uint64 `json:"in_place_write_bytes_total" help:"Bytes that the server moved straight into the store."`
	DirectWriteBytes  uint64 `json:"direct_write_bytes_total" help:"Bytes that clients placed in the store themselves."`
	StagedReadBytes   uint64 `json:"staged_read_bytes_total" help:"Bytes read by way of a server buffer."`
	InPlaceReadBytes  uint64 `json:"in_place_read_bytes_total" help:"Bytes that the server sent straight from the store."`
	DirectReadBytes   uint64 `json:"direct_read_bytes_total" help:"Bytes opened to clients to fetch themselves."`
	NativeFlushes     uint64 `json:"native_flushes_total" help:"Direct writes made durable by RDMA FLUSH."`
	ReadFlushes       uint64 `json:"read_flushes_total" help:"Direct writes made durable by a read after the write."`
	RequestedFlushes  uint64 `json:"requested_flushes_total" help:"Direct writes that the server made durable on request."`
}

type counters struct {
	leasesRefused, badChecksums                           atomic.Uint64
	stagedWriteBytes, inPlaceWriteBytes, directWriteBytes atomic.Uint64
	stagedReadBytes, inPlaceReadBytes, directReadBytes    atomic.Uint64
	nativeFlushes, readFlushes, requestedFlushes          atomic.Uint64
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

// Stats returns the counts so far.
func (s *Service) Stats() Stats {
	c := &s.counters
	leases, leasedBytes := s.leases.used()
	return Stats{
		Leases: leases, LeasedBytes: leasedBytes, LeasesRefused: c.leasesRefused.Load(), BadChecksums: c.badChecksums.Load(),
		StagedWriteBytes: c.stagedWriteBytes.Load(), InPlaceWriteBytes: c.inPlaceWriteBytes.Load(), DirectWriteBytes: c.directWriteBytes.Load(),
		StagedReadBytes: c.stagedReadBytes.Load(), InPlaceReadBytes: c.inPlaceReadBytes.Load(), DirectReadBytes: c.directReadBytes.Load(),
		NativeFlushes: c.nativeFlushes.Load(), ReadFlushes: c.readFlushes.Load(), RequestedFlushes: c.requestedFlushes.Load(),
	}
}
