package medium

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
)

const testBytes = 2 << 20

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, path string, options Options) *Device {
	t.Helper()
	d, err := Open(path, options)
	check(t, err)
	t.Cleanup(func() { _ = d.Close() }) // most tests close it sooner
	return d
}

// exercise checks the contract on the medium at path, and returns its Info.
func exercise(t *testing.T, path string) Info {
	d, rng := open(t, path, Options{SizeBytes: testBytes}), testenv.Rand(t)
	info, want := d.Info(), testenv.Bytes(0, testBytes)
	check(t, d.WriteAt(want, 0))
	aligned, err := offheap.Alloc("test", testBytes)
	check(t, err)
	defer func() { check(t, aligned.Close()) }()
	buffer := func() []byte {
		lengths := []int{0, 1, 63, 64, 4095, 4096, 4097, bounceBytes, bounceBytes + 1, 2*bounceBytes + 5000}
		return aligned.Bytes()[rng.IntN(2)*3:][:lengths[rng.IntN(len(lengths))]]
	}
	for step := range 60 {
		p := buffer()
		copy(p, testenv.Bytes(uint64(step+1), len(p)))
		units := info.Units(rng.Int64N(testBytes/2)&^(info.Align-1), int64(len(p)))
		check(t, d.WriteAt(p, units.Offset))
		clear(want[units.Offset:units.End()])
		copy(want[units.Offset:], p)

		p, offset := buffer(), units.Offset+rng.Int64N(2)*77
		check(t, d.ReadAt(p, offset))
		if !bytes.HasPrefix(want[offset:], p) {
			t.Fatalf("step %d: wrong bytes in %d at %d", step, len(p), offset)
		}
	}
	if memory := d.Memory(); memory != nil {
		if mapping, _ := offheap.Find(memory); mapping == nil {
			t.Error("the memory was not adopted")
		}
		copy(want[101:], "stored")
		check(t, errors.Join(offheap.Guard(func() { copy(memory[101:], "stored") }), d.WriteBack(101, 6)))
	}
	if d.WriteAt([]byte{1}, 1) == nil || d.WriteAt([]byte{1}, info.SizeBytes) == nil || d.ReadAt([]byte{1}, -1) == nil {
		t.Error("a misplaced transfer succeeded")
	}
	for _, options := range []Options{{}, {ReadOnly: true}} {
		if _, err := Open(path, options); !errors.Is(err, ErrInUse) {
			t.Errorf("a second Open gave %v", err)
		}
	}
	check(t, errors.Join(d.Fence(), d.Close()))

	d, got := open(t, path, Options{ReadOnly: true}), make([]byte, testBytes)
	check(t, d.ReadAt(got, 0))
	if !bytes.Equal(got, want) {
		t.Error("other bytes came back after reopening")
	}
	if err := d.WriteAt(got, 0); !errors.Is(err, syscall.EROFS) {
		t.Errorf("a write to a read-only medium gave %v", err)
	}
	check(t, d.Close())
	return info
}

func TestFile(t *testing.T) {
	path := filepath.Join(testenv.Dir(t), "store")
	info := exercise(t, path)
	var stat syscall.Stat_t
	check(t, syscall.Stat(path, &stat))
	if !info.Created || info.Unreserved || stat.Mode&0o777 != 0o600 || stat.Blocks*512 < testBytes {
		t.Errorf("got %+v with mode %o and %d blocks", info, stat.Mode, stat.Blocks)
	}
	if again := open(t, path, Options{SizeBytes: 2 * testBytes}).Info(); again.Created || again.SizeBytes != testBytes {
		t.Errorf("reopened as %+v", again)
	}
}

func TestTmpfs(t *testing.T) {
	info := exercise(t, filepath.Join(testenv.TmpfsDir(t), "store"))
	if info.Kind != Tmpfs || info.Survives != survivesCrash || info.Persistent || !info.Registrable {
		t.Errorf("got %+v", info)
	}
}

func TestBadInputGetsOneLineAndChangesNothing(t *testing.T) {
	for _, dir := range []string{testenv.Dir(t), testenv.TmpfsDir(t)} {
		note := filepath.Join(dir, "note")
		check(t, os.WriteFile(note, []byte("mine"), 0o644))
		link := filepath.Join(t.TempDir(), "link")
		check(t, os.Symlink(dir+"/store", link))
		for _, c := range []struct {
			path      string
			sizeBytes int64
			want      string
		}{
			{dir + "/store", 0, "--size"},
			{dir + "/store", 1 << 60, "does not fit"},
			{dir + "/store", 100, "too small"},
			{dir + "/store", -1, "too small"},
			{dir + "/missing/store", testBytes, "create the directory"},
			{link, testBytes, "does not exist"},
			{dir, testBytes, "cannot hold a store"},
			{note, testBytes, "not a crfs store"},
		} {
			_, err := Open(c.path, Options{SizeBytes: c.sizeBytes})
			if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "\n") {
				t.Errorf("Open(%s, %d) = %v, want one line with %q", c.path, c.sizeBytes, err, c.want)
			}
			if c.sizeBytes == 0 && !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%v is not ErrNotExist", err)
			}
		}
		entries, _ := os.ReadDir(dir)
		if text, _ := os.ReadFile(note); len(entries) != 1 || string(text) != "mine" {
			t.Errorf("left %v and %q", entries, text)
		}
	}
}

func TestAFaultIsAnErrorThatSticks(t *testing.T) {
	for _, length := range []int{100, streamFromBytes} {
		path := filepath.Join(testenv.TmpfsDir(t), "store")
		d, p := open(t, path, Options{SizeBytes: testBytes}), make([]byte, length)
		check(t, os.Truncate(path, testBytes/2))
		if err := d.ReadAt(p, testBytes/2); !errors.Is(err, offheap.ErrFault) {
			t.Fatalf("read: %v", err)
		}
		check(t, d.WriteAt(p, 0))
		for _, err := range []error{d.WriteAt(p, testBytes/2), d.WriteAt(p, 0), d.Fence()} {
			if !errors.Is(err, offheap.ErrFault) {
				t.Fatalf("after a fault: %v", err)
			}
		}
		check(t, d.ReadAt(p, 0))
	}
}

func TestFencesShareSyncsThatCoverTheirWrites(t *testing.T) {
	const writers = 16
	var g *groupSync
	var syncs, durable atomic.Uint64
	var allWrote, allDone sync.WaitGroup
	allWrote.Add(writers)
	g = newGroupSync(func() error {
		covered := g.writes.Load()
		allWrote.Wait()
		syncs.Add(1)
		durable.Store(covered)
		return nil
	})
	for range writers {
		allDone.Go(func() {
			mine := g.writes.Add(1)
			allWrote.Done()
			if err := g.wait(); err != nil || durable.Load() < mine {
				t.Errorf("write %d was fenced with %d durable: %v", mine, durable.Load(), err)
			}
		})
	}
	allDone.Wait()
	before := syncs.Load()
	check(t, g.wait())
	if before > 2 || syncs.Load() != before {
		t.Errorf("%d syncs for %d writers, and %d after a fence with nothing dirty", before, writers, syncs.Load())
	}
}

func TestAFailedSyncIsNeverRetried(t *testing.T) {
	results := []error{syscall.EIO, nil}
	g := newGroupSync(func() (err error) {
		err, results = results[0], results[1:]
		return err
	})
	for range 2 {
		g.wrote()
		if err := g.wait(); !errors.Is(err, syscall.EIO) {
			t.Fatalf("got %v", err)
		}
	}
}
