package rig

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/testenv"
)

// Mounted is a crfs mount, served by a process of its own.
type Mounted struct {
	*Process
	Dir  string
	Args []string // of crfs mount, without the mount point

	*family
	launch Launch
}

// Mount runs "crfs mount" with args on a new directory.
func Mount(t testing.TB, args ...string) *Mounted {
	t.Helper()
	return Launch{}.Mount(t, args...)
}

// Mount runs "crfs mount" with args on a new directory.
func (l Launch) Mount(t testing.TB, args ...string) *Mounted {
	t.Helper()
	m := &Mounted{Dir: MountPoint(t), Args: args, family: newFamily(t), launch: l}
	OwnedBy(t, l, m.Dir)
	m.Remount()
	return m
}

// MountPoint returns an empty directory, from which any mount is detached when
// the test ends.
func MountPoint(t testing.TB) string {
	t.Helper()
	testenv.Require(t, unix.Access("/dev/fuse", unix.R_OK|unix.W_OK) == nil, "/dev/fuse is not usable; install fuse3")
	dir := filepath.Join(testenv.Dir(t), "mnt")
	if err := os.Mkdir(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if _, err := control.Locate(dir); err != nil {
			return
		}
		err := unix.Unmount(dir, unix.MNT_DETACH)
		if errors.Is(err, unix.EPERM) {
			err = exec.Command("fusermount3", "-uz", dir).Run()
		}
		if err != nil {
			t.Errorf("detach %s: %v", dir, err)
		}
	})
	return dir
}

// Remount kills the mount's process if it runs, and mounts on the same path.
func (m *Mounted) Remount() {
	m.t.Helper()
	if m.Process != nil {
		m.Kill()
	}
	m.Process = m.launch.startReady(m.family, "crfs", slices.Concat([]string{"mount", "--foreground"}, m.Args, []string{m.Dir})...)
}

// Unmount runs "crfs umount", and requires that all ends cleanly.
func (m *Mounted) Unmount() {
	m.t.Helper()
	// A process that a parallel test is starting holds this one's files until its exec.
	const busy = 6
	var result Result
	Eventually(m.t, m.Dir+" is not busy", func() bool {
		result = m.launch.Run(m.t, "crfs", "umount", m.Dir)
		return result.Code != busy
	})
	if result.Code != 0 {
		m.t.Fatalf("crfs umount %s exited with %d: %s", m.Dir, result.Code, result.Stderr)
	}
	if code := m.Wait().Code; code != 0 {
		m.t.Errorf("%s exited with %d", m.Process, code)
	}
}

// Path returns a path beneath the mount point.
func (m *Mounted) Path(elements ...string) string {
	return filepath.Join(append([]string{m.Dir}, elements...)...)
}
