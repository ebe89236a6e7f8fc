package medium

import (
	"sync"
	"sync/atomic"
)

// groupSync runs one sync at a time, on behalf of everyone who waits.
type groupSync struct {
	sync   func() error
	writes atomic.Uint64 // how many have returned

	mu       sync.Mutex
	finished sync.Cond
	running  bool
	synced   uint64 // how many writes are durable
	failure  error
}

func newGroupSync(sync func() error) *groupSync {
	g := &groupSync{sync: sync}
	g.finished.L = &g.mu
	return g
}

func (g *groupSync) wrote() { g.writes.Add(1) }

// wait returns once a sync that began after the writes so far has ended.
func (g *groupSync) wait() error {
	needed := g.writes.Load()
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.failure == nil && g.synced < needed {
		if g.running {
			g.finished.Wait()
			continue
		}
		g.running = true
		covered := g.writes.Load()
		g.mu.Unlock()
		err := g.sync()
		g.mu.Lock()
		g.running, g.synced, g.failure = false, covered, err
		g.finished.Broadcast()
	}
	return g.failure
}
