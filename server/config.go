package server

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// MinKeyBytes is the length of the shortest shared key that an export takes.
const MinKeyBytes = 16

// Config says what a server offers, and to whom. The zero value serves one
// export to this host.
type Config struct {
	// Exports lists the trees served. A client that names none gets the export
	// whose name is empty, or else the first.
	Exports []Export
	// Lease is the session lease: how long a silent client keeps its session.
	// The default is 30 s.
	Lease time.Duration
	// Grace bounds the wait, after a restart, for clients to reclaim their open
	// files and locks. The default is Lease.
	Grace time.Duration
	// ReadAfterWriteIsDurable declares that on this platform a device's writes
	// reach persistent memory through no volatile cache. No program can check
	// it, and if it is false a power cut loses acknowledged data.
	ReadAfterWriteIsDurable bool
	Limits                  Limits
	Drain                   Drain
	Cluster                 Cluster
	// TLS is called for each tls:// connection, from a client or to a data server,
	// so it can return renewed certificates.
	TLS func() *tls.Config
	// Mirror, if set, describes the mirror's status to clients that ask.
	Mirror func() string
	Logger *slog.Logger
}

// Export is a tree of the store and the rules for reaching it.
type Export struct {
	Name string
	// Allow lists the networks admitted besides this host.
	Allow    []netip.Prefix
	ReadOnly bool
	// NoRootSquash believes a TCP or RDMA client that claims to be root.
	// Otherwise it acts as nobody.
	NoRootSquash bool
	// QuotaBytes bounds the export's data. Zero leaves it the whole store.
	QuotaBytes int64
	// Quotas bounds the bytes and files of each user and group within it.
	Quotas persist.Quotas
	// Copies is how many a file has where no policy says, by default 1. A policy may ask for up to MaxCopies, by default 8.
	Copies, MaxCopies int
	// Key, if set, is a secret that clients must prove they hold. Stock NFS
	// clients cannot, and are refused.
	Key []byte
	// RequireTLS refuses TCP and RDMA clients. In a cluster, it also keeps all
	// traffic with data servers, of every export, on TLS or shared memory.
	RequireTLS bool
}

// Limits bounds what clients can make a server hold. A zero field takes the
// default given beside it.
type Limits struct {
	Sessions   int   // 4,096
	Opens      int   // 1,048,576, of which one session may hold a quarter
	Locks      int   // 262,144, of which one session may hold a quarter
	Leases     int   // 1,024 placement leases, for direct writes and reads
	LeaseBytes int64 // 256 MiB, and at most an eighth of the store
}

// DataPath returns the settings that concern transfers, which a data server has too.
func (c Config) DataPath() datapath.Config {
	c = c.WithDefaults()
	return datapath.Config{
		Lease: c.Lease, MaxLeases: c.Limits.Leases, MaxLeaseBytes: c.Limits.LeaseBytes,
		ReadAfterWriteIsDurable: c.ReadAfterWriteIsDurable, Log: c.Logger,
	}
}

// WithDefaults returns c with the defaults in the place of its zeros.
func (c Config) WithDefaults() Config {
	if len(c.Exports) == 0 {
		c.Exports = []Export{{}}
	}
	c.Lease = cmp.Or(c.Lease, 30*time.Second)
	c.Cluster.RebuildAfter = cmp.Or(c.Cluster.RebuildAfter, 10*time.Minute)
	c.Grace = cmp.Or(c.Grace, c.Lease)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Limits = Limits{
		Sessions:   cmp.Or(c.Limits.Sessions, 4096),
		Opens:      cmp.Or(c.Limits.Opens, 1<<20),
		Locks:      cmp.Or(c.Limits.Locks, 1<<18),
		Leases:     cmp.Or(c.Limits.Leases, 1024),
		LeaseBytes: cmp.Or(c.Limits.LeaseBytes, 256<<20),
	}
	return c
}

// Check reports the first mistake in c. It needs no store, so a program can
// call it before it creates one.
func (c Config) Check() error {
	if c.Lease < 0 || c.Grace < 0 {
		return errors.New("the lease and the grace period cannot be negative")
	}
	if _, err := c.Drain.open(); err != nil {
		return err
	}
	if err := c.Cluster.check(); err != nil {
		return err
	}
	if l := c.Limits; min(l.Sessions, l.Opens, l.Locks, l.Leases) < 0 || l.LeaseBytes < 0 {
		return errors.New("a limit cannot be negative")
	}
	for i, e := range c.Exports {
		if err := e.check(); err != nil {
			return fmt.Errorf("export %q: %w", e.Name, err)
		}
		if e.Copies > 1 && len(c.Cluster.Key) == 0 {
			return fmt.Errorf("export %q: copies are kept on data servers; give the server a cluster key", e.Name)
		}
		if slices.ContainsFunc(c.Exports[:i], func(other Export) bool { return other.Name == e.Name }) {
			return fmt.Errorf("export %q is listed twice; give each export its own name", e.Name)
		}
	}
	return nil
}

func (c Config) requiresTLS() bool {
	return slices.ContainsFunc(c.Exports, func(e Export) bool { return e.RequireTLS })
}

func (e Export) check() error {
	switch {
	case len(e.Name) > vfs.MaxName || strings.ContainsAny(e.Name, "/\x00"):
		return fmt.Errorf("a name has at most %d bytes and no slash", vfs.MaxName)
	case e.QuotaBytes < 0 || hasNegative(e.Quotas):
		return errors.New("the quota cannot be negative")
	case min(e.Copies, e.MaxCopies) < 0 || max(e.Copies, e.MaxCopies) > vfs.MaxCopies:
		return fmt.Errorf("a file has from 1 to %d copies", vfs.MaxCopies)
	case e.MaxCopies > 0 && e.Copies > e.MaxCopies:
		return fmt.Errorf("its default of %d copies is above its maximum of %d", e.Copies, e.MaxCopies)
	case len(e.Key) > 0 && len(e.Key) < MinKeyBytes:
		return fmt.Errorf("a key of %d bytes is too easy to guess; use at least %d random bytes", len(e.Key), MinKeyBytes)
	case slices.ContainsFunc(e.Allow, func(network netip.Prefix) bool { return !network.IsValid() }):
		return errors.New("an allowed network is not valid; write it like 10.0.0.0/24")
	}
	return nil
}

func hasNegative(q persist.Quotas) bool {
	limits := slices.AppendSeq(slices.AppendSeq([]persist.Amount{q.User, q.Group}, maps.Values(q.Users)), maps.Values(q.Groups))
	return slices.ContainsFunc(limits, func(limit persist.Amount) bool { return min(limit.Bytes, limit.Files) < 0 })
}
