package engine

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// deferWrites has the source defer the writes to some files until resume is called.
func (h *harness) deferWrites(files ...*File) (resume func()) {
	var resumed atomic.Bool
	deferred := map[vfs.File]bool{}
	for _, f := range files {
		deferred[f.source] = true
	}
	h.spy.on(func(e event) error {
		if isWrite(e) && deferred[e.file] && !resumed.Load() {
			return fmt.Errorf("no room: %w", vfs.ErrLater)
		}
		return nil
	})
	return func() { resumed.Store(true) }
}

func TestDeferredFilesHoldNoPoolAndNoWorker(t *testing.T) {
	const poolBytes, chunkBytes = miB, 128 * kiB
	h := newHarness(t, Config{PoolBytes: poolBytes, ChunkBytes: chunkBytes, Workers: 2})
	files := make([]*File, 12)
	for i := range files {
		files[i] = h.create(fmt.Sprint(i))
	}
	resume, data := h.deferWrites(files...), testenv.Bytes(1, 2*miB)
	var finishes []func() error
	for _, f := range files {
		finishes = append(finishes, h.blocked("a deferred writer", func() error {
			// The overlap makes chunks wait for one another too.
			if err := f.WriteAt(filled(0xff, 2*chunkBytes), 0); err != nil {
				return err
			}
			return f.WriteAt(data, 0)
		}))
	}
	h.eventually("the pool is free", func() bool { s := h.Stats(); return s.DeferredFiles == 12 && s.Pool.UsedBytes == 0 })
	heapBytes := int64(0)
	for _, file := range h.Waiting() {
		if heapBytes += file.Bytes; file.Reason == "" {
			t.Errorf("no reason for %+v", file)
		}
	}
	if heapBytes == 0 || heapBytes > poolBytes+12*chunkBytes {
		t.Errorf("%d bytes wait", heapBytes)
	}

	other := h.create("other")
	h.must(other.WriteAt(data, 0))
	h.must(other.Close())
	h.wantStored("other", data)

	resume()
	for i, finish := range finishes {
		h.must(finish())
		h.must(files[i].Close())
		h.wantStored(fmt.Sprint(i), data)
	}
	h.eventually("nothing is deferred", func() bool { s := h.Stats(); return s.DeferredFiles+s.QueuedChunks == 0 })
}

func TestRenameWaitsOnlyForWhatLiesBeneath(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("mine/deep/empty", nil)
	h.store("theirs/empty", nil)
	mine, theirs := h.create("mine/deep/f"), h.create("theirs/f")
	resume := h.deferWrites(theirs)
	defer resume()
	h.must(mine.WriteAt([]byte("mine"), 0))
	h.must(theirs.WriteAt([]byte("theirs"), 0))

	h.must(h.Rename(t.Context(), me, h.Root(), "mine", h.Root(), "done", vfs.Replace))
	h.wantStored("done/deep/f", []byte("mine"))

	ctx, cancel := context.WithCancel(t.Context())
	finish := h.blocked("the rename of a deferred file's directory", func() error {
		return h.Rename(ctx, me, h.Root(), "theirs", h.Root(), "late", vfs.Replace)
	})
	cancel()
	h.wantErr("a rename that is called off", finish(), context.Canceled)
	resume()
	h.must(theirs.Close())
	h.wantStored("theirs/f", []byte("theirs"))
}

func TestAKilledWriterIsReportedUnlessTheFileIsEmptied(t *testing.T) {
	h := newHarness(t, Config{})
	for name, want := range map[string]vfs.Outcome{"left": vfs.Killed, "emptied": vfs.Complete} {
		f := h.create(name)
		if f.SetKilled(true); name == "emptied" {
			_, err := f.Truncate(0)
			h.must(err)
		}
		if h.must(f.Close()); h.spy.lastOutcome() != want {
			t.Errorf("%s: closed with outcome %d", name, h.spy.lastOutcome())
		}
	}
}
