package e2e

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// holdOpen starts a process that writes part of a file and keeps it open.
func holdOpen(t *testing.T, path string) *rig.Process {
	t.Helper()
	writer := rig.Launch{}.Start(t, "sh", "-c", `mkdir -p "${0%/*}" && exec 3>"$0" && echo part >&3 && echo open && exec sleep 600`, path)
	rig.Eventually(t, "the file is open", func() bool { return strings.Contains(writer.Log(), "open") })
	return writer
}

func TestCheckpointOfAKilledWriterStaysUncommitted(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	a, b := rig.Mount(t, "--server", server.URL("tcp")), rig.Mount(t, "--server", server.URL("tcp"))
	job := a.Path("job")
	putFile(t, job+"/step-1/shard", []byte("whole"))
	commitDir(t, job+"/step-1")
	rig.Must(t, "crfs", "policy", "--keep=1", "--commit-on-rename=step-*", job)

	holdOpen(t, b.Path("job/tmp/shard")).Kill()
	awaitReleases(t, b)
	check(t, os.Rename(job+"/tmp", job+"/step-2"))
	rig.Eventually(t, "the policy gives up", func() bool { return strings.Contains(server.Log(), "a policy could not commit") })
	server.Restart()
	expectLatest(t, job+"/step-1", "--verify", job)
	if torn := listOf(t, job)[1]; torn.State != "uncommitted" || !strings.Contains(torn.Problem, `"shard" was killed`) {
		t.Errorf("after a restart it is listed as %+v", torn)
	}

	// Only on a terminal does the commit show that it has begun to wait.
	writer := holdOpen(t, b.Path("job/last/shard"))
	commit := fmt.Sprintf("%s commit --wait=2m %s/last", rig.Binary(t, "crfs"), job)
	waiting := rig.Launch{}.Start(t, testenv.Program(t, "script", "bsdutils"), "-qec", commit, os.DevNull)
	rig.Eventually(t, "the commit waits", func() bool { return strings.Contains(waiting.Log(), "waiting for files") })
	writer.Kill()
	if result := waiting.Wait(); result.Code != int(cmdline.Damaged) || !strings.Contains(result.Stdout, `"shard" was killed`) {
		t.Errorf("the waiting commit gave %+v", result)
	}
	commitDir(t, job+"/last")
}

func TestCheckpointBeingWrittenIsNotSetAside(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	a, b := rig.Mount(t, "--server", server.URL("tcp")), rig.Mount(t, "--server", server.URL("tcp"))
	holdOpen(t, a.Path("job/step-1/shard"))
	result := expectStatus(t, cmdline.NoCheckpoint, "no checkpoint", "latest", "--set-aside", "--json", b.Path("job"))
	if !strings.Contains(result.Stderr, `left step-1 in place: "shard" is open`) || !strings.Contains(result.Stdout, `"in_use"`) {
		t.Errorf("it says %+v", result)
	}
	if states := statesOf(t, b.Path("job")); states != "step-1:uncommitted" {
		t.Errorf("the parent holds %s", states)
	}
	a.Kill()
	rig.Eventually(t, "a dead mount's directory is set aside", func() bool {
		return strings.Contains(rig.Run(t, "crfs", "latest", "--set-aside", b.Path("job")).Stderr, "renamed step-1")
	})
	if strings.Contains(server.Log(), "a session expired") {
		t.Error("that took a whole lease")
	}
}

// serveWatched starts a server, and returns a way to fetch its /healthz and /metrics.
func serveWatched(t *testing.T, size string, args ...string) (*rig.Server, func(page string) (int, string)) {
	address := fmt.Sprint("127.0.0.1:", rig.FreePort(t))
	server := rig.Serve(t, rig.ServerOptions{Size: size, Args: append(args, "--metrics", address)})
	return server, func(page string) (int, string) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+address+page, nil)
		check(t, err)
		reply, err := http.DefaultClient.Do(request)
		check(t, err)
		body, err := io.ReadAll(reply.Body)
		check(t, errors.Join(err, reply.Body.Close()))
		return reply.StatusCode, string(body)
	}
}

