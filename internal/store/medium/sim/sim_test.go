package sim

import (
	"bytes"
	"errors"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// readAndClose returns length bytes from the start of an image.
func readAndClose(t testing.TB, image *Medium, length int) []byte {
	t.Helper()
	got := make([]byte, length)
	check(t, errors.Join(image.ReadAt(got, 0), image.Close()))
	return got
}

func TestCrashKeepsWhatWasFencedAndTearsTheRestAtWords(t *testing.T) {
	const length = 2 * pageBytes
	old, fresh := testenv.Bytes(1, length), testenv.Bytes(2, length)
	overwrite := map[string]func(m *Medium) error{
		"disk":          func(m *Medium) error { return m.WriteAt(fresh, 0) },
		"pmem":          func(m *Medium) error { return m.WriteAt(fresh, 0) },
		"written back":  func(m *Medium) error { copy(m.Memory(), fresh); return m.WriteBack(0, length) },
		"stored":        func(m *Medium) error { copy(m.Memory(), fresh); return m.Fence() },
		"stored, shut":  func(m *Medium) error { copy(m.Memory(), fresh); return m.Close() },
		"dropped fence": func(m *Medium) error { return errors.Join(m.WriteAt(fresh, 0), m.Fence()) },
	}
	for name, write := range overwrite {
		t.Run(name, func(t *testing.T) {
			m, rng := New(Pmem, 1<<20), testenv.Rand(t)
			if name == "disk" {
				m = New(Disk, 1<<20)
			}
			m.OnFence(func(n int) bool { return n == 1 || name != "dropped fence" })
			check(t, errors.Join(m.WriteAt(old, 0), m.Fence(), write(m)))
			if !bytes.Equal(readAndClose(t, m.Crash(nil), length), old) {
				t.Fatal("the durable bytes changed with no fence")
			}
			var lost, kept, torn int
			for range 100 {
				got := readAndClose(t, m.Crash(rng), length)
				for at := 0; at < length; at += wordBytes {
					if word := got[at : at+wordBytes]; !bytes.HasPrefix(old[at:], word) && !bytes.HasPrefix(fresh[at:], word) {
						t.Fatalf("the word at %d was never written", at)
					}
				}
				switch {
				case bytes.Equal(got, old):
					lost++
				case bytes.Equal(got, fresh):
					kept++
				default:
					torn++
				}
			}
			if lost == 0 || kept == 0 || torn == 0 {
				t.Fatalf("%d lost, %d kept, %d torn; want some of each", lost, kept, torn)
			}
		})
	}
}

func TestWriteBackCoversOnlyItsLinesAsTheyThenWere(t *testing.T) {
	m := New(Pmem, 1<<20)
	m.Memory()[0], m.Memory()[lineBytes] = 1, 1
	check(t, m.WriteBack(3, 1))
	m.Memory()[0] = 2
	check(t, m.Fence())
	if got := readAndClose(t, m.Crash(nil), 2*lineBytes); got[0] != 1 || got[lineBytes] != 0 {
		t.Fatalf("durable bytes are %d and %d, want 1 and 0", got[0], got[lineBytes])
	}
}

func TestReusedMemoryIsBlank(t *testing.T) {
	for range 2 * cap(spare) {
		m := New(Pmem, 1<<16)
		if !bytes.Equal(m.Memory(), make([]byte, 1<<16)) {
			t.Fatal("a new medium holds an old one's bytes")
		}
		copy(m.Memory()[5000:], "left behind")
		check(t, m.Close())
	}
}

func TestInjectedFailuresStickExceptForReads(t *testing.T) {
	broken := errors.New("broken")
	for _, failing := range []Op{Read, Write, Fence} {
		m, p := New(Disk, 1<<20), make([]byte, 8)
		m.Inject(func(op Op, _, _ int64) error { return map[Op]error{failing: broken}[op] })
		if err := errors.Join(m.ReadAt(p, 0), m.WriteAt(p, 0), m.Fence()); !errors.Is(err, broken) {
			t.Fatalf("%s: got %v", failing, err)
		}
		m.Inject(nil)
		check(t, m.ReadAt(p, 0))
		if stuck := m.WriteAt(p, 0) != nil && m.Fence() != nil; stuck != (failing != Read) {
			t.Fatalf("after a failed %s, stuck is %v", failing, stuck)
		}
	}
}

func TestProtectAndFlip(t *testing.T) {
	m := New(Disk, 1<<20)
	m.Protect(pageBytes+100, pageBytes)
	m.Unprotect(2*pageBytes, 1)
	check(t, errors.Join(m.WriteAt([]byte{1}, 0), m.WriteAt([]byte{1}, 2*pageBytes), m.Fence()))
	if err := m.WriteAt([]byte{1}, pageBytes); !errors.Is(err, ErrProtected) {
		t.Fatalf("got %v", err)
	}
	m.Flip(0)
	if image, live := readAndClose(t, m.Crash(nil), 1), readAndClose(t, m, 1); image[0] != 0xfe || live[0] != 0xfe {
		t.Fatalf("flipped 1 to %x and %x", image, live)
	}
}

func BenchmarkCrash(b *testing.B) {
	m, rng := New(Pmem, 64<<20), testenv.Rand(b)
	check(b, errors.Join(m.WriteAt(testenv.Bytes(1, 1<<20), 0), m.Fence(), m.WriteAt(testenv.Bytes(2, 20000), 1<<20)))
	for b.Loop() {
		check(b, m.Crash(rng).Close())
	}
}

// Unprotect undoes Protect.
func (m *Medium) Unprotect(offset, length int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for units := m.info.Units(offset, length); units.Length > 0; units.Length -= m.info.Align {
		delete(m.protected, units.End()-m.info.Align)
	}
}
