package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	syncEvery = time.Second
	// syncTimeout ends a call to a server that is alive, but whose disk hangs.
	syncTimeout = 15 * time.Second
	// compactEvery spaces the rounds of compaction, each of which reads every extent map.
	compactEvery = 10 * time.Second
)

// watch keeps one data server up to date until it is retired. Its longer chores
// run beside that, one at a time.
func (c *Cluster) watch(m *member) {
	idle := make(chan struct{}, 1)
	for idle <- struct{}{}; c.life.Err() == nil; {
		state := c.recordOf(m).State
		if state == Retired {
			return
		}
		switch {
		case state.lost():
		case !c.sync(m):
			c.replaceIfSucceeded(m)
		case len(idle) > 0:
			<-idle
			c.background.Go(func() {
				c.chores(m)
				idle <- struct{}{}
			})
		}
		select {
		case <-time.After(syncEvery):
		case <-m.wake:
		case <-c.life.Done():
		}
	}
}

func (c *Cluster) chores(m *member) {
	err := c.takeInventory(m)
	if err == nil {
		err = c.followDamage(m)
	}
	if err == nil && c.recordOf(m).State == Retiring {
		err = c.retireIfEmpty(m)
		c.locked(func() { m.stuck = err })
	}
	if err != nil && c.life.Err() == nil {
		c.log.Warn("cannot finish work on a data server; trying again", "server", m.id, "error", err)
	}
}

// sync has a server delete its garbage, takes its report, and says whether it is up.
func (c *Cluster) sync(m *member) bool {
	m.syncing.Lock()
	defer m.syncing.Unlock()
	var synced chan struct{}
	c.locked(func() { synced, m.synced = m.synced, make(chan struct{}) })
	defer close(synced)
	began := time.Now()
	err := c.exchangeAll(m)
	if err != nil && c.stateOf(m.id).answers() { // it may be only the connection that has ended
		err = c.exchangeAll(m)
	}
	if c.life.Err() != nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case m.State.lost():
		return false
	case err == nil && !m.up:
		c.log.Info("a data server is up", "server", m.id, "urls", m.URLs)
		c.client.Refresh()
		c.lastWait.Store(nil)
	case err != nil && m.failure == nil:
		c.log.Warn("a data server is away", "server", m.id, "why", err)
	}
	if m.up != (err == nil) {
		m.since = time.Now()
		defer c.changed()
	}
	if m.up, m.failure = err == nil, err; m.up {
		m.heard = began
	}
	return m.up
}

func (c *Cluster) exchangeAll(m *member) error {
	storedBytes, err := c.collect(m)
	var report crfsproto.Report
	for more := true; more && err == nil; {
		report, more, err = c.exchange(m)
	}
	if err != nil {
		// A report may have been lost, so all that it holds will be listed anyway.
		c.locked(func() { m.doomed, m.doubtful, m.unlisted = nil, nil, true })
		return err
	}
	if c.recordOf(m).State == Active {
		c.placement.SetSpace(m.id, persist.Holding{StoredBytes: storedBytes, TotalBytes: report.TotalBytes, FreeBytes: report.FreeBytes})
	}
	return nil
}

// collect hands the members the copies that are doomed, and returns what one of them holds besides.
func (c *Cluster) collect(m *member) (storedBytes int64, err error) {
	c.collecting.Lock()
	defer c.collecting.Unlock()
	storedBytes = c.placement.Holding(m.id).StoredBytes
	doomed, err := c.placement.TakeDoomed()
	for step := range slices.Chunk(doomed, crfsproto.MaxIDs) {
		c.locked(func() {
			for _, stored := range step {
				if holder := c.members[stored.Server]; holder != nil && !holder.State.lost() {
					holder.doomed = append(holder.doomed, stored.ID)
				}
			}
		})
	}
	return storedBytes, err
}

// exchange makes one SYNC call, and reports whether another has work to do.
func (c *Cluster) exchange(m *member) (report crfsproto.Report, more bool, err error) {
	var doubtful []vfs.ObjectID
	c.locked(func() { doubtful, m.doubtful = m.doubtful, nil })
	if err := c.judge(m, doubtful); err != nil {
		return report, false, err
	}
	var args crfsproto.Sync
	c.locked(func() {
		count := min(len(m.doomed), crfsproto.MaxIDs)
		args.Delete, m.doomed = m.doomed[:count], m.doomed[count:]
	})
	args.History = c.history() // which includes the records that doomed them
	if err := c.call(m.id, crfsproto.Call{Proc: crfsproto.ProcSync, Args: &args, Results: &report, MaxResults: crfsproto.MaxReportBytes}); err != nil {
		return report, false, err
	}
	c.deletedObjects.Add(uint64(len(args.Delete)))

	c.mu.Lock()
	defer c.mu.Unlock()
	m.doubtful = append(m.doubtful, report.Fresh...)
	m.unlisted = m.unlisted || report.Forgot || report.Boot != m.report.Boot
	more, report.Fresh = len(m.doomed) > 0 || len(report.Fresh) == crfsproto.MaxIDs, nil
	damaged := map[vfs.ObjectID]bool{}
	for _, id := range report.Damaged {
		damaged[id], m.unmarked = true, m.unmarked || !m.damaged[id]
	}
	m.damaged = damaged
	m.takeReport(report)
	return report, more, nil
}

func (m *member) takeReport(report crfsproto.Report) {
	switch elapsed := time.Since(m.reported); {
	case report.Boot != m.report.Boot:
		m.writeRate, m.readRate, m.reported = 0, 0, time.Now()
	case elapsed < syncEvery/2: // too soon to tell a rate
		report.WrittenBytes, report.ReadBytes = m.report.WrittenBytes, m.report.ReadBytes
	default:
		m.writeRate = float64(report.WrittenBytes-m.report.WrittenBytes) / elapsed.Seconds()
		m.readRate = float64(report.ReadBytes-m.report.ReadBytes) / elapsed.Seconds()
		m.reported = time.Now()
	}
	m.report, m.boot = report, report.Boot
}

func (c *Cluster) call(id vfs.ServerID, call crfsproto.Call) error {
	ctx, cancel := context.WithTimeoutCause(c.life, syncTimeout, fmt.Errorf("no answer in %v: %w", syncTimeout, context.DeadlineExceeded))
	defer cancel()
	return c.client.Call(ctx, id, &call)
}

// judge dooms those of a server's objects that are garbage. It must ask the
// grants before the store, because that is the way in which an ID moves.
func (c *Cluster) judge(m *member, ids []vfs.ObjectID) error {
	open, settled := c.grants.split(ids)
	garbage, err := c.placement.Unknown(m.id, settled)
	c.locked(func() { m.doubtful, m.doomed = append(m.doubtful, open...), append(m.doomed, garbage...) })
	return err
}

// tidy lets grants lapse, forgets servers, and has mostly dead objects rewritten.
func (c *Cluster) tidy() {
	c.background.Go(func() {
		for chans.Sleep(c.life.Done(), syncEvery) {
			c.grants.expire()
			if err := c.forgetGone(); err != nil && c.life.Err() == nil {
				c.log.Warn("cannot forget a data server", "error", err)
			}
		}
	})
	for pause := syncEvery; chans.Sleep(c.life.Done(), pause); {
		if pause = syncEvery; c.placement.Wasteful() {
			if err := c.placement.Compact(c.life); err != nil && c.life.Err() == nil {
				c.log.Warn("cannot rewrite some mostly dead objects", "error", err)
			}
			pause = compactEvery
		}
	}
}
