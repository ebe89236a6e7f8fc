package engine

import (
	"bytes"
	"cmp"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/mount/dirfs"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	kiB = 1 << 10
	miB = 1 << 20
	// patience is how long a test waits for what must happen.
	patience = time.Minute
	// moment is how long a test watches for what must not.
	moment = 30 * time.Millisecond
)

var me = vfs.Cred{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}

// event is a call that has reached the source.
type event struct {
	op     string
	offset int64
	batch  vfs.Batch
	file   *spiedFile
}

// spy is a source whose calls a test can watch, delay and fail. Its files are
// not lockers.
type spy struct {
	vfs.FS
	t *testing.T

	mu       sync.Mutex
	hook     func(event) error
	counts   map[string]int
	outcomes []vfs.Outcome
}

func (s *spy) on(hook func(event) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hook = hook
}

func (s *spy) see(e event) error {
	s.mu.Lock()
	s.counts[e.op]++
	hook := s.hook
	s.mu.Unlock()
	if hook == nil {
		return nil
	}
	return hook(e)
}

func (s *spy) count(op string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counts[op]
}

func (s *spy) lastOutcome() vfs.Outcome {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.outcomes[len(s.outcomes)-1]
}

// failAll fails every call of one kind.
func (s *spy) failAll(op string, err error) {
	s.on(func(e event) error {
		if e.op == op {
			return err
		}
		return nil
	})
}

// hold stops the calls that match until release is called.
func (s *spy) hold(matches func(event) bool) (release func()) {
	gate := make(chan struct{})
	s.on(func(e event) error {
		if matches(e) {
			<-gate
		}
		return nil
	})
	release = sync.OnceFunc(func() { close(gate) })
	s.t.Cleanup(release)
	return release
}

func isWrite(e event) bool { return e.op == "write" }

func (s *spy) GetAttr(who vfs.Cred, h vfs.Handle) (vfs.Attr, error) {
	attr, err := s.FS.GetAttr(who, h)
	return attr, cmp.Or(err, s.see(event{op: "answered getattr"}))
}

func (s *spy) Lookup(who vfs.Cred, dir vfs.Handle, name string) (vfs.Entry, error) {
	entry, err := s.FS.Lookup(who, dir, name)
	return entry, cmp.Or(err, s.see(event{op: "answered lookup"}))
}

func (s *spy) Create(who vfs.Cred, dir vfs.Handle, name string, perm uint32, access vfs.Access) (vfs.File, vfs.Entry, error) {
	file, entry, err := s.FS.Create(who, dir, name, perm, access)
	return &spiedFile{File: file, spy: s}, entry, err
}

func (s *spy) Open(who vfs.Cred, h vfs.Handle, access vfs.Access) (vfs.File, vfs.Attr, error) {
	file, attr, err := s.FS.Open(who, h, access)
	return &spiedFile{File: file, spy: s}, attr, err
}

type spiedFile struct {
	vfs.File
	spy *spy
	// inUse is shared by each call, so that Close can tell if it cuts one off.
	inUse sync.RWMutex
}

func (f *spiedFile) call(e event, do func() error) error {
	if !f.inUse.TryRLock() {
		f.spy.t.Errorf("%s through a closed file", e.op)
		return os.ErrClosed
	}
	defer f.inUse.RUnlock()
	e.file = f
	if err := f.spy.see(e); err != nil {
		return err
	}
	return do()
}

func (f *spiedFile) Write(batch vfs.Batch) (attr vfs.Attr, err error) {
	err = f.call(event{op: "write", offset: batch.Runs[0].Offset, batch: batch}, func() error {
		if err := batch.Verify(); err != nil {
			f.spy.t.Errorf("the engine sent a bad batch: %v", err)
		}
		attr, err = f.File.Write(batch)
		return err
	})
	return attr, err
}

func (f *spiedFile) Read(into []byte, offset int64) (got int, err error) {
	err = f.call(event{op: "read", offset: offset}, func() error {
		got, err = f.File.Read(into, offset)
		return err
	})
	return got, err
}

func (f *spiedFile) Sync() error { return f.call(event{op: "sync"}, f.File.Sync) }

func (f *spiedFile) Close(outcome vfs.Outcome) error {
	if !f.inUse.TryLock() {
		f.spy.t.Error("a file was closed while in use, or twice")
	}
	f.spy.mu.Lock()
	f.spy.outcomes = append(f.spy.outcomes, outcome)
	f.spy.mu.Unlock()
	return f.File.Close(outcome)
}

