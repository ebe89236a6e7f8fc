package e2e

import (
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// steadyJob writes, syncs and reads back one piece at a time, and prints a dot for each.
// It is a process: while a server is stopped, the test could start no other with such a file open.
type steadyJob struct {
	*rig.Process
	t *testing.T
}

const steadyProgram = `
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
file, count = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT, 0o644), 0
while not signal.sigtimedwait([signal.SIGTERM], 0.02):
    piece, offset, count = os.urandom(1 << 18), count % 4 << 18, count + 1
    os.pwrite(file, piece, offset)
    os.fsync(file)
    assert os.pread(file, len(piece), offset) == piece
    print(".", end="", flush=True)
os.close(file)`

func startSteadyJob(t *testing.T, path string, uid uint32) steadyJob {
	launch := rig.Launch{Dir: "/"}
	if uid != 0 {
		launch.User = &syscall.Credential{Uid: uid, Gid: uid}
	}
	j := steadyJob{launch.Start(t, testenv.Program(t, "/usr/bin/python3", "python3"), "-c", steadyProgram, path), t}
	j.expectProgress()
	return j
}

// expectProgress waits for a piece that begins after it is called.
func (j steadyJob) expectProgress() {
	j.t.Helper()
	before := len(j.Stdout())
	rig.Eventually(j.t, "the job goes on", func() bool { return len(j.Stdout()) >= before+2 || !j.Running() })
	if !j.Running() {
		j.t.Fatalf("the job failed: %s", j.Log())
	}
}

func (j steadyJob) finish() {
	j.t.Helper()
	j.expectProgress()
	j.Stop()
}
