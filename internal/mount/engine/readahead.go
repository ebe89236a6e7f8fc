package engine

import (
	"math"
	"slices"
	"sync/atomic"

	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	minStreakBytes = 16 << 10 // of sequential reading, before any read-ahead
	minBlockBytes  = 128 << 10
	maxBlockBytes  = 1 << 20
	aheadPerStreak = 4 // the window is this many times what has been read
)

// window is one open's read-ahead.
type window struct {
	stream    vfs.Stream // of the blocks, if the file is spread over servers
	blocks    []*block   // contiguous, in order
	next      int64      // where a sequential reader goes on
	streak    int64      // bytes read sequentially
	fileBytes int64      // the size at open
	idle      int        // in sweeps
}

// block is a stretch of a file that has been asked for ahead of time.
type block struct {
	span
	buffer  []byte
	unread  int64
	users   atomic.Int32 // the window, the fetch and each loan
	fetched chan struct{}
	data    []byte // once fetched: what the source gave, if anything
}

func (e *Engine) maxBlockBytes() int { return min(maxBlockBytes, e.config.ChunkBytes) }

// advanceWindow notes a read, appends the blocks that hold any of it to found,
// and asks for more if reading is sequential.
func (f *File) advanceWindow(want span, found []*block) []*block {
	w := &f.window
	// How far out of order a sequential reader may be. The kernel is, when it reads
	// ahead for a mapping, and so are ranks that share a file's pages.
	held, reorderBytes := w.span(), int64(max(4<<20, f.inode.engine.config.PoolBytes/4))
	switch {
	case want.start == w.next || held.overlaps(want):
		w.streak += want.end - want.start
		w.next = max(w.next, want.end)
	case !held.empty() && want.end <= held.start && want.end+reorderBytes >= held.start:
		return found
	case !held.empty() && want.start >= held.end && want.start-held.end < min(reorderBytes, w.streak):
		w.next = max(w.next, held.end) // it has run ahead of the others
	default:
		f.dropWindow()
		w.streak, w.next = 0, want.end
	}
	w.idle = 0

	for _, b := range w.blocks {
		if b.overlaps(want) {
			b.users.Add(1)
			b.unread -= min(b.end, want.end) - max(b.start, want.start)
			found = append(found, b)
		}
	}
	spent := 0
	for spent < len(w.blocks) && (w.blocks[spent].unread <= 0 || w.blocks[spent].end+reorderBytes <= want.start) {
		spent++
	}
	f.dropBlocks(spent)
	if w.streak >= minStreakBytes && len(f.inode.chunks) == 0 {
		f.extendWindow()
	}
	return found
}

// age does not count the time for which the reader may be waiting for a slow source.
func (w *window) age() {
	if len(w.blocks) > 0 && !slices.ContainsFunc(w.blocks, func(b *block) bool { return !chans.Closed(b.fetched) }) {
		w.idle++
	}
}

func (w *window) span() span {
	if len(w.blocks) == 0 {
		return span{}
	}
	return span{w.blocks[0].start, w.blocks[len(w.blocks)-1].end}
}

func (f *File) extendWindow() {
	w, e := &f.window, f.inode.engine
	largest, servers := int64(e.maxBlockBytes()), f.servers()
	fileBytes := min(max(w.fileBytes, f.inode.size), math.MaxInt64-largest)
	goal := w.next + min(aheadPerStreak*w.streak, largest*int64(f.workers()), fileBytes-w.next)
	blockBytes := floorPowerOfTwo(int(min(max(w.streak, minBlockBytes), largest)))
	for start := max(w.next, w.span().end); start < goal; start += int64(blockBytes) {
		buffer := e.aheadBuffer(f, blockBytes, servers)
		if buffer == nil {
			return
		}
		b := &block{span: span{start, start + int64(blockBytes)}, buffer: buffer, unread: int64(blockBytes), fetched: make(chan struct{})}
		b.users.Store(2)
		if len(w.blocks) == 0 {
			f.inode.streams++
		}
		if w.stream == nil && servers > 0 {
			w.stream = f.striped.Stream()
		}
		w.blocks = append(w.blocks, b)
		f.calls++
		go f.fetch(b, w.stream)
	}
}

// aheadBuffer returns a buffer if one is free and within the open's fair share.
func (e *Engine) aheadBuffer(f *File, sizeBytes, servers int) []byte {
	e.mu.Lock()
	defer e.mu.Unlock()
	budget, held := e.config.PoolBytes/2, f.window.span()
	if servers > 1 && e.writers.Load() == 0 {
		budget = e.config.PoolBytes / 8 * 7 // it takes a chunk or two for each server to keep them all busy
	}
	share := budget / max(len(e.streams), 1)
	if e.aheadBytes+sizeBytes > budget || int(held.end-held.start) >= share || e.poolWaiters.Load() > 0 {
		return nil
	}
	buffer := e.pool.TryGet(sizeBytes)
	if buffer != nil {
		e.aheadBytes += sizeBytes
		e.streams[f] = struct{}{}
		e.wakeSweeper()
	}
	return buffer
}

// fetch takes no slot for a stream, since one slow server would come to hold them all.
func (f *File) fetch(b *block, stream vfs.Stream) {
	e := f.inode.engine
	if stream != nil {
		e.fill(b, stream)
	} else {
		e.fetchSlots <- struct{}{}
		e.fill(b, f.deferrer)
		<-e.fetchSlots
	}
	close(b.fetched)
	e.releaseBlock(b)
	f.endCall()
}

func (e *Engine) fill(b *block, from vfs.Stream) {
	if stillWanted := b.users.Load() > 1; stillWanted {
		if got, err := from.TryRead(b.buffer, b.start); err == nil {
			b.data = b.buffer[:got]
			e.counters.aheadBytes.Add(uint64(got))
		}
	}
}

func (e *Engine) releaseBlock(b *block) {
	if b.users.Add(-1) > 0 {
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.aheadBytes -= len(b.buffer)
	e.pool.Put(b.buffer)
}

// dropBlocks lets go of the first count blocks of the window.
func (f *File) dropBlocks(count int) {
	if count == 0 {
		return
	}
	w, e := &f.window, f.inode.engine
	for _, b := range w.blocks[:count] {
		e.releaseBlock(b)
	}
	if w.blocks = slices.Delete(w.blocks, 0, count); len(w.blocks) == 0 {
		w.stream = nil
		f.inode.streams--
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.streams, f)
	}
}

// dropWindow also starts the streak over, so that a reader whose read-ahead
// keeps being thrown away asks for little.
func (f *File) dropWindow() {
	f.dropBlocks(len(f.window.blocks))
	f.window.streak = 0
}

func (n *inode) dropReadAhead() {
	if n.streams == 0 {
		return
	}
	for _, f := range n.opens {
		f.dropWindow()
	}
}
