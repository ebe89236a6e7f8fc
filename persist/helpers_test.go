package persist

import (
	"bytes"
	"errors"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/vfs"
)

var (
	root  = vfs.Cred{}
	alice = vfs.Cred{UID: 1000, GID: 1000}
	bob   = vfs.Cred{UID: 1001, GID: 1001}
)

// bench is a store under test, with helpers that take paths and fail the test.
type bench struct {
	Export
	t      testing.TB
	medium medium.Medium
	store  *Store
}

func newBench(t testing.TB, kind sim.Flavour, sizeBytes int64) *bench {
	t.Helper()
	return formatBench(t, newSim(t, kind, sizeBytes), FormatOptions{})
}

func newSim(t testing.TB, kind sim.Flavour, sizeBytes int64) *sim.Medium {
	m := sim.New(kind, sizeBytes)
	t.Cleanup(func() { _ = m.Close() })
	return m
}

func formatBench(t testing.TB, m medium.Medium, options FormatOptions) *bench {
	t.Helper()
	ok(t, Format(m, options))
	return openBench(t, m, Options{})
}

func openBench(t testing.TB, m medium.Medium, options Options) *bench {
	t.Helper()
	store, err := Open(m, options)
	ok(t, err)
	t.Cleanup(func() { _ = store.Close() }) // some tests make the medium fail
	export, err := store.Export("")
	ok(t, err)
	return &bench{Export: export, t: t, medium: m, store: store}
}

func (b *bench) sim() *sim.Medium { return b.medium.(*sim.Medium) }

// beforeFirst runs do once, before the next operation of a kind on a zone.
func (b *bench) beforeFirst(kind sim.Op, do func()) {
	var begun atomic.Bool
	b.sim().Inject(func(op sim.Op, offset, _ int64) error {
		if op == kind && offset >= b.store.zones.Bounds(0).Offset && !begun.Swap(true) {
			do()
		}
		return nil
	})
}

func (b *bench) reopen() *bench {
	b.t.Helper()
	ok(b.t, b.store.Close())
	return openBench(b.t, b.medium, Options{})
}

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// errorOf keeps only the error of a call.
func errorOf[T any](_ T, err error) error { return err }

func (b *bench) resolve(path string) (vfs.Entry, error) {
	entry, err := b.Lookup(root, b.Root(), ".")
	for name := range strings.SplitSeq(path, "/") {
		if err == nil && name != "" {
			entry, err = b.Lookup(root, entry.Handle, name)
		}
	}
	return entry, err
}

func (b *bench) at(path string) vfs.Handle {
	b.t.Helper()
	entry, err := b.resolve(path)
	ok(b.t, err)
	return entry.Handle
}

func (b *bench) split(path string) (vfs.Handle, string) {
	b.t.Helper()
	cut := strings.LastIndex(path, "/")
	return b.at(path[:max(cut, 0)]), path[cut+1:]
}

func (b *bench) mkdir(path string) vfs.Handle {
	b.t.Helper()
	dir, name := b.split(path)
	entry, err := b.Make(root, dir, name, vfs.Spec{Mode: syscall.S_IFDIR | 0o755})
	ok(b.t, err)
	return entry.Handle
}

func (b *bench) create(path string) File {
	b.t.Helper()
	dir, name := b.split(path)
	f, _, err := b.Create(root, dir, name, 0o644, vfs.Read|vfs.Write)
	ok(b.t, err)
	return f.(File)
}

func (b *bench) file(path string) File {
	b.t.Helper()
	f, err := b.Stateless(root, b.at(path), vfs.Read|vfs.Write)
	ok(b.t, err)
	return f
}

func write(f vfs.File, data []byte, offset int64) error {
	for len(data) > 0 {
		length := min(len(data), 1<<20)
		if _, err := f.Write(vfs.NewBatch(data[:length], offset)); err != nil {
			return err
		}
		data, offset = data[length:], offset+int64(length)
	}
	return nil
}

func (b *bench) put(path string, data []byte) {
	b.t.Helper()
	f := b.create(path)
	ok(b.t, write(f, data, 0))
	ok(b.t, f.Close(vfs.Complete))
}

func readAll(f File) ([]byte, error) {
	attr, err := f.Attr()
	if err != nil {
		return nil, err
	}
	data := make([]byte, attr.Size+1)
	length, err := f.Read(data, 0)
	return data[:length], err
}

func (b *bench) holds(path string, want []byte) {
	b.t.Helper()
	got, err := readAll(b.file(path))
	ok(b.t, err)
	if !bytes.Equal(got, want) {
		b.t.Fatalf("%s holds %d bytes that differ from the %d written", path, len(got), len(want))
	}
}

func (b *bench) rm(path string) {
	b.t.Helper()
	dir, name := b.split(path)
	ok(b.t, b.Unlink(root, dir, name))
}

// sound closes the store and checks it.
func (b *bench) sound() {
	b.t.Helper()
	ok(b.t, b.store.Close())
	report, err := Check(b.medium, false)
	ok(b.t, err)
	if len(report.Damage) > 0 {
		b.t.Fatalf("damage: %v", report.Damage)
	}
}

// idle waits for the metadata snapshot under way, if any.
func (s *Store) idle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.metaSnapshotting {
		s.metaSnapshotEnded.Wait()
	}
}

func (s *Store) snapshotNow() {
	s.idle()
	s.mu.Lock()
	s.startMetaSnapshot()
	s.mu.Unlock()
	s.idle()
}

func eachFlavour(t *testing.T, test func(t *testing.T, kind sim.Flavour)) {
	t.Run("pmem", func(t *testing.T) { test(t, sim.Pmem) })
	t.Run("disk", func(t *testing.T) { test(t, sim.Disk) })
}
