package checkpoint

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/crfs/crfs/persist"
)

const (
	// urgency is how long after a writer found no room the drain goes flat out.
	urgency = 2 * time.Second
	// A writer that has not asked for this long waits no more. A stock NFS client
	// asks every 5 s.
	askPatience = 6 * time.Second
	// The store takes room in zones, so freeing less than this is unlikely to yield any.
	leastUsefulBytes = 64 << 10
)

// pressure is what the writers that found no room are waiting for.
type pressure struct {
	mu          sync.Mutex
	first, last time.Time // of their asking
	storeBytes  int64
	quotaBytes  map[string]int64 // by export
}

func (p *pressure) recent() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.last) < urgency
}

// lasted returns for how long writers have been waiting, if any are.
func (p *pressure) lasted() (_ time.Duration, waiting bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.last) > askPatience {
		return 0, false
	}
	return time.Since(p.first), true
}

func (p *pressure) add(export string, overQuota bool, bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if now.Sub(p.last) > askPatience {
		p.first, p.storeBytes, p.quotaBytes = now, 0, map[string]int64{}
	}
	if p.last = now; overQuota {
		p.quotaBytes[export] = max(p.quotaBytes[export], bytes)
	} else {
		p.storeBytes = max(p.storeBytes, bytes)
	}
}

// wants reports whether room in this export would help a writer.
func (p *pressure) wants(export string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.last) < urgency && (p.storeBytes > 0 || p.quotaBytes[export] > 0)
}

// relieve counts room that has been made. A writer that it does not serve will ask again.
func (p *pressure) relieve(export string, bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.storeBytes = max(0, p.storeBytes-bytes); p.quotaBytes[export] > 0 {
		p.quotaBytes[export] -= bytes
	}
}

// full is the store's hook. It reports whether room is coming.
func (s *Service) full(fs persist.Export, wantBytes int64, overQuota bool) bool {
	// Retention is asked first: it makes its room before it falls idle.
	coming := s.retainer.busy()
	if s.drain == nil {
		return coming
	}
	// So is the index, which eviction changes after it has made its room.
	freeableBytes, measured := s.freeable(fs, overQuota)
	switch needBytes := s.shortfall(fs, wantBytes, overQuota); {
	case freeableBytes >= needBytes:
		s.pressure.add(fs.Name(), overQuota, needBytes)
		s.counters.roomWaits.Add(1)
		s.evictor.wake(everything)
		return true
	case !measured:
		return true
	}
	return coming
}

// freeable returns what the drain and eviction could free of the store, or of an
// export's quota. Until all is measured it may be more.
func (s *Service) freeable(fs persist.Export, overQuota bool) (bytes int64, measured bool) {
	s.index.mu.Lock()
	defer s.index.mu.Unlock()
	s.dropWithdrawn()
	measured = true
	for _, sh := range s.exports {
		if !overQuota || sh.name == fs.Name() {
			bytes, measured = bytes+sh.freeableBytes, measured && sh.unmeasured == 0
		}
	}
	return bytes, measured
}

// shortfall returns the least that must be freed for a refused change to fit.
func (s *Service) shortfall(fs persist.Export, wantBytes int64, overQuota bool) int64 {
	freeBytes, leastBytes := s.store.Info().FreeBytes, min(wantBytes, leastUsefulBytes)
	if overQuota {
		usage, _ := fs.StatFS(root) // it fails only once the store is closed
		freeBytes, leastBytes = int64(usage.FreeBytes), 1
	}
	if freeBytes >= wantBytes { // and yet it did not fit, so none of that counts
		return max(1, wantBytes)
	}
	return max(wantBytes-freeBytes, leastBytes)
}

// Health returns why writers are stuck, if they wait for a drain that fails.
func (s *Service) Health() error {
	if _, waiting := s.pressure.lasted(); !waiting {
		return nil
	}
	// The cause is not wrapped, since its errno says nothing about the store.
	if cause := cmp.Or(s.drainer.failure(), s.evictor.failure()); cause != nil {
		return fmt.Errorf("writers wait for room, and the drain fails: %s", cause.Error())
	}
	return nil
}
