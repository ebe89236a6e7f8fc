package rig

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

var built string // the directory that Main removes

var binaries = sync.OnceValues(func() (dir string, err error) {
	if dir := os.Getenv("CRFS_BIN"); dir != "" {
		return dir, nil
	}
	if built, err = os.MkdirTemp("", "crfs-bin"); err != nil {
		return "", err
	}
	output, err := exec.Command("go", "build", "-o", built+"/", "github.com/crfs/crfs/cmd/...").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("build the programs: %w\n%s", err, output)
	}
	if hasCompiler() {
		err = buildLibrary(built)
	}
	return built, errors.Join(err, os.Chmod(built, 0o755))
})

// Binary returns the path of crfs or crfsd: from the directory $CRFS_BIN, or
// else built from this tree.
func Binary(t testing.TB, name string) string {
	t.Helper()
	dir, err := binaries()
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Join(dir, name)
}

// SourceRoot returns the top of the source tree.
func SourceRoot(t testing.TB) string {
	t.Helper()
	return filepath.Dir(strings.TrimSpace(Must(t, "go", "env", "GOMOD")))
}

// Main is the TestMain of a package that uses the rig.
func Main(m *testing.M) {
	enterPrivateMounts()
	code := m.Run()
	if err := os.RemoveAll(built); err != nil && !errors.Is(err, os.ErrNotExist) {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

// enterPrivateMounts runs the test binary again in a mount namespace of its
// own, so that not even a panic leaves a mount behind. It returns in that
// process, or if this user may not make one.
func enterPrivateMounts() {
	const marker = "_CRFS_PRIVATE_MOUNTS"
	self, err := os.Executable()
	if os.Getenv(marker) != "" || err != nil {
		return
	}
	runtime.LockOSThread() // a namespace belongs to a thread, which exec makes the only one
	if unix.Unshare(unix.CLONE_NEWNS) != nil {
		runtime.UnlockOSThread()
		return
	}
	if err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err == nil {
		err = syscall.Exec(self, os.Args, append(os.Environ(), marker+"=1"))
	}
	panic(fmt.Sprint("enter a mount namespace: ", err))
}
