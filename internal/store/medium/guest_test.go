//go:build guest

package medium

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// exerciseDevice leaves the device as it was, for the tests that follow.
func exerciseDevice(t *testing.T, path string) Info {
	saved, d := make([]byte, testBytes), open(t, path, Options{})
	check(t, errors.Join(d.ReadAt(saved, 0), d.Close()))
	info := exercise(t, path)
	d = open(t, path, Options{})
	check(t, errors.Join(d.WriteAt(saved, 0), d.Fence(), d.Close()))
	return info
}

func TestGuestDevDAX(t *testing.T) {
	info := exerciseDevice(t, "/dev/dax0.0")
	if info.Kind != DevDAX || info.Survives != survivesPowerLoss || !info.Persistent || !info.Registrable || info.SizeBytes < 1<<30 {
		t.Errorf("got %+v", info)
	}
	_, err := Open("/dev/dax9.9", Options{SizeBytes: testBytes})
	if _, statErr := os.Stat("/dev/dax9.9"); err == nil || !strings.Contains(err.Error(), "no device") || statErr == nil {
		t.Errorf("a mistyped device gave %v", err)
	}
	if _, err := Open("/dev/null", Options{}); err == nil || !strings.Contains(err.Error(), "cannot hold a store") {
		t.Errorf("another character device gave %v", err)
	}
}

func TestGuestBlockDevice(t *testing.T) {
	info := exerciseDevice(t, "/dev/pmem1")
	if info.Kind != Block || info.Survives != survivesPowerLoss || info.Align != sectorBytes || info.SizeBytes < 1<<30 {
		t.Errorf("got %+v", info)
	}
}

func TestGuestFSDAX(t *testing.T) {
	dir := testenv.Dir(t)
	rig.Must(t, "mkfs.ext4", "-q", "-F", "-b", "4096", "-E", "nodiscard", "/dev/pmem1", "64M")
	for option, want := range map[string]Kind{"dax=always": FSDAX, "dax=never": File} {
		rig.Must(t, "mount", "-o", option, "/dev/pmem1", dir)
		info := exercise(t, filepath.Join(dir, option))
		if info.Kind != want || info.Survives != survivesPowerLoss || info.Persistent != (want == FSDAX) || info.Registrable {
			t.Errorf("with %s: %+v", option, info)
		}
		if _, err := Open("/dev/pmem1", Options{}); !errors.Is(err, ErrInUse) {
			t.Errorf("a mounted device gave %v", err)
		}
		rig.Must(t, "umount", dir)
	}
}
