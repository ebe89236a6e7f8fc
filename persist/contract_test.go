package persist

import (
	"path/filepath"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/internal/vfs/vfstest"
)

func newDevice(t testing.TB, dir string, sizeBytes int64) *medium.Device {
	m, err := medium.Open(filepath.Join(dir, "store"), medium.Options{SizeBytes: sizeBytes})
	ok(t, err)
	t.Cleanup(func() { ok(t, m.Close()) })
	return m
}

func TestContract(t *testing.T) {
	t.Parallel()
	for name, dir := range map[string]func(testing.TB) string{"tmpfs": testenv.TmpfsDir, "disk": testenv.Dir} {
		t.Run(name, func(t *testing.T) {
			b := formatBench(t, newDevice(t, dir(t), 128<<20), FormatOptions{})
			t.Cleanup(b.sound)
			vfstest.Run(t, vfstest.Source{New: func(*testing.T) vfs.FS { return b.Export }, Lacks: vfstest.Locks})
		})
	}
}
