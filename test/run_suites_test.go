package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// underRunVariable is set while the test binary itself runs under "crfs run".
const underRunVariable = "_CRFS_UNDER_RUN"

const ringsWereUsed = "bytes were intercepted"

func expectRingsIfUnderRun(t *testing.T, mounts ...*rig.Mounted) {
	t.Helper()
	if os.Getenv(underRunVariable) == "" {
		return
	}
	for _, mount := range mounts {
		if got := trafficOf(t, mount); slices.Contains(mount.Args, "--writeback") {
			expectIntercepted(t, got, 0, 0)
		} else {
			expectIntercepted(t, got, 1, unbounded)
			t.Logf("%d of %d %s", got.intercepted, got.intercepted+got.requested, ringsWereUsed)
		}
	}
}

// eagerRun asks for a ring at a descriptor's first write.
func eagerRun(t *testing.T) rig.Launch {
	testenv.Require(t, rig.Must(t, "go", "env", "CGO_ENABLED") == "1\n", "enable cgo")
	return rig.UnderRun(t, "-O2", "-DEXAMINE_AT=1")
}

// These tests write through package libc, or by programs in C. A --writeback mount
// gives no rings, so their cases for it are left out.
func TestOtherTestsPassUnderRun(t *testing.T) {
	self, err := os.Executable()
	check(t, err)
	run := eagerRun(t)
	run.Env = []string{underRunVariable + "=1", "CRFS_BIN=" + filepath.Dir(rig.Binary(t, "crfs"))}
	if os.Getenv("CRFS_SOAK_KILLS") == "" {
		run.Env = append(run.Env, "CRFS_SOAK_KILLS=50")
	}
	for _, pattern := range []string{
		"TestPosixCalls/^(shm|dir)$",
		"TestTwoMountsBehaveAsOneDirectory/false",
		"TestScenariosOfOneWriter/false",
		"TestNodesInterleaveRecordsInOneFile",
		"TestFsyncIsSeenElsewhereAndSurvivesWithTheFileOpen",
		"TestASilentClientLosesItsSessionAndItsBufferedWrites",
		"TestSoakOfRandomKillsUnderVerifyingWriters",
		"TestLAMMPSRestartsThroughMPIIOWithRanksOnTwoMounts",
		"TestH5pyResumesOnEitherNode",
		"TestFioVerifiesAfterACrash",
	} {
		name, _, _ := strings.Cut(pattern, "/")
		t.Run(name, func(t *testing.T) {
			output := run.Must(t, self, "-test.v", "-test.run", pattern)
			testenv.Require(t, !strings.Contains(output, "--- SKIP"), output)
			if !strings.Contains(output, ringsWereUsed) {
				t.Error("it did not show that anything was intercepted")
			}
			t.Log(output)
		})
	}
}

// The suite is go-fuse's, so it is built from a copy that writes through package libc.
func TestPosixSuitePassesUnderRun(t *testing.T) {
	run, scratch := eagerRun(t), testenv.Dir(t)
	rig.Launch{Dir: rig.SourceRoot(t)}.Must(t, "bash", "-euo", "pipefail", "-c", `
		module=github.com/hanwen/go-fuse/v2 suite=$0/fuse/posixtest
		cp -r --no-preserve=mode "$(go list -m -f '{{.Dir}}' $module)" "$0/fuse"
		cp -r "$(go list -f '{{.Dir}}' ./internal/testenv/libc)" "$suite/libc"
		cp go.mod go.sum "$0"
		go mod edit -replace "$module=$0/fuse" "$0/go.mod"
		sed -i -E 's/\b(os\.(WriteFile)|syscall\.(Write))\(/libc.\2\3(/; s/\bf\.(Write|WriteAt)\(/libc.Of(f).\1(/
			s|^package posixtest$|&; import "'$module'/posixtest/libc"|' "$suite/test.go"
		go test -c -vet=off -trimpath -modfile "$0/go.mod" -o "$0/suite" $module/posixtest`, scratch)
	for _, source := range posixSources {
		if source.writeback || source.plainNFS {
			continue
		}
		t.Run(source.name, func(t *testing.T) {
			mount := source.mount(t)
			if output := run.Must(t, scratch+"/suite", "-test.v", "-posixdir", mount.Dir); strings.Contains(output, "--- SKIP") {
				t.Errorf("a case found something missing, and skipped itself:\n%s", output)
			}
			got := trafficOf(t, mount)
			expectIntercepted(t, got, got.requested+1, unbounded)
			mount.Unmount()
		})
	}
}
