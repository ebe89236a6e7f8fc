package verbs

import (
	"debug/elf"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
)

func TestProgramStartsWithoutTheLibraries(t *testing.T) {
	self, err := os.Executable()
	fabrictest.Must(t, err)
	program, err := elf.Open(self)
	fabrictest.Must(t, err)
	needed, err := program.ImportedLibraries()
	fabrictest.Must(t, errors.Join(err, program.Close()))
	if all := strings.Join(needed, " "); strings.Contains(all, "verbs") || strings.Contains(all, "rdma") {
		t.Errorf("the program cannot start without %s", all)
	}
}

func TestWithoutUsableLibrariesSaysWhatToInstall(t *testing.T) {
	const marker = "CRFS_TEST_BROKEN_LIBRARIES"
	if os.Getenv(marker) == "" {
		dir := t.TempDir()
		fabrictest.Must(t, os.WriteFile(filepath.Join(dir, "libibverbs.so.1"), nil, 0o600))
		child := exec.Command(os.Args[0], "-test.run", t.Name())
		child.Env = append(os.Environ(), marker+"=1", "LD_LIBRARY_PATH="+dir)
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	_, err := New(Options{}).Dial(t.Context(), "127.0.0.1:20049", nil, fabrictest.Roomy)
	fabrictest.MustBe(t, err, fabric.ErrUnavailable)
	if !strings.Contains(err.Error(), "install") || !strings.Contains(err.Error(), "librdmacm") {
		t.Errorf("%q does not say what to install", err)
	}
}

// A host without the device, the libraries or a build with RDMA says what to do.
func TestListenWorksOrNamesARemedy(t *testing.T) {
	listener, err := New(Options{}).Listen("127.0.0.1:0", fabrictest.Roomy)
	if err == nil {
		fabrictest.Must(t, listener.Close())
		return
	}
	fabrictest.MustBe(t, err, fabric.ErrUnavailable)
	if text := err.Error(); !strings.Contains(text, "tcp://") || strings.Contains(text, "\n") {
		t.Errorf("want one line with a remedy, got %q", text)
	}
}