// harness is an engine on a spied directory. A test that the sweeper must not
// overtake runs under synctest, where time passes only while all wait.
type harness struct {
	*Engine
	t   *testing.T
	spy *spy
	dir string
}

func newHarness(t *testing.T, config Config) *harness {
	h := &harness{t: t, dir: testenv.TmpfsDir(t)}
	tree, err := dirfs.Open(h.dir)
	h.must(err)
	h.spy = &spy{FS: tree, t: t, counts: map[string]int{}}
	h.Engine = newEngine(t, h.spy, config)
	t.Cleanup(func() { h.spy.on(nil) })
	return h
}

// newSharedHarness is a harness in which any user may make files.
func newSharedHarness(t *testing.T) *harness {
	testenv.Root(t)
	h := newHarness(t, Config{})
	h.must(os.Chmod(h.dir, 0o777))
	return h
}

// newEngine starts an engine that must end the test with an empty pool.
func newEngine(t testing.TB, source vfs.FS, config Config) *Engine {
	e, err := New(source, Config{
		PoolBytes:  cmp.Or(config.PoolBytes, 4*miB),
		ChunkBytes: cmp.Or(config.ChunkBytes, 256*kiB),
		Workers:    cmp.Or(config.Workers, 4),
		Logger:     slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := e.Close(); err != nil && !errors.Is(err, ErrClosed) {
			t.Errorf("close the engine: %v", err)
		}
		if len(e.inodes) > 0 || e.fillingBytes != 0 || e.aheadBytes != 0 || len(e.streams) > 0 {
			t.Errorf("left behind: %d inodes, %d bytes filling, %d ahead", len(e.inodes), e.fillingBytes, e.aheadBytes)
		}
	})
	return e
}

func (h *harness) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func (h *harness) wantErr(what string, err, want error) {
	h.t.Helper()
	if !errors.Is(err, want) {
		h.t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func (h *harness) resolve(path string) vfs.Entry {
	h.t.Helper()
	entry, err := h.Resolve(me, path)
	h.must(err)
	return entry
}

func (h *harness) create(path string) *File {
	h.t.Helper()
	f, _, err := h.Create(me, h.resolve(filepath.Dir(path)).Handle, filepath.Base(path), 0o644, vfs.Read|vfs.Write)
	h.must(err)
	return f
}

func (h *harness) open(path string, access vfs.Access) *File {
	h.t.Helper()
	f, _, err := h.Open(me, h.resolve(path).Handle, access)
	h.must(err)
	return f
}

// store changes a file behind the engine's back, as another node would.
func (h *harness) store(path string, data []byte) {
	h.t.Helper()
	h.must(os.MkdirAll(filepath.Dir(filepath.Join(h.dir, path)), 0o755))
	h.must(os.WriteFile(filepath.Join(h.dir, path), data, 0o644))
}

func (h *harness) stored(path string) []byte {
	h.t.Helper()
	data, err := os.ReadFile(filepath.Join(h.dir, path))
	h.must(err)
	return data
}

func (h *harness) wantStored(path string, want []byte) {
	h.t.Helper()
	h.wantBytes("stored "+path, h.stored(path), want)
}

func (h *harness) wantRead(f *File, offset int64, length int, want []byte) {
	h.t.Helper()
	into := slices.Repeat([]byte{0xee}, length)
	got, err := f.ReadAt(into, offset)
	h.must(err)
	h.wantBytes("read", into[:got], want)
}

func (h *harness) wantBytes(what string, got, want []byte) {
	h.t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	h.t.Fatalf("%s: got %d bytes, want %d; they differ from byte %d", what, len(got), len(want), at)
}

func (h *harness) eventually(what string, holds func() bool) {
	h.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			h.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// blocked starts call, and checks that it does not end until finish is called.
func (h *harness) blocked(what string, call func() error) (finish func() error) {
	h.t.Helper()
	done := make(chan error, 1)
	go func() { done <- call() }()
	select {
	case err := <-done:
		h.t.Fatalf("%s did not wait, and gave %v", what, err)
	case <-time.After(moment):
	}
	return func() error {
		h.t.Helper()
		select {
		case err := <-done:
			return err
		case <-time.After(patience):
			h.t.Fatalf("%s never ended", what)
			return nil
		}
	}
}

func filled(value byte, length int) []byte { return slices.Repeat([]byte{value}, length) }
