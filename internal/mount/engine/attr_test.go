package engine

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

func TestAttributesIncludeBufferedWrites(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("f", filled('x', 300))
	h.spy.hold(isWrite)
	f := h.open("f", vfs.Write)
	h.must(f.WriteAt(filled('y', 72), 200))
	if got := h.resolve("f").Attr.Size; got != 300 {
		t.Errorf("a write inside the file left it %d bytes long", got)
	}
	h.must(f.WriteAt([]byte("z"), 5<<30))
	attr, err := f.Attr()
	h.must(err)
	if found := h.resolve("f").Attr; attr.Size != 5<<30+1 || found.Size != attr.Size {
		t.Errorf("getattr says %d bytes and lookup %d", attr.Size, found.Size)
	}
}

func TestSizeIsRightWhenACloseOvertakesTheAnswer(t *testing.T) {
	for op, stat := range map[string]func(h *harness, f *File) (vfs.Attr, error){
		"answered getattr": func(h *harness, f *File) (vfs.Attr, error) { return h.GetAttr(me, f.Handle()) },
		"answered lookup": func(h *harness, _ *File) (vfs.Attr, error) {
			entry, err := h.Lookup(me, h.Root(), "f")
			return entry.Attr, err
		},
	} {
		h := newHarness(t, Config{})
		f := h.create("f")
		var overtaken atomic.Bool
		h.spy.on(func(e event) error {
			if e.op == op && overtaken.CompareAndSwap(false, true) {
				return f.Close()
			}
			return nil
		})
		h.must(f.WriteAt([]byte("data"), 0))
		attr, err := stat(h, f)
		h.must(err)
		if attr.Size != 4 || !overtaken.Load() {
			t.Errorf("%s: the size is %d", op, attr.Size)
		}
	}
}

func TestResolve(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("a/b/f", nil)
	for link, target := range map[string]string{"a/up": "..", "a/b/absolute": "/a/b/f", "relative": "a/b", "loop": "loop", "dangling": "none"} {
		h.must(os.Symlink(target, filepath.Join(h.dir, link)))
	}
	want := h.resolve("a/b/f").Handle
	for _, path := range []string{"/a//b/./f", "../a/b/f", "a/up/relative/f", "relative/../b/absolute"} {
		if h.resolve(path).Handle != want {
			t.Errorf("%s leads elsewhere", path)
		}
	}
	for path, want := range map[string]error{"loop": syscall.ELOOP, "dangling": syscall.ENOENT, "a/b/f/": syscall.ENOTDIR} {
		_, err := h.Resolve(me, path)
		h.wantErr(path, err, want)
	}
}

func TestLatencyQuantiles(t *testing.T) {
	var h histogram
	for i := 1; i <= 1000; i++ {
		h.observe(time.Duration(i) * time.Millisecond)
	}
	got := h.summary()
	if got.Calls != 1000 || got.Seconds != 500.5 || got.MaxSeconds != 1 ||
		got.MedianSeconds < 0.5 || got.MedianSeconds > 0.625 || got.P99Seconds < 0.99 || got.P99Seconds > 1 {
		t.Errorf("%+v", got)
	}
}
