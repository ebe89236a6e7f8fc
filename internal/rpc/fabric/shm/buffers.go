package shm

import (
	"sync"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// buffers is a receive queue, in memory that no peer can reach. A buffer is
// made when it is first needed, and the warmest is used first.
type buffers struct {
	fabric.Queue

	mu   sync.Mutex
	made [][]byte
	free []int
}

func newBuffers(queue fabric.Queue) *buffers { return &buffers{Queue: queue} }

// take returns nil if every buffer is in use.
func (b *buffers) take() (buffer []byte, slot int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if last := len(b.free) - 1; last >= 0 {
		slot, b.free = b.free[last], b.free[:last]
		return b.made[slot], slot
	}
	if len(b.made) == b.Receives {
		return nil, 0
	}
	b.made = append(b.made, make([]byte, b.MessageBytes))
	return b.made[len(b.made)-1], len(b.made) - 1
}

func (b *buffers) put(slot int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.free = append(b.free, slot)
}
