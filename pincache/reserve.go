package pincache

import (
	"fmt"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// purpose is why memory is pinned, which decides its share of the budget.
type purpose uint8

const (
	forTransfer purpose = iota // released without help from anyone
	forCall                    // released when the peer answers
	forLease                   // may be held for long
	purposes
)

var (
	errNoRoom = fmt.Errorf("%w: the budget of pinned memory is spent", fabric.ErrLimit)
	errClosed = fmt.Errorf("%w: the pin cache is closed", fabric.ErrClosed)
)

// reserve gives a pin to every window that has memory, or to none. It returns
// the pins that made way. The lock is held.
func (c *Cache) reserve(domain fabric.Domain, windows []Window, why purpose) (evicted []*pin, err error) {
	if c.closed {
		return nil, errClosed
	}
	soleUser, grantedBefore := c.users[why] == 0, c.grantedBytes
	var hits, misses uint64
	for i := range windows {
		w := &windows[i]
		if len(w.Memory) == 0 {
			continue
		}
		if w.pin, err = c.pinFor(domain, w.Memory, why); err != nil {
			break
		}
		w.why = why
		c.use(w.pin, why)
		if w.pin.region != nil {
			hits++
		} else {
			misses++
		}
	}
	if err == nil && !c.fits(why, soleUser, misses > 0, c.grantedBytes > grantedBefore) {
		err = errNoRoom
	}
	if err != nil {
		c.unreserve(windows) // returns nothing: the new pins are not registered
		return nil, err
	}
	c.stats.Hits += hits
	c.stats.Misses += misses
	if c.stats.PinnedBytes > c.budgetBytes {
		lowWater := c.budgetBytes - c.budgetBytes/8
		evicted = c.evict(func(p *pin) bool { return p.costBytes > 0 && c.stats.PinnedBytes > lowWater })
	}
	c.stats.PeakBytes = max(c.stats.PeakBytes, c.stats.PinnedBytes)
	return evicted, nil
}

// fits reports whether what was just reserved may stay. A caller that is alone
// in its purpose has nothing to wait for, so there the kernel decides.
func (c *Cache) fits(why purpose, soleUser, pinsMore, grantsMore bool) bool {
	if pinsMore && c.stats.PinnedBytes-c.idleBytes > c.budgetBytes {
		return soleUser && (why == forTransfer || why == forCall && c.users[forTransfer] == 0)
	}
	switch {
	case !grantsMore:
		return true
	case why == forLease:
		return c.grantedBytes <= c.budgetBytes/2
	default:
		return soleUser || c.grantedBytes <= c.budgetBytes/4*3
	}
}

// pinFor returns a pin that covers memory. A new one is idle and unregistered.
func (c *Cache) pinFor(domain fabric.Domain, memory []byte, why purpose) (*pin, error) {
	traits := domain.Traits()
	mapping, start := offheap.Find(memory)
	if mapping == nil {
		return nil, fmt.Errorf("%w: crfs did not map it", fabric.ErrUnregistrable)
	}
	key, end := indexKey{domain, mapping}, start+len(memory)
	if !c.eachIO && needsRegion(traits, why) {
		if p := c.indexes[key].find(start, end); p != nil {
			c.recency.Get(p)
			return p, nil
		}
		if traits.LocksPages {
			start, end = start&-c.granuleBytes, min(roundUp(end, c.granuleBytes), len(mapping.Bytes()))
		} else {
			start, end = 0, len(mapping.Bytes())
		}
	}
	p := &pin{key: key, start: start, end: end}
	if traits.LocksPages {
		p.costBytes = int64(roundUp(end, pageBytes) - start&-pageBytes)
	}
	c.idleBytes += p.costBytes
	c.stats.PinnedBytes += p.costBytes
	c.stats.Pins++
	return p, nil
}

func needsRegion(traits fabric.Traits, why purpose) bool {
	return why == forTransfer || !traits.GrantsRegister
}

func roundUp(n, powerOfTwo int) int { return (n + powerOfTwo - 1) & -powerOfTwo }

func (c *Cache) use(p *pin, why purpose) {
	c.users[why]++
	if p.users++; p.users == 1 {
		c.idleBytes -= p.costBytes
	}
	if why != forTransfer {
		if p.grants++; p.grants == 1 {
			c.grantedBytes += p.costBytes
		}
	}
}

// unreserve takes the windows' pins away, and returns those that the caller
// must deregister. The lock is held.
func (c *Cache) unreserve(windows []Window) (dead []*pin) {
	for i := range windows {
		p, why := windows[i].pin, windows[i].why
		if p == nil {
			continue
		}
		windows[i].pin = nil
		c.users[why]--
		if why != forTransfer {
			if p.grants--; p.grants == 0 {
				c.grantedBytes -= p.costBytes
			}
		}
		if p.users--; p.users > 0 {
			continue
		}
		c.idleBytes += p.costBytes
		if p.index == nil {
			c.forget(p)
			if p.region != nil {
				dead = append(dead, p)
			}
		}
	}
	return dead
}

// release is unreserve for callers without the lock.
func (c *Cache) release(windows []Window) {
	c.mu.Lock()
	dead := c.unreserve(windows)
	c.wake()
	c.mu.Unlock()
	_ = c.deregister(dead...) // logged
}

func (c *Cache) wake() {
	if c.released != nil {
		close(c.released)
		c.released = nil
	}
}
