package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/libc"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// soakJobVariable has the test binary run the soakJob whose seed it gives.
const soakJobVariable = "_CRFS_SOAK_JOB"

// Besides its last checkpoint, a job keeps every keptEvery-th for so many generations.
const keptEvery, keptFor = 8, 64

// soakJob rotates checkpoints with calls that would fail, or leave wrong
// bytes, if any took effect twice, late or never.
type soakJob struct {
	seed       uint64
	own, other string // its directory, on its own node and on another
}

// soakStep is a write, after which the file may be cut in the middle of it.
type soakStep struct {
	offset int
	data   []byte
	cutAt  int // 0 for no cut
}

// plan returns how a checkpoint is made, and what it then holds.
func (j soakJob) plan(generation int) (steps []soakStep, contents []byte) {
	random := rand.New(rand.NewPCG(j.seed, uint64(generation)))
	for i := range 12 {
		step := soakStep{offset: random.IntN(1 << 20), data: testenv.Bytes(random.Uint64(), 1+random.IntN(1<<random.IntN(21)))}
		contents = append(contents, make([]byte, max(0, step.offset+len(step.data)-len(contents)))...)
		if copy(contents[step.offset:], step.data); i%5 == 4 {
			step.cutAt = step.offset + len(step.data)/2 + 1
			contents = slices.Clip(contents[:step.cutAt])
		}
		steps = append(steps, step)
	}
	return steps, contents
}

// run prints a line for each checkpoint that is acknowledged, until SIGTERM.
func (j soakJob) run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for generation := 1; ctx.Err() == nil && err == nil; generation++ {
		steps, contents := j.plan(generation)
		if err := j.save(generation, steps); err != nil {
			return err
		}
		fmt.Println(generation)
		err = j.verify(generation, contents)
		if previous := generation - 1; previous%keptEvery != 0 {
			err = errors.Join(err, j.remove(previous))
		}
		if oldest := generation - keptFor; oldest > 0 && oldest%keptEvery == 0 {
			_, contents = j.plan(oldest)
			err = errors.Join(err, j.verify(oldest, contents), j.remove(oldest))
		}
	}
	return err
}

func (j soakJob) save(generation int, steps []soakStep) error {
	dir := fmt.Sprint(j.own, "/", generation)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	file, err := os.OpenFile(dir+"/tmp", os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	for _, step := range steps {
		if _, err = libc.Of(file).WriteAt(step.data, int64(step.offset)); err == nil && step.cutAt > 0 {
			err = file.Truncate(int64(step.cutAt))
		}
		if err != nil {
			break
		}
	}
	return errors.Join(err, file.Close(), os.Rename(dir+"/tmp", dir+"/state"))
}

func (j soakJob) remove(generation int) error {
	dir := fmt.Sprint(j.own, "/", generation)
	return errors.Join(syscall.Unlink(dir+"/state"), syscall.Rmdir(dir))
}

func (j soakJob) verify(generation int, want []byte) error {
	path := fmt.Sprint(j.other, "/", generation, "/state")
	got, err := os.ReadFile(path)
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("%s holds %d bytes that are not the %d written", path, len(got), len(want))
	}
	return err
}

// runningJob is a soakJob in a process of its own. Every exec by this one would
// flush a file held here, and so wait for the very server that it is about to start.
type runningJob struct {
	soakJob
	*rig.Process
}

func startSoakJob(t *testing.T, seed uint64, own, other *rig.Mounted) runningJob {
	self, err := os.Executable()
	check(t, err)
	job := soakJob{seed, own.Path(fmt.Sprint(seed)), other.Path(fmt.Sprint(seed))}
	check(t, os.Mkdir(job.own, 0o755))
	return runningJob{job, rig.Launch{Env: []string{fmt.Sprint(soakJobVariable, "=", seed)}}.Start(t, self, job.own, job.other)}
}

// acknowledged returns the number of the job's last checkpoint.
func (j runningJob) acknowledged() int { return strings.Count(j.Stdout(), "\n") }

// verifyAndRemove reads all that a job that has ended was keeping.
func (j runningJob) verifyAndRemove(t *testing.T) {
	t.Helper()
	last := j.acknowledged()
	for generation := max(1, last-keptFor+1); generation <= last; generation++ {
		if generation == last || generation%keptEvery == 0 {
			_, want := j.plan(generation)
			check(t, j.verify(generation, want))
		}
	}
	check(t, os.RemoveAll(j.other))
}
