package pmem

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
)

func mapPages(t *testing.T, sizeBytes int) []byte {
	memory, err := unix.Mmap(-1, 0, sizeBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return memory
}

func TestCopyPadsItsLastLineAndStopsThere(t *testing.T) {
	memory := mapPages(t, 2*stepBytes)
	for _, length := range []int{0, 1, 63, 64, 65, 4096, stepBytes + 100} {
		src, lines := testenv.Bytes(1, length+1)[1:], (length+LineBytes-1)&^(LineBytes-1)
		want := bytes.Repeat([]byte{0xff}, len(memory))
		copy(memory, want)
		clear(want[copy(want, src):lines])
		if Copy(memory[:lines], src); !bytes.Equal(memory, want) {
			t.Errorf("wrong bytes after copying %d", length)
		}
	}
}

// A flush leaves no trace, except that it faults where a load would.
func TestEachFlushReachesItsLastLineAndNoFurther(t *testing.T) {
	memory := mapPages(t, 8192)
	if err := unix.Mprotect(memory[4096:], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	faults := func(flush func(*byte, int), start, end int) (faulted bool) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() { faulted = recover() != nil }()
		flush(&memory[start:][0], end-start)
		return false
	}
	for i, flush := range supportedFlushes() {
		if faults(flush, 63, 4096) || !faults(flush, 63, 4097) {
			t.Errorf("flush %d covers the wrong lines", i)
		}
	}
}

func TestCachesPersistOnlyIfEveryRegionSaysSo(t *testing.T) {
	devices := t.TempDir()
	if cachesPersist(devices) {
		t.Error("true with no region")
	}
	for i, domain := range []string{"cpu_cache\n", "memory_controller\n"} {
		region := filepath.Join(devices, "region"+string(rune('0'+i)))
		if err := os.Mkdir(region, 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(filepath.Join(region, "persistence_domain"), []byte(domain), 0o644); err != nil {
			t.Fatal(err)
		}
		if got := cachesPersist(devices); got != (i == 0) {
			t.Errorf("%v after adding a region with %q", got, domain)
		}
	}
}
