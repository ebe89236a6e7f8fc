//go:build compat

// Package compat checks today's programs and Go API against each release.
package compat

import (
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// releases are the released commits. A line is never removed.
var releases = []string{
	"ccbaf305fdfa48a924eb131bc62c2402427e2b1c",
}

// today launches the programs of this tree.
var today rig.Launch

func TestMain(m *testing.M) {
	if os.Getenv(holderVariable) != "" {
		if err := holdUntilSignalled(os.Args[1]); err != nil {
			log.Fatal(err)
		}
		return
	}
	rig.Main(m)
}

// eachRelease runs test with what launches the programs of each release.
func eachRelease(t *testing.T, test func(t *testing.T, release rig.Launch)) {
	for _, commit := range releases {
		t.Run(commit[:7], func(t *testing.T) { test(t, rig.Launch{Bin: build(t, commit)}) })
	}
}

var building sync.Mutex

// build returns the directory of a commit's programs, which later runs reuse.
func build(t *testing.T, commit string) string {
	building.Lock()
	defer building.Unlock()
	dir := filepath.Join(rig.SourceRoot(t), "bin", "released", commit)
	if _, err := os.Stat(dir); err == nil {
		return dir
	}
	// Not through the rig: a cold build can outlast its limit. The rename keeps
	// an interrupted one out of the cache.
	script := exec.CommandContext(t.Context(), "sh", "-ec",
		`make build VERSION="$0"; mkdir -p "$1.$$"; mv bin/* "$1.$$"; mv -T "$1.$$" "$1"`, commit, dir)
	script.Dir = sourceOf(t, commit)
	if output, err := script.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", commit, err, output)
	}
	return dir
}

// sourceOf unpacks a commit outside the tree, where no linter will meet it.
func sourceOf(t *testing.T, commit string) string {
	testenv.Program(t, "git", "git")
	dir := testenv.Dir(t)
	result := rig.Launch{Dir: rig.SourceRoot(t)}.Run(t, "bash", "-o", "pipefail", "-c", `git archive "$0" | tar -xC "$1"`, commit, dir)
	if result.Code != 0 {
		t.Fatalf("unpack release %s; a shallow clone needs 'git fetch --unshallow': %s", commit, result.Stderr)
	}
	return dir
}

// ask runs a short command. The rig would log the output of each, and bury a
// failure under hundreds.
func ask(t *testing.T, launch rig.Launch, program string, args ...string) rig.Result {
	t.Helper()
	return launch.Run(unlogged{t}, program, args...)
}

type unlogged struct{ testing.TB }

// Failed keeps the rig's log for a command that crashed.
func (unlogged) Failed() bool { return false }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
