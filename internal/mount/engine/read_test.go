package engine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

func TestReadsSeeBufferedWrites(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.create("f")
	reader := h.open("f", vfs.Read)
	h.must(f.WriteAt([]byte("tail"), 1<<30))
	h.wantRead(reader, 100, 8, make([]byte, 8))
	h.must(f.WriteAt([]byte("head"), 0))
	h.wantRead(reader, 0, 6, []byte("head\x00\x00"))
	h.wantRead(f, 1<<30, 100, []byte("tail"))
}

func TestAReadBetweenBufferedWritesDoesNotWaitForThem(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("f", []byte("stored"))
	f := h.open("f", vfs.Read|vfs.Write)
	release := h.spy.hold(isWrite)
	h.must(f.WriteAt([]byte("S"), 0))
	h.must(f.WriteAt([]byte("tail"), 100))
	h.wantRead(f, 1, 99, append([]byte("tored"), filled(0, 94)...))
	h.wantRead(f, 104, 1, nil)
	finish := h.blocked("a read of a buffered byte", func() error { return errorOf(f.ReadAt(make([]byte, 2), 99)) })
	release()
	h.must(finish())
}

func TestAReadThatPassesWritesNeverTakesATruncationForAHole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHarness(t, Config{})
		h.store("f", []byte("stored"))
		f := h.open("f", vfs.Read|vfs.Write)
		release := h.spy.hold(func(e event) bool { return e.op == "read" })
		h.must(f.WriteAt([]byte("tail"), 100))
		got := make([]byte, 6)
		read := h.blocked("the read", func() error { return errorOf(f.ReadAt(got, 0)) })
		truncate := h.blocked("the truncation", func() error { return errorOf(f.Truncate(0)) })
		release()
		h.must(errors.Join(read(), truncate()))
		h.wantBytes("read", got, []byte("stored"))
	})
}

func errorOf[T int | vfs.Attr](_ T, err error) error { return err }

func TestSequentialReadsComeFromReadAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, step := range []int{4 * kiB, 47008, 256 * kiB} {
			h := newHarness(t, Config{})
			want := testenv.Bytes(1, 6*miB+17)
			h.store("f", want)
			f := h.open("f", vfs.Read)
			for at := 0; at < len(want); at += step {
				h.wantRead(f, int64(at), step, want[at:min(at+step, len(want))])
			}
			stats := h.Stats()
			if stats.ReadAheadHitBytes < 5*miB || stats.ReadAheadBytes > 7*miB || h.spy.count("read") > 60 {
				t.Errorf("reads of %d bytes: %d reached the source, %+v", step, h.spy.count("read"), stats)
			}
		}
	})
}

func TestReadsOutOfOrderKeepTheirReadAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const step = 128 * kiB
		h := newHarness(t, Config{PoolBytes: 16 * miB})
		want := testenv.Bytes(1, 64*step)
		h.store("f", want)
		f := h.open("f", vfs.Read)
		for i := range 64 {
			if i > 1 {
				i ^= 1
			}
			h.wantRead(f, int64(i*step), step, want[i*step:(i+1)*step])
		}
		if stats := h.Stats(); stats.ReadAheadHitBytes < 56*step || stats.ReadAheadBytes > 72*step {
			t.Errorf("%+v", stats)
		}
	})
}

func TestScatteredReadsFetchNothingExtra(t *testing.T) {
	h := newHarness(t, Config{})
	want := testenv.Bytes(1, 4*miB)
	h.store("f", want)
	f := h.open("f", vfs.Read)
	for at := len(want) - 32*kiB; at > 0; at -= 96 * kiB {
		h.wantRead(f, int64(at), 32*kiB, want[at:at+32*kiB])
	}
	if got := h.Stats().ReadAheadBytes; got > 0 {
		t.Errorf("%d bytes were read ahead", got)
	}
}

// streaming returns a reader at 64 KiB into a file of 'a's, with read-ahead.
func (h *harness) streaming(path string) *File {
	h.store(path, filled('a', 2*miB))
	f := h.open(path, vfs.Read|vfs.Write)
	h.wantRead(f, 0, 64*kiB, filled('a', 64*kiB))
	h.eventually("read-ahead has arrived", func() bool {
		f.inode.mu.Lock()
		defer f.inode.mu.Unlock()
		return f.calls == 0
	})
	return f
}

func TestReadAheadIsDroppedWhenItMayBeStale(t *testing.T) {
	changeElsewhere := func(h *harness) { h.store("f", filled('b', 2*miB)) }
	for name, cause := range map[string]func(h *harness, f *File){
		"write": func(h *harness, f *File) { h.must(f.WriteAt([]byte("bb"), 64*kiB)) },
		"open":  func(h *harness, _ *File) { changeElsewhere(h); h.open("f", vfs.Read) },
		"lock":  func(h *harness, f *File) { changeElsewhere(h); h.must(f.SetLock(wholeFile(vfs.Shared, 1))) },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, Config{})
			f := h.streaming("f")
			if h.Stats().ReadAheadBytes == 0 {
				t.Fatal("nothing was read ahead")
			}
			cause(h, f)
			h.wantRead(f, 64*kiB, 2, []byte("bb"))
		})
	}
}

func TestTruncateDropsReadAhead(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.streaming("f")
	_, err := f.Truncate(64*kiB + 1)
	h.must(err)
	h.wantRead(f, 64*kiB, 2, []byte("a"))
}

func TestEndOfFileIsNeverCached(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("f", filled('a', 100*kiB))
	f := h.open("f", vfs.Read)
	h.wantRead(f, 0, 64*kiB, filled('a', 64*kiB))
	h.eventually("read-ahead has met the end", func() bool { return h.Stats().ReadAheadBytes > 0 })
	h.must(os.Truncate(filepath.Join(h.dir, "f"), 200*kiB))
	h.wantRead(f, 64*kiB, 64*kiB, append(filled('a', 36*kiB), filled(0, 28*kiB)...))
}

func TestOnlyTheDamagedBytesFailToRead(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("f", filled('a', miB))
	h.spy.on(func(e event) error {
		if e.op == "read" && e.offset >= 128*kiB {
			return vfs.ErrChecksum
		}
		return nil
	})
	f := h.open("f", vfs.Read)
	h.wantRead(f, 0, 128*kiB, filled('a', 128*kiB))
	if _, err := f.ReadAt(make([]byte, 10), 128*kiB); vfs.Errno(err) != syscall.EIO {
		t.Errorf("got %v, want EIO", err)
	}
}

func TestReadAheadGivesWayToWriters(t *testing.T) {
	h := newHarness(t, Config{PoolBytes: miB})
	for i := range 4 {
		h.streaming(fmt.Sprint(i))
	}
	if used := h.Stats().Pool.UsedBytes; used > miB/2 {
		t.Errorf("read-ahead holds %d bytes of a pool of 1 MiB", used)
	}
	h.spy.hold(isWrite)
	h.must(h.create("f").WriteAt(filled('x', miB), 0))
}

func TestUnreadReadAheadGoesBackToThePool(t *testing.T) {
	t.Parallel()
	h := newHarness(t, Config{})
	h.streaming("f")
	h.eventually("the pool is free", func() bool { return h.Stats().Pool.UsedBytes == 0 })
}
