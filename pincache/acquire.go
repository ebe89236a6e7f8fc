package pincache

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

const (
	// Memory that others in the process have pinned comes free without a word
	// to this cache, so a refusal from the fabric is tried again on a timer.
	retryInterval = 5 * time.Millisecond
	// maxRefusals is how many refusals in a row, with nothing in use here
	// that could come free, make a caller give up.
	maxRefusals = 400
)

// acquire pins the windows and, unless they are for a transfer, opens them.
// It waits for room.
func (c *Cache) acquire(ctx context.Context, conn fabric.Conn, windows []Window, why purpose) error {
	turn := c.turns[why]
	if len(turn) == 0 {
		if err := c.attempt(ctx, conn, windows, why); !errors.Is(err, fabric.ErrLimit) {
			return err
		}
	}
	c.noteWait(conn)
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
		return c.attemptUntilRoom(ctx, conn, windows, why)
	case <-conn.Done():
		return conn.Err()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (c *Cache) noteWait(conn fabric.Conn) {
	c.mu.Lock()
	c.stats.Waits++
	c.mu.Unlock()
	if limit := fabric.LockableBytes(); limit < defaultBudgetBytes && conn.Domain().Traits().LocksPages {
		c.warnOnce.Do(func() {
			c.log.Warn("transfers are waiting for pinned memory: "+fabric.MemlockRemedy, "limit_bytes", limit)
		})
	}
}

func (c *Cache) attemptUntilRoom(ctx context.Context, conn fabric.Conn, windows []Window, why purpose) error {
	for refusals := 0; ; {
		c.mu.Lock()
		if c.released == nil {
			c.released = make(chan struct{})
		}
		released, busy := c.released, c.users[forTransfer]+c.users[forCall] > 0
		c.mu.Unlock()

		err := c.attempt(ctx, conn, windows, why)
		if !errors.Is(err, fabric.ErrLimit) {
			return err
		}
		var retry <-chan time.Time
		if !errors.Is(err, errNoRoom) {
			if refusals++; busy {
				refusals = 0
			} else if refusals == maxRefusals {
				return err
			}
			released, retry = nil, time.After(retryInterval)
		}
		select {
		case <-released:
		case <-retry:
		case <-conn.Done():
			return conn.Err()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// attempt is acquire without the wait. If the fabric is out of room although
// the budget is not, it gives up every idle pin that may help and tries again.
func (c *Cache) attempt(ctx context.Context, conn fabric.Conn, windows []Window, why purpose) error {
	err := c.pinAndOpen(ctx, conn, windows, why)
	if !errors.Is(err, fabric.ErrLimit) || errors.Is(err, errNoRoom) {
		return err
	}
	domain := conn.Domain()
	locksPages := domain.Traits().LocksPages
	c.mu.Lock()
	batch := c.evict(func(p *pin) bool { return p.key.domain == domain || locksPages && p.costBytes > 0 })
	c.mu.Unlock()
	if len(batch) == 0 {
		return err
	}
	_ = c.deregister(batch...) // logged
	return c.pinAndOpen(ctx, conn, windows, why)
}

func (c *Cache) pinAndOpen(ctx context.Context, conn fabric.Conn, windows []Window, why purpose) error {
	if domain := conn.Domain(); !domain.Traits().AnyMemory {
		c.mu.Lock()
		evicted, err := c.reserve(domain, windows, why)
		c.mu.Unlock()
		if err != nil {
			return err
		}
		_ = c.deregister(evicted...) // logged
	}
	for i := range windows {
		w := &windows[i]
		err := c.register(ctx, w.pin, why)
		if err == nil && why != forTransfer && len(w.Memory) > 0 {
			w.Remote, err = conn.Grant(w.local(), w.Rights, w.Persist)
			w.open = err == nil
		}
		if err != nil {
			c.Revoke(conn, windows)
			return err
		}
	}
	return nil
}

// register completes a new pin, which only its creator can see so far.
func (c *Cache) register(ctx context.Context, p *pin, why purpose) error {
	if p == nil || p.region != nil || !needsRegion(p.key.domain.Traits(), why) {
		return nil
	}
	region, err := p.key.domain.Register(ctx, p.key.mapping.Bytes()[p.start:p.end])
	if err != nil {
		return fmt.Errorf("pin %d bytes: %w", p.end-p.start, err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p.region = region
	if !c.eachIO && !c.closed {
		c.publish(p)
	}
	return nil
}
