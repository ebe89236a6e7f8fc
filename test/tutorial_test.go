package e2e

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// The page's sh blocks run in one shell, and must succeed.
func TestTheTutorialWorksAsWritten(t *testing.T) {
	t.Parallel()
	page := readPage(t, "tutorial.md")

	// The rig has built the programs, so make only checks its target. The page's
	// scratch directory is one whose mount the rig detaches if a command fails.
	checkout, mountPoint := testenv.Dir(t), rig.MountPoint(t)
	if err := os.Symlink(filepath.Dir(rig.Binary(t, "crfs")), filepath.Join(checkout, "bin")); err != nil {
		t.Fatal(err)
	}
	const prelude = `set -e
make() { command make --dry-run -C "$SOURCE" "$@"; }
mktemp() { rmdir "$MOUNT_POINT"; dirname "$MOUNT_POINT"; }
`
	script := prelude + page.script()
	shell := rig.Launch{Dir: checkout, Env: []string{"SOURCE=" + rig.SourceRoot(t), "MOUNT_POINT=" + mountPoint}}.Start(t, "bash", "-c", script)
	result := shell.Wait()
	if result.Code != 0 {
		_ = syscall.Kill(-shell.PID(), syscall.SIGKILL) // the server and the job, if they run
		t.Fatalf("the tutorial ended with exit code %d", result.Code)
	}
	page.expectOutput(t, result.Stdout, func(line string) string { return line })
}
