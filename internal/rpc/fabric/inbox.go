package fabric

import (
	"sync"
	"sync/atomic"
)

// Inbox holds a connection's messages from their arrival until Receive. The
// zero value is empty, and it is safe for concurrent use.
type Inbox struct {
	count atomic.Int32

	mu       sync.Mutex
	messages []Message // a circle
	first    int
}

// Empty is cheap enough to poll.
func (in *Inbox) Empty() bool { return in.count.Load() == 0 }

// Push adds the newest message.
func (in *Inbox) Push(m Message) {
	in.mu.Lock()
	defer in.mu.Unlock()
	count := int(in.count.Load())
	if count == len(in.messages) {
		larger := make([]Message, max(2*count, 2))
		n := copy(larger, in.messages[in.first:])
		copy(larger[n:], in.messages[:in.first])
		in.messages, in.first = larger, 0
	}
	in.messages[(in.first+count)%len(in.messages)] = m
	in.count.Add(1)
}

// Pop removes the oldest message.
func (in *Inbox) Pop() (m Message, ok bool) {
	if in.Empty() {
		return m, false
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.Empty() {
		return m, false
	}
	m = in.messages[in.first]
	in.first = (in.first + 1) % len(in.messages)
	in.count.Add(-1)
	return m, true
}
