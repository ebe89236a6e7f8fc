package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// listed is a directory as "crfs list --json" shows it.
type listed struct {
	Name, State, Copy, Problem string
	Files, Bytes               int64
	Protected                  bool
}

func listOf(t testing.TB, parent string) (checkpoints []listed) {
	t.Helper()
	check(t, json.Unmarshal([]byte(rig.Must(t, "crfs", "list", "--json", parent)), &checkpoints))
	return checkpoints
}

func statesOf(t testing.TB, parent string) string {
	t.Helper()
	var states []string
	for _, cp := range listOf(t, parent) {
		states = append(states, cp.Name+":"+cp.State)
	}
	return strings.Join(states, " ")
}

func latestOf(t testing.TB, args ...string) string {
	t.Helper()
	return strings.TrimSuffix(rig.Must(t, "crfs", append([]string{"latest"}, args...)...), "\n")
}

func expectLatest(t testing.TB, want string, args ...string) {
	t.Helper()
	if got := latestOf(t, args...); got != want {
		t.Fatalf("crfs latest %q printed %q, want %q", args, got, want)
	}
}

// expectStatus demands a status, and a last line of complaint that mentions something.
func expectStatus(t testing.TB, code cmdline.ExitCode, mention string, args ...string) rig.Result {
	t.Helper()
	result := rig.Run(t, "crfs", args...)
	lines := strings.Split(strings.TrimSpace(result.Stderr), "\n")
	if result.Code != int(code) || !strings.Contains(lines[len(lines)-1], mention) {
		t.Fatalf("crfs %q gave %+v, want status %d and a mention of %q", args, result, code, mention)
	}
	return result
}

func putFile(t testing.TB, path string, data []byte) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, data, 0o644))
}

// commitDir is patient, since a busy machine may be slow to report a close.
func commitDir(t testing.TB, dir string) {
	t.Helper()
	rig.Must(t, "crfs", "commit", "--wait=2m", dir)
}

func TestCheckpointCommands(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	mount := rig.Mount(t, "--server", server.URL("shm"))
	job, first, second := mount.Path("job"), mount.Path("job/first"), mount.Path("job/second")
	data := testenv.Bytes(1, 100_000)

	expectStatus(t, cmdline.NoCheckpoint, "does not exist", "latest", job)
	putFile(t, first+"/sub/data", data)
	awaitReleases(t, mount)
	writer, err := os.Create(first + "/open")
	check(t, err)
	expectStatus(t, cmdline.Busy, `"open" is still open`, "commit", "--wait=1s", first)
	check(t, writer.Close())
	expectStatus(t, cmdline.NoCheckpoint, "not committed", "verify", first)
	commitDir(t, first)
	commitDir(t, first)

	_, writeErr := os.OpenFile(first+"/sub/data", os.O_WRONLY, 0)
	for _, err := range []error{writeErr, os.Mkdir(first+"/new", 0o755), os.Chmod(first+"/open", 0o600), os.Truncate(first+"/sub/data", 0)} {
		if !errors.Is(err, syscall.EPERM) {
			t.Errorf("a change to a checkpoint gave %v", err)
		}
	}
	if manifest := rig.Must(t, "crfs", "verify", "--manifest", first); !strings.Contains(manifest, fmt.Sprintf("%08x        100000  sub/data\n", vfs.Sum(data))) {
		t.Errorf("the manifest is:\n%s", manifest)
	}
	expectStatus(t, cmdline.Failed, "--drain", "wait", first)

	if _, err := os.Stat(second); !errors.Is(err, os.ErrNotExist) { // which the kernel may remember
		t.Fatal(err)
	}
	rig.Must(t, "crfs", "restore", first, second)
	expectFile(t, second+"/sub/data", data)
	expectStatus(t, cmdline.Failed, "exists", "restore", first, second)
	expectStatus(t, cmdline.Failed, "not on the mount", "restore", first, testenv.Dir(t)+"/elsewhere")
	expectStatus(t, cmdline.BadUsage, "DEST is missing", "commit", "--snapshot", second)
	expectStatus(t, cmdline.BadUsage, "too many", "commit", second, first)
	expectStatus(t, cmdline.BadUsage, "pattern", "policy", "--commit-on-rename=[", job)
	expectStatus(t, cmdline.Failed, "not a directory", "commit", second+"/open/within")
	if got := fmt.Sprint(listOf(t, job)); got != "[{first committed   2 100000 true} {second uncommitted   2 100000 false}]" {
		t.Errorf("the listing is %s", got)
	}
	commitDir(t, second)
	check(t, os.Symlink(job, mount.Path("absolute")))
	expectLatest(t, mount.Path("absolute/second"), mount.Path("absolute"))
	if got := (rig.Launch{Dir: job}).Must(t, "crfs", "latest", "."); got != "./second\n" {
		t.Errorf("from within, the latest is %q", got)
	}
	rig.Must(t, "crfs", "uncommit", second)
	putFile(t, second+"/sub/data", nil)
	expectLatest(t, first, job)
	expectFile(t, first+"/sub/data", data)
	rig.Must(t, "rm", "-rf", first)
	expectStatus(t, cmdline.NoCheckpoint, "no checkpoint", "latest", job)

	server.Kill()
	if result := expectStatus(t, cmdline.Unreachable, "no answer", "latest", "--timeout=200ms", job); result.Stdout != "" {
		t.Errorf("in an outage it printed %q", result.Stdout)
	}
}

