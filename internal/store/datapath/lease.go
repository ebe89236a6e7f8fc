package datapath

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/persist"
)

// placementLease is part of the store's memory that is open to one connection: fresh
// space to write, or stored bytes to read.
type placementLease struct {
	sizeBytes int
	windows   []oncrpc.Window
	expiry    *time.Timer

	space  *persist.Space
	flush  crfsproto.Flush
	pinned *persist.Located
}

// revoke returns once the peer can no longer touch the memory.
func (l *placementLease) revoke() {
	for _, window := range l.windows {
		window.Revoke()
	}
	l.windows = nil
}

// placementBudget bounds the leases of all connections together.
type placementBudget struct {
	mu              sync.Mutex
	count, maxCount int
	bytes, maxBytes int64
}

func (b *placementBudget) take(sizeBytes int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.count >= b.maxCount || b.bytes+int64(sizeBytes) > b.maxBytes {
		return false
	}
	b.count++
	b.bytes += int64(sizeBytes)
	return true
}

func (b *placementBudget) give(sizeBytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.count--
	b.bytes -= int64(sizeBytes)
}

func (b *placementBudget) used() (count int, bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.count, b.bytes
}

// placementTable is the leases of one connection. Whoever takes one out must end it.
type placementTable struct {
	mu     sync.Mutex
	byID   map[crfsproto.LeaseID]*placementLease
	lastID crfsproto.LeaseID

	expiring sync.WaitGroup
}

// newLease runs fill within the budget, and enters what it made in the table.
// Any failure is ErrNoLease, since READ and WRITE either succeed or say why not.
func (c *Conn) newLease(sizeBytes int, fill func(*placementLease) error) (crfsproto.LeaseID, error) {
	if !c.service.leases.take(sizeBytes) {
		return 0, crfsproto.ErrNoLease
	}
	l := &placementLease{sizeBytes: sizeBytes}
	if err := fill(l); err != nil {
		c.service.config.Log.Debug("no lease could be given", "client", c.peer.String(), "why", err)
	} else if id := c.enterLease(l); id != 0 {
		return id, nil
	}
	c.endLease(l)
	return 0, crfsproto.ErrNoLease
}

func (c *Conn) enterLease(l *placementLease) crfsproto.LeaseID {
	t := &c.leases
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.byID) >= crfsproto.MaxConnLeases {
		return 0
	}
	if t.byID == nil {
		t.byID = map[crfsproto.LeaseID]*placementLease{}
	}
	t.lastID++
	id := t.lastID
	t.byID[id] = l
	// A client that lives on must not hold the store's space for good.
	t.expiring.Add(1)
	l.expiry = time.AfterFunc(c.service.config.Lease, func() {
		defer t.expiring.Done()
		c.releaseLeases(id)
	})
	return id
}

// takeLease removes a lease from the table, or returns nil.
func (c *Conn) takeLease(id crfsproto.LeaseID) *placementLease {
	t := &c.leases
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.byID[id]
	delete(t.byID, id)
	if l != nil && l.expiry.Stop() {
		t.expiring.Done()
	}
	return l
}

// endLease closes the memory to the peer, and only then lets the store reuse it.
func (c *Conn) endLease(l *placementLease) {
	l.revoke()
	if l.space != nil {
		l.space.Release()
	}
	if l.pinned != nil {
		l.pinned.Release()
	}
	c.service.leases.give(l.sizeBytes)
}

func (c *Conn) releaseLeases(ids ...crfsproto.LeaseID) {
	for _, id := range ids {
		if l := c.takeLease(id); l != nil {
			c.endLease(l)
		}
	}
}

// ReleaseAll ends the connection's placement leases.
func (c *Conn) ReleaseAll() {
	c.leases.mu.Lock()
	ids := slices.Collect(maps.Keys(c.leases.byID))
	c.leases.mu.Unlock()
	c.releaseLeases(ids...)
}
