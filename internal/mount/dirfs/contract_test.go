package dirfs

import (
	"os"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/internal/vfs/vfstest"
)

func open(t *testing.T, path string) *FS {
	t.Helper()
	fs, err := Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := fs.Close(); err != nil {
			t.Error(err)
		}
	})
	return fs
}

// Here Linux itself answers, so this also checks the suite.
func TestContract(t *testing.T) {
	for name, dir := range map[string]func(testing.TB) string{"disk": testenv.Dir, "tmpfs": testenv.TmpfsDir} {
		t.Run(name, func(t *testing.T) {
			source := vfstest.Source{New: func(t *testing.T) vfs.FS { return open(t, dir(t)) }}
			if os.Geteuid() != 0 {
				source.Lacks = vfstest.OtherUsers
			}
			vfstest.Run(t, source)
		})
	}
}
