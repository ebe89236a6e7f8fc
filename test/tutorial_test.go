package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// The page's sh blocks run in one shell, and must succeed. The lines of a text
// block must be printed, in order, by the sh block before it.
func TestTheTutorialWorksAsWritten(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile(filepath.Join(rig.SourceRoot(t), "docs", "tutorial.md"))
	if err != nil {
		t.Fatal(err)
	}
	const endOfBlock = "end-of-a-tutorial-block"
	var commands []string
	var expected [][]string // for each block of commands
	for _, block := range regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$").FindAllStringSubmatch(string(page), -1) {
		switch language, text := block[1], block[2]; {
		case language == "sh":
			commands, expected = append(commands, text), append(expected, nil)
		case language == "text" && len(commands) > 0:
			expected[len(expected)-1] = strings.Split(strings.TrimSpace(text), "\n")
		default:
			t.Fatalf("this block is neither commands nor their output:\n%s", block[0])
		}
	}
	if len(commands) == 0 {
		t.Fatal("the tutorial has no commands")
	}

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
	script := prelude + strings.Join(commands, "echo "+endOfBlock+"\n")
	shell := rig.Launch{Dir: checkout, Env: []string{"SOURCE=" + rig.SourceRoot(t), "MOUNT_POINT=" + mountPoint}}.Start(t, "bash", "-c", script)
	result := shell.Wait()
	if result.Code != 0 {
		_ = syscall.Kill(-shell.PID(), syscall.SIGKILL) // the server and the job, if they run
		t.Fatalf("the tutorial ended with exit code %d", result.Code)
	}
	for i, output := range strings.Split(result.Stdout, endOfBlock+"\n") {
		printed := strings.Split(output, "\n")
		for _, line := range expected[i] {
			at := slices.Index(printed, line)
			if at < 0 {
				t.Fatalf("%sdid not print %q in its place, but:\n%s", commands[i], line, output)
			}
			printed = printed[at+1:]
		}
	}
}
