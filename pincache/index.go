package pincache

import (
	"slices"
	"sort"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// pin is a registered range of a mapping. The cache's lock guards it.
type pin struct {
	key        indexKey
	start, end int
	costBytes  int64 // what it takes of the budget
	// region is nil until registered, and stays so if the pin only accounts for
	// a grant that registers its own range.
	region fabric.Region
	// index is nil unless look-ups can find the pin. Such a pin goes with its
	// last user.
	index         *index
	users, grants int
}

type indexKey struct {
	domain  fabric.Domain
	mapping *offheap.Mapping
}

// index holds the pins of one mapping in one domain. They may overlap.
type index struct {
	key          indexKey
	pins         []*pin // by start
	longestBytes int
	unwatch      func()
}

// countUpTo returns how many pins start at or below offset.
func (x *index) countUpTo(offset int) int {
	return sort.Search(len(x.pins), func(i int) bool { return x.pins[i].start > offset })
}

// find returns a pin that covers the range, or nil.
func (x *index) find(start, end int) *pin {
	if x == nil {
		return nil
	}
	for i := x.countUpTo(start) - 1; i >= 0 && x.pins[i].start+x.longestBytes >= end; i-- {
		if x.pins[i].end >= end {
			return x.pins[i]
		}
	}
	return nil
}

// publish lets look-ups find a pin that is in use.
func (c *Cache) publish(p *pin) {
	x := c.indexes[p.key]
	if x == nil {
		x = c.newIndex(p.key)
	}
	x.pins = slices.Insert(x.pins, x.countUpTo(p.start), p)
	x.longestBytes = max(x.longestBytes, p.end-p.start)
	p.index = x
	c.recency.Add(p, struct{}{})
}

// newIndex returns an index that lasts until its mapping or domain goes.
func (c *Cache) newIndex(key indexKey) *index {
	x := &index{key: key}
	dropped := make(chan struct{})
	cancel := key.mapping.OnClose(func() { c.invalidate(x) })
	x.unwatch = func() { cancel(); close(dropped) }
	c.watchers.Go(func() {
		select {
		case <-key.domain.Done():
			c.invalidate(x)
		case <-dropped:
		}
	})
	c.indexes[key] = x
	return x
}

func (c *Cache) invalidate(x *index) {
	c.mu.Lock()
	var idle []*pin
	if c.indexes[x.key] == x {
		c.stats.Invalidations += uint64(len(x.pins))
		idle = c.dropIndex(x)
	}
	c.mu.Unlock()
	_ = c.deregister(idle...) // logged
}

// dropIndex returns the idle pins, for the caller to deregister.
func (c *Cache) dropIndex(x *index) (idle []*pin) {
	delete(c.indexes, x.key)
	x.unwatch()
	for _, p := range x.pins {
		p.index = nil
		c.recency.Remove(p)
		if p.users == 0 {
			c.forget(p)
			idle = append(idle, p)
		}
	}
	x.pins = nil
	return idle
}

// forget returns an idle pin's share of the budget.
func (c *Cache) forget(p *pin) {
	c.idleBytes -= p.costBytes
	c.stats.PinnedBytes -= p.costBytes
	c.stats.Pins--
}

// evict removes the idle pins that wanted accepts, oldest first, and returns
// them for the caller to deregister.
func (c *Cache) evict(wanted func(*pin) bool) (batch []*pin) {
	for _, p := range c.recency.Keys() {
		if p.users > 0 || !wanted(p) {
			continue
		}
		at := slices.Index(p.index.pins, p)
		p.index.pins = slices.Delete(p.index.pins, at, at+1)
		p.index = nil
		c.recency.Remove(p)
		c.forget(p)
		batch = append(batch, p)
	}
	if len(batch) > 0 {
		c.stats.Evictions += uint64(len(batch))
		c.stats.EvictionBatches++
	}
	return batch
}
