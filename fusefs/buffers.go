package fusefs

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/offheap"
)

const (
	// bulkBuffers bounds the reads, writes and listings that make progress at once.
	bulkBuffers = 16
	// stuckAfter is how long the buffers may all be held before more are made. To
	// wait longer would let the requests that wait stop all others.
	stuckAfter = 5 * time.Millisecond
)

// bufferStack lends the buffers of requests, the warmest first. They are not
// registered memory, so the engine copies what is written from them.
type bufferStack struct {
	mu      sync.Mutex
	changed sync.Cond
	free    [][]byte
	made    int
	gives   uint64
	stuck   bool // none has come back for stuckAfter
}

func (s *bufferStack) take() (buffer []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.changed.L = &s.mu
	for len(s.free) == 0 {
		if s.made < bulkBuffers || s.stuck {
			// Without memory for another, one of the rest must do.
			buffer, err := offheap.Map(-1, requestBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
			if err == nil {
				s.made++
				return buffer
			}
		}
		s.await()
	}
	buffer, s.free = s.free[len(s.free)-1], s.free[:len(s.free)-1]
	return buffer
}

func (s *bufferStack) await() {
	gives := s.gives
	defer time.AfterFunc(stuckAfter, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.stuck = s.gives == gives
		s.changed.Broadcast()
	}).Stop()
	s.changed.Wait()
}

func (s *bufferStack) give(buffer []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gives, s.stuck = s.gives+1, false
	if s.made > bulkBuffers && len(s.free) >= maxRelays {
		s.made--
		return offheap.Unmap(buffer)
	}
	s.free = append(s.free, buffer)
	s.changed.Signal()
	return nil
}

// close follows the last give.
func (s *bufferStack) close() (err error) {
	for _, buffer := range s.free {
		err = errors.Join(err, offheap.Unmap(buffer))
	}
	return err
}
