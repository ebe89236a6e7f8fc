// Package bufpool lends page-aligned buffers from one bounded, off-heap arena.
//
// Sizes are rounded up to a power of two. A large free buffer is halved to make
// small ones, and halves are joined again when both are free, so no size is
// starved by what another used earlier.
//
// A buffer has one owner, from Get until Put. Its contents start undefined.
package bufpool

import (
	"context"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/crfs/crfs/internal/sys/offheap"
)

const pageBytes, hugeBytes = 4096, offheap.HugePageBytes

// Pool is safe for concurrent use.
type Pool struct {
	arena     *offheap.Mapping
	populated []atomic.Bool // by huge page

	mu      sync.Mutex
	free    [][]int // first pages of free buffers, by order; the warmest last
	lent    []uint8 // by first page: order + 1 of a lent buffer, else 0
	waiters []*waiter
	stats   Stats
}

type waiter struct {
	order int
	page  chan int
}

// Stats describes a pool's use.
type Stats struct {
	SizeBytes int64  `json:"size_bytes" help:"Size of the buffer pool."`
	UsedBytes int64  `json:"used_bytes" help:"Bytes lent out."`
	PeakBytes int64  `json:"peak_bytes" help:"Most bytes ever lent out at once."`
	Waits     uint64 `json:"waits_total" help:"Times a caller waited for a buffer."`
}

// New returns a pool of at most sizeBytes whose buffers reach maxBufferBytes.
func New(sizeBytes, maxBufferBytes int) (*Pool, error) {
	top := orderOf(maxBufferBytes)
	count := sizeBytes / (pageBytes << top)
	if maxBufferBytes < 1 || count < 1 {
		return nil, fmt.Errorf("a pool of %d bytes cannot hold a buffer of %d", sizeBytes, pageBytes<<top)
	}
	arena, err := offheap.Alloc("pool", count*pageBytes<<top)
	if err != nil {
		return nil, err
	}
	p := &Pool{arena: arena, free: make([][]int, top+1), lent: make([]uint8, count<<top)}
	p.populated = make([]atomic.Bool, len(arena.Bytes())/hugeBytes+1)
	p.stats.SizeBytes = int64(len(arena.Bytes()))
	for i := count - 1; i >= 0; i-- {
		p.free[top] = append(p.free[top], i<<top)
	}
	return p, nil
}

// orderOf returns log2 of the pages in the buffer that holds sizeBytes.
func orderOf(sizeBytes int) int { return bits.Len(uint(max(sizeBytes-1, 0) / pageBytes)) }

// Get returns a buffer of sizeBytes, with the capacity of its rounded size. It
// waits, first come first served, until one is free or ctx ends.
func (p *Pool) Get(ctx context.Context, sizeBytes int) ([]byte, error) {
	order := orderOf(sizeBytes)
	if order >= len(p.free) {
		return nil, fmt.Errorf("a buffer of %d bytes passes the pool's limit of %d", sizeBytes, pageBytes<<(len(p.free)-1))
	}
	p.mu.Lock()
	if page, ok := p.takeUnlessQueued(order); ok {
		p.mu.Unlock()
		return p.buffer(page, order)[:sizeBytes], nil
	}
	w := &waiter{order: order, page: make(chan int, 1)}
	p.waiters = append(p.waiters, w)
	p.stats.Waits++
	p.mu.Unlock()

	select {
	case page := <-w.page:
		return p.buffer(page, order)[:sizeBytes], nil
	case <-ctx.Done():
		p.abandon(w)
		return nil, context.Cause(ctx)
	}
}

// TryGet is Get without the wait: it returns nil instead.
func (p *Pool) TryGet(sizeBytes int) []byte {
	order := orderOf(sizeBytes)
	p.mu.Lock()
	page, ok := p.takeUnlessQueued(order)
	p.mu.Unlock() // a buffer's first use faults its pages in
	if !ok {
		return nil
	}
	return p.buffer(page, order)[:sizeBytes]
}

// Put takes back a buffer, which may have been resliced from its start. It
// panics if the buffer is not on loan from this pool.
func (p *Pool) Put(buffer []byte) {
	offset := offheap.Address(buffer) - offheap.Address(p.arena.Bytes())
	page := int(offset / pageBytes)
	p.mu.Lock()
	defer p.mu.Unlock()
	if offset%pageBytes != 0 || page >= len(p.lent) || p.lent[page] == 0 {
		panic("bufpool: Put of a buffer that is not on loan")
	}
	p.release(page)
	p.serveWaiters()
}

// Stats returns the pool's use.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

// Close unmaps the pool. With buffers on loan it fails, and leaves them mapped.
func (p *Pool) Close() error {
	if used := p.Stats().UsedBytes; used > 0 {
		return fmt.Errorf("close the buffer pool: %d bytes are still on loan", used)
	}
	return p.arena.Close()
}

func (p *Pool) buffer(page, order int) []byte {
	arena, start, end := p.arena.Bytes(), page*pageBytes, (page+1<<order)*pageBytes
	// A pool that lends only small buffers stays small.
	for i := start / hugeBytes; end-start >= hugeBytes/2 && i*hugeBytes < end; i++ {
		if !p.populated[i].Swap(true) {
			_ = offheap.Populate(arena[i*hugeBytes : min((i+1)*hugeBytes, len(arena))]) // else pages come as they are touched
		}
	}
	return arena[start:end:end]
}

func (p *Pool) takeUnlessQueued(order int) (page int, ok bool) {
	if len(p.waiters) > 0 {
		return 0, false
	}
	return p.take(order)
}

func (p *Pool) take(order int) (page int, ok bool) {
	for from := order; from < len(p.free); from++ {
		last := len(p.free[from]) - 1
		if last < 0 {
			continue
		}
		page, p.free[from] = p.free[from][last], p.free[from][:last]
		for half := from - 1; half >= order; half-- {
			p.free[half] = append(p.free[half], page+1<<half)
		}
		p.lent[page] = uint8(order + 1)
		p.stats.UsedBytes += pageBytes << order
		p.stats.PeakBytes = max(p.stats.PeakBytes, p.stats.UsedBytes)
		return page, true
	}
	return 0, false
}

func (p *Pool) release(page int) {
	order := int(p.lent[page] - 1)
	p.lent[page] = 0
	p.stats.UsedBytes -= pageBytes << order
	for ; order < len(p.free)-1; order++ {
		at := slices.Index(p.free[order], page^(1<<order))
		if at < 0 {
			break
		}
		p.free[order] = slices.Delete(p.free[order], at, at+1)
		page &^= 1 << order
	}
	p.free[order] = append(p.free[order], page)
}

func (p *Pool) serveWaiters() {
	for len(p.waiters) > 0 {
		page, ok := p.take(p.waiters[0].order)
		if !ok {
			return
		}
		p.waiters[0].page <- page
		p.waiters = p.waiters[1:]
	}
}

func (p *Pool) abandon(w *waiter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if at := slices.Index(p.waiters, w); at >= 0 {
		p.waiters = slices.Delete(p.waiters, at, at+1)
	} else {
		p.release(<-w.page)
	}
	p.serveWaiters()
}
