package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestCheckpointsOutgrowAndOutliveTheStore(t *testing.T) {
	const restart = "melt.%.restart"
	s3, local := rig.ServeS3(t), testenv.Dir(t)
	writeLAMMPS(t, filepath.Join(local, restart))
	thermo := resumeLAMMPS(t, filepath.Join(local, restart))

	t.Run("directory", func(t *testing.T) {
		outgrowAndOutlive(t, rig.ServerOptions{Args: []string{"--drain", testenv.Dir(t)}}, restart, thermo, os.ReadFile)
	})
	t.Run("s3", func(t *testing.T) {
		options := rig.ServerOptions{Launch: rig.Launch{Env: s3.Env}, Args: []string{"--drain", "s3://" + s3.Bucket + "/site"}}
		outgrowAndOutlive(t, options, restart, thermo, func(url string) ([]byte, error) {
			object, err := s3.Client.GetObject(t.Context(), s3.Bucket, strings.TrimPrefix(url, "s3://"+s3.Bucket+"/"), minio.GetObjectOptions{})
			if err != nil {
				return nil, err
			}
			return io.ReadAll(object)
		})
	})
}

func outgrowAndOutlive(t *testing.T, options rig.ServerOptions, restart, thermo string, readCopy func(string) ([]byte, error)) {
	const storeBytes, stepBytes = 16 << 20, 5 << 20
	const steps = 5*storeBytes/stepBytes + 1
	options.Size = fmt.Sprint(storeBytes)
	server := rig.Serve(t, options)
	mount := rig.Mount(t, "--server", server.URL("shm"))
	stepDir := func(step int) string { return mount.Path("job", fmt.Sprint("step-", step)) }
	for step := range steps {
		putFile(t, stepDir(step)+"/data", testenv.Bytes(uint64(step), stepBytes))
		commitDir(t, stepDir(step))
	}
	check(t, os.Mkdir(stepDir(steps), 0o755))
	writeLAMMPS(t, filepath.Join(stepDir(steps), restart))
	commitDir(t, stepDir(steps))
	rig.Must(t, "crfs", "wait", stepDir(steps))

	if err := os.WriteFile(mount.Path("filler"), testenv.Bytes(0, storeBytes), 0o644); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the store gave %v", err)
	}
	checkpoints := listOf(t, mount.Path("job"))
	if len(checkpoints) != steps+1 || checkpoints[1].State != "evicted" {
		t.Fatalf("the full store lists %+v", checkpoints)
	}
	expectFile(t, stepDir(1)+"/data", testenv.Bytes(1, stepBytes))
	if copied, err := readCopy(checkpoints[2].Copy + "/data"); err != nil || !bytes.Equal(copied, testenv.Bytes(2, stepBytes)) {
		t.Errorf("without crfs, a copy reads as %d other bytes, %v", len(copied), err)
	}

	mount.Kill()
	server.Destroy()
	server.Restart()
	mount.Remount()
	expectLatest(t, stepDir(steps), "--verify", mount.Path("job"))
	if got := resumeLAMMPS(t, filepath.Join(stepDir(steps), restart)); got != thermo {
		t.Errorf("from the drain:\n%s\nfrom a local directory:\n%s", got, thermo)
	}
	for step := range steps {
		expectFile(t, stepDir(step)+"/data", testenv.Bytes(uint64(step), stepBytes))
	}
}

func TestCheckpointsWithAnUnreachableDrain(t *testing.T) {
	nobodyListens := rig.Launch{Env: rig.S3Env(rig.FreePort(t))}
	server := rig.Serve(t, rig.ServerOptions{Size: "32M", Launch: nobodyListens, Args: []string{"--drain", "s3://bucket"}})
	mount := rig.Mount(t, "--server", server.URL("shm"))
	job, step := mount.Path("job"), mount.Path("job/step")
	expectStatus(t, cmdline.Unreachable, "refused", "latest", job)
	putFile(t, step+"/data", []byte("kept"))
	commitDir(t, step)
	expectLatest(t, step, "--verify", job)
	rig.Eventually(t, "the drain has been tried", func() bool { return listOf(t, job)[0].Problem != "" })
	wait := fmt.Sprintf("%s wait --timeout=2s %s", rig.Binary(t, "crfs"), step)
	onTerminal := rig.Run(t, testenv.Program(t, "script", "bsdutils"), "-qec", wait, os.DevNull)
	if onTerminal.Code != int(cmdline.Busy) || !strings.Contains(onTerminal.Stdout, "0 B of 4 B (0%)") || !strings.Contains(onTerminal.Stdout, "refused") {
		t.Errorf("waiting on a terminal gave %+v", onTerminal)
	}
	if table := rig.Must(t, "crfs", "list", job); !strings.Contains(table, "draining 0% (") || !strings.Contains(table, "refused") {
		t.Errorf("the listing is:\n%s", table)
	}
}

// killedJob saves numbered checkpoints for ever, and prints each once committed.
const killedJob = `set -e
step=$3
while :; do
	step=$((step + 1))
	mkdir "$2/$step"
	for rank in 1 2 3; do seq -f "$step $rank %g" 40000 >"$2/$step/$rank"; done
	"$1" commit --wait=2m "$2/$step" >/dev/null
	echo $step
done`

func expectWholeStep(t *testing.T, job string, atLeast int) int {
	t.Helper()
	dir := latestOf(t, "--verify", "--set-aside", job)
	step, err := strconv.Atoi(filepath.Base(dir))
	if check(t, err); step < atLeast {
		t.Fatalf("step %d was committed, and %d is offered", atLeast, step)
	}
	for rank := 1; rank <= 3; rank++ {
		var want []byte
		for line := 1; line <= 40000; line++ {
			want = fmt.Appendln(want, step, rank, line)
		}
		expectFile(t, fmt.Sprint(dir, "/", rank), want)
	}
	return step
}

func TestCheckpointsSurviveKillsOfJobClientAndServer(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "16M", Args: []string{"--drain", testenv.Dir(t), "--grace=2s"}})
	mount := rig.Mount(t, "--server", server.URL("tcp"))
	job, random, step := mount.Path("job"), testenv.Rand(t), 0
	check(t, os.Mkdir(job, 0o755))
	rig.Must(t, "crfs", "policy", "--keep=2", "--prune-drain", job)
	for round := range testenv.Number(t, "CRFS_CHECKPOINT_KILLS", 9) {
		running := rig.Launch{}.Start(t, "sh", "-c", killedJob, "job", rig.Binary(t, "crfs"), job, fmt.Sprint(step))
		rig.Eventually(t, "the job commits", func() bool { return running.Log() != "" })
		time.Sleep(time.Duration(random.IntN(150)) * time.Millisecond)
		if !running.Running() {
			t.Fatalf("the job failed by itself: %+v", running.Wait())
		}
		switch round % 3 {
		case 1:
			mount.Kill()
		case 2:
			server.Restart()
		}
		running.Kill()
		if !mount.Running() {
			mount.Remount()
		}
		printed := strings.Fields(running.Wait().Stdout)
		acknowledged, err := strconv.Atoi(printed[len(printed)-1])
		check(t, err)
		step = expectWholeStep(t, job, acknowledged)
		rig.Must(t, "sh", "-c", `rm -rf "$0"/.set-aside-*`, job)
	}
	rig.Must(t, "crfs", "wait", latestOf(t, job))
	mount.Kill()
	server.Destroy()
	server.Restart()
	mount.Remount()
	expectWholeStep(t, job, step)
}