func TestCheckpointWaitsForRoomAreUsefulAndVisible(t *testing.T) {
	drain := testenv.Dir(t) + "/drain"
	check(t, os.Mkdir(drain, 0o755))
	server, fetch := serveWatched(t, "64M", "--drain", drain)
	mount := rig.Mount(t, "--server", server.URL("tcp"))
	putFile(t, mount.Path("job/1/data"), []byte("x\n"))
	commitDir(t, mount.Path("job/1"))
	rig.Must(t, "crfs", "wait", mount.Path("job/1"))
	check(t, os.Rename(drain, drain+".away"))
	if err := os.WriteFile(mount.Path("big"), make([]byte, 64<<20), 0o644); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("with 2 bytes to evict, filling the store gave %v", err)
	}
	check(t, os.Remove(mount.Path("big")))
	awaitReleases(t, mount)

	putFile(t, mount.Path("job/2/data"), make([]byte, 32<<20))
	commitDir(t, mount.Path("job/2"))
	writer := rig.Launch{}.Start(t, "dd", "if=/dev/zero", "of="+mount.Path("big"), "bs=1M", "count=32", "conv=fsync")
	rig.Eventually(t, "the server says why writers wait", func() bool {
		status, cause := fetch("/healthz")
		return status == http.StatusServiceUnavailable && strings.Contains(cause, "wait for room") && strings.Contains(cause, drain)
	})
	if _, metrics := fetch("/metrics"); !strings.Contains(metrics, "crfsd_server_checkpoints_writers_waiting 1") {
		t.Errorf("the metrics are:\n%s", metrics)
	}
	check(t, os.Rename(drain+".away", drain))
	if result := writer.Wait(); result.Code != 0 {
		t.Fatalf("the writer ended with %+v", result)
	}
	rig.Eventually(t, "the server is well", func() bool { status, _ := fetch("/healthz"); return status == http.StatusOK })
}

func TestCheckpointServerIsUnwellWithoutMetadataBudget(t *testing.T) {
	config := testenv.Dir(t) + "/crfsd.toml"
	check(t, os.WriteFile(config, []byte("[limits]\nmetadata = \"64K\"\n"), 0o644))
	server, fetch := serveWatched(t, "32M", "--config", config)
	mount := rig.Mount(t, "--server", server.URL("tcp"))
	check(t, os.Mkdir(mount.Path("many"), 0o755))
	for i := 0; os.Mkdir(mount.Path("many", fmt.Sprint(i)), 0o755) == nil; {
		i++
	}
	if status, cause := fetch("/healthz"); status != http.StatusServiceUnavailable || !strings.Contains(cause, "metadata budget") {
		t.Errorf("with the budget spent, /healthz gives %d, %s", status, cause)
	}
	check(t, os.RemoveAll(mount.Path("many")))
	if status, cause := fetch("/healthz"); status != http.StatusOK {
		t.Errorf("with room again, /healthz gives %d, %s", status, cause)
	}
}

func TestCheckpointsOfSeveralJobsShareTheDrainAndTheStore(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "64M", Args: []string{"--drain", testenv.TmpfsDir(t)}})
	mount := rig.Mount(t, "--server", server.URL("tcp"))
	sparse := mount.Path("quiet/1")
	putFile(t, sparse+"/data", testenv.Bytes(0, 4<<20))
	check(t, os.Truncate(sparse+"/data", 1<<50))
	commitDir(t, sparse)
	for step := range 12 {
		dir := mount.Path("busy", fmt.Sprint(step))
		putFile(t, dir+"/data", testenv.Bytes(uint64(step), 8<<20))
		commitDir(t, dir)
	}
	rig.Must(t, "crfs", "wait", mount.Path("busy/11"))
	rig.Must(t, "crfs", "wait", sparse)
	if quiet, busy := statesOf(t, mount.Path("quiet")), statesOf(t, mount.Path("busy")); quiet != "1:drained" || !strings.HasPrefix(busy, "0:evicted") {
		t.Errorf("the quiet job has %s, and the busy one %s", quiet, busy)
	}
}