func TestCheckpointOfALostWriterIsRefused(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M", Args: []string{"--lease=1s"}})
	node := rig.Mount(t, "--server", server.URL("tcp"))
	check(t, os.Mkdir(node.Path("step"), 0o755))
	writer, err := os.Create(node.Path("step/rank-1"))
	check(t, err)
	node.Kill()
	_ = writer.Close() // its mount is gone
	node.Remount()
	if result := rig.Run(t, "crfs", "commit", "--wait=0s", node.Path("step")); result.Code == 0 {
		t.Fatalf("before the writer was given up: %+v", result)
	}
	awaitExpiries(t, server, 1)
	expectStatus(t, cmdline.Damaged, `"rank-1"`, "commit", "--wait=2m", node.Path("step"))
}

func TestCheckpointWithAFlippedByteYieldsToTheOneBefore(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	mount := rig.Mount(t, "--server", server.URL("shm"))
	job := mount.Path("job")
	for step := range uint64(3) {
		putFile(t, fmt.Sprintf("%s/%d/data", job, step), testenv.Bytes(step, 200_000))
		commitDir(t, fmt.Sprint(job, "/", step))
	}
	putFile(t, job+"/3/data", []byte("half"))
	damage := func(step uint64) { flipServed(t, server, testenv.Bytes(step, 200_000)[100_000:][:32]) }

	damage(2)
	if _, err := os.ReadFile(job + "/2/data"); !errors.Is(err, syscall.EIO) {
		t.Fatalf("reading a damaged file gave %v", err)
	}
	expectLatest(t, job+"/1", job)
	damage(1)
	expectLatest(t, job+"/0", "--verify", job)
	if result := expectStatus(t, cmdline.Damaged, "1 of 1 files", "verify", "--json", job+"/1"); !strings.Contains(result.Stdout, `"whole": false`) {
		t.Errorf("verify printed %s", result.Stdout)
	}
	expectLatest(t, job+"/0", "--verify", "--set-aside", job)
	if visible, err := filepath.Glob(job + "/[^.]*"); err != nil || len(visible) != 1 || len(listOf(t, job)) != 4 {
		t.Errorf("after setting aside: %q, %v", visible, err)
	}
	check(t, os.Mkdir(job+"/3", 0o755))
	damage(0)
	expectStatus(t, cmdline.Damaged, "every checkpoint", "latest", "--verify", job)
}

func TestCheckpointPolicyNeedsNoChangeToTheJob(t *testing.T) {
	mount := rig.Mount(t, "--store", testenv.TmpfsDir(t)+"/store", "--size", "32M")
	job := mount.Path("job")
	check(t, os.Mkdir(job, 0o755))
	rig.Must(t, "crfs", "policy", "--keep=2", job)
	policy := rig.Must(t, "crfs", "policy", "--commit-on=.metadata", "--commit-on-rename=done-*", "--json", job)
	if !strings.Contains(policy, `"keep": 2`) {
		t.Errorf("the policy became %s", policy)
	}
	for _, step := range []string{"1", "2"} {
		putFile(t, job+"/"+step+"/.metadata.tmp", []byte(step))
		check(t, os.Rename(job+"/"+step+"/.metadata.tmp", job+"/"+step+"/.metadata"))
		rig.Eventually(t, "step "+step+" is committed", func() bool { return strings.Contains(statesOf(t, job), step+":committed") })
	}
	putFile(t, job+"/killed/.metadata.tmp", nil)
	putFile(t, job+"/tmp/data", nil)
	check(t, os.Rename(job+"/tmp", job+"/done-3"))
	rig.Eventually(t, "the last two remain", func() bool { return statesOf(t, job) == "2:committed done-3:committed killed:uncommitted" })
}

func TestCheckpointRulesOfAccess(t *testing.T) {
	testenv.Root(t)
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	mount := rig.Mount(t, "--allow-other", "--server", server.URL("shm"))
	step := mount.Path("job/step")
	putFile(t, step+"/data", []byte("root's"))
	commitDir(t, step)
	user := rig.Launch{User: rig.Nobody}
	for _, args := range [][]string{{"uncommit", step}, {"policy", "--keep=1", mount.Path("job")}} {
		if result := user.Run(t, "crfs", args...); result.Code != int(cmdline.Failed) || !strings.Contains(result.Stderr, "permission") {
			t.Errorf("another user's %q gave %+v", args, result)
		}
	}
	user.Must(t, "crfs", "restore", step, mount.Path("mine"))
	user.Must(t, "crfs", "commit", mount.Path("mine"))

	server.Args = []string{"--read-only"}
	server.Restart()
	expectLatest(t, step, "--verify", mount.Path("job"))
	for _, args := range [][]string{{"uncommit", step}, {"restore", step, mount.Path("copy")}, {"policy", "--keep=1", mount.Path("job")}} {
		expectStatus(t, cmdline.Failed, "read-only", args...)
	}

	stacked := rig.Mount(t, "--dir", testenv.Dir(t))
	expectStatus(t, cmdline.Failed, "has no checkpoints", "latest", stacked.Dir)
}

func TestCheckpointFromGo(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	c, err := client.Dial(t.Context(), []string{server.URL("tcp")}, client.Options{})
	check(t, err)
	defer func() { check(t, c.Close()) }()
	if _, err := c.Latest(t.Context(), "/"); !errors.Is(err, client.ErrNoCheckpoint) {
		t.Fatalf("an empty store gave %v", err)
	}
	check(t, c.Mkdir("step", 0o755))
	check(t, c.Commit(t.Context(), "step"))
	if path, err := c.Latest(t.Context(), "/"); path != "/step" || err != nil {
		t.Fatalf("the latest is %q, %v", path, err)
	}
}
