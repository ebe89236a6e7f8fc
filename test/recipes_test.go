package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// writeRecipes puts each block of docs/jobs.md that names itself in a new directory, with
// mount in place of /ckpt. It also returns the commands that run job.sh, by their writer.
func writeRecipes(t *testing.T, mount string) (dir string, commands map[string]string) {
	page, err := os.ReadFile(filepath.Join(rig.SourceRoot(t), "docs/jobs.md"))
	check(t, err)
	dir, commands = testenv.Dir(t), map[string]string{"own": "./own.sh"}
	for _, block := range regexp.MustCompile("(?ms)^```\\w+\n((?:#!\\S+\n)?# (\\S+)\n.*?)^```$").FindAllStringSubmatch(string(page), -1) {
		// By a shell, since a file that this process is writing as another test forks cannot be run.
		rig.Launch{Stdin: strings.ReplaceAll(block[1], "/ckpt", mount)}.Must(t, "install", "/dev/stdin", filepath.Join(dir, block[2]))
	}
	for _, line := range regexp.MustCompile(`(?m)^\./job\.sh (\w+) .*`).FindAllStringSubmatch(string(page), -1) {
		commands[line[1]] = line[0]
	}
	return dir, commands
}

// recipe is a job of docs/jobs.md on a server that has a drain.
type recipe struct {
	t                    *testing.T
	server               *rig.Server
	mount                *rig.Mounted
	dir, parent, command string
	env                  []string
	// direct starts the program itself, without its script.
	direct func(steps int, args ...string) run
}

// run is a job under way.
type run struct {
	output func() string
	pids   func() []int // of those of its processes that are left
}

func newRecipe(t *testing.T, writer, program string, env ...string) *recipe {
	r := &recipe{t: t, server: rig.Serve(t, rig.ServerOptions{Size: "1G", Args: []string{"--drain", testenv.Dir(t)}})}
	r.mount = rig.Mount(t, "--server", r.server.URL("shm"))
	dir, commands := writeRecipes(t, r.mount.Dir)
	r.dir, r.parent, r.command = dir, r.mount.Path(writer), commands[writer]
	r.env = append([]string{"PATH=" + filepath.Dir(rig.Binary(t, "crfs")) + ":" + os.Getenv("PATH"), "OMP_NUM_THREADS=1", "TMPDIR=" + testenv.Dir(t)}, env...)
	r.direct = func(steps int, args ...string) run {
		p := r.launch(steps).Start(t, filepath.Join(dir, program), args...)
		var known []int
		return run{p.Log, func() []int {
			if p.Running() {
				known = descendants(p.PID())
			}
			return alive(known)
		}}
	}
	return r
}

func (r *recipe) launch(steps int) rig.Launch {
	return rig.Launch{Dir: r.dir, Env: append(slices.Clip(r.env), fmt.Sprint("STEPS=", steps))}
}

func descendants(pid int) []int {
	all := []int{pid}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list) // it may have ended
		for _, child := range strings.Fields(string(children)) {
			number, _ := strconv.Atoi(child)
			all = append(all, descendants(number)...)
		}
	}
	return all
}

func alive(pids []int) []int {
	return slices.DeleteFunc(slices.Clone(pids), func(pid int) bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		return err != nil || strings.Contains(string(stat), ") Z ")
	})
}

// Two ranks may print at once.
var stepLine, resultLine = regexp.MustCompile(`step (\d+)`), regexp.MustCompile(`result (-?[\d.]+)`)

func stepsOf(output string) (steps []int) {
	for _, match := range stepLine.FindAllStringSubmatch(output, -1) {
		step, _ := strconv.Atoi(match[1])
		steps = append(steps, step)
	}
	return steps
}

func (r *recipe) resultOf(output string) string {
	r.t.Helper()
	match := resultLine.FindStringSubmatch(output)
	if match == nil {
		r.t.Fatalf("the job gave no result:\n%s", output)
	}
	return match[1]
}

func (r *recipe) finish(job run) string {
	r.t.Helper()
	rig.Eventually(r.t, "the job ends", func() bool { return len(job.pids()) == 0 })
	awaitReleases(r.t, r.mount)
	return job.output()
}

// end signals a job as Slurm does, with SIGKILL after a while.
func (r *recipe) end(job run, signal syscall.Signal, grace time.Duration) string {
	for deadline := time.Now().Add(grace); len(job.pids()) > 0; time.Sleep(5 * time.Millisecond) {
		for _, pid := range job.pids() {
			if signal != 0 {
				_ = syscall.Kill(pid, signal) // it may have ended
			}
		}
		if signal = 0; time.Now().After(deadline) {
			signal = syscall.SIGKILL
		}
	}
	return r.finish(job)
}

// exercise runs the recipe as printed, and kills the program so many times by each signal. With
// that, with a step back and with a new server, it must end as it does when it is left alone.
func (r *recipe) exercise(random *rand.Rand, kills int) {
	t, asPrinted := r.t, 3
	r.resultOf(r.launch(asPrinted).Must(t, "bash", "-c", r.command))
	awaitReleases(t, r.mount)
	reached, began := asPrinted+1-r.slack(), 0
	for kill := range 2 * kills {
		last := latestOf(t, "--verify", r.parent)
		job := r.direct(1<<20, r.parent, last)
		var first, second time.Time
		for second.IsZero() {
			switch steps := stepsOf(job.output()); {
			case len(job.pids()) == 0:
				t.Fatalf("resuming from %s failed:\n%s", last, job.output())
			case len(steps) > 0 && first.IsZero():
				first, began = time.Now(), steps[0]
			case len(steps) > 0 && slices.Max(steps) > began:
				second = time.Now()
			}
			time.Sleep(time.Millisecond)
		}
		if began < reached {
			t.Fatalf("the job had reached step %d, and went on from %s with step %d", reached, last, began)
		}
		time.Sleep(time.Duration(random.Float64() * float64(min(second.Sub(first), 300*time.Millisecond)))) // a step is nearly all save
		reached = slices.Max(stepsOf(r.end(job, []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM}[kill%2], time.Duration(random.IntN(300))*time.Millisecond))) - r.slack()
	}
	steps := reached + 4
	want := r.resultOf(r.finish(r.direct(steps+2, testenv.Dir(t))))
	r.resultOf(r.finish(r.direct(steps, r.parent, latestOf(t, "--verify", r.parent))))
	var kept []string
	rig.Eventually(t, "retention keeps up", func() bool {
		kept = nil
		for _, cp := range listOf(t, r.parent) {
			if cp.State != "uncommitted" {
				kept = append(kept, filepath.Join(r.parent, cp.Name))
			}
		}
		return len(kept) <= 3
	})
	again := r.finish(r.direct(steps+1, r.parent, kept[0]))
	if r.resultOf(again); stepsOf(again)[0] > steps {
		t.Errorf("%s was no step back from %d:\n%s", kept[0], steps, again)
	}

	rig.Must(t, "crfs", "wait", latestOf(t, r.parent))
	r.mount.Kill()
	r.server.Destroy()
	r.server.Restart()
	r.mount.Remount()
	adopted := latestOf(t, "--verify", r.parent)
	output := r.finish(r.direct(steps+2, r.parent, adopted)) // which sets no policy
	if got := r.resultOf(output); got != want || stepsOf(output)[0] < steps+2-r.slack() {
		t.Errorf("from %s, the result is %s, and without a break %s:\n%s", adopted, got, want, output)
	}
	if cp := listOf(t, r.parent); !slices.ContainsFunc(cp, func(cp listed) bool { return cp.State == "draining" || cp.State == "drained" }) {
		t.Errorf("the new server has committed nothing: %+v", cp)
	}
	t.Logf("%d kills in %d steps", 2*kills, steps)
}

// slack is 1 for LAMMPS, which also prints the step that it resumes from.
func (r *recipe) slack() int { return strings.Count(r.command, "lammps") }

func TestTheRecipeForAProgramOfYourOwn(t *testing.T) {
	t.Parallel()
	newRecipe(t, "own", "simulate.sh").exercise(testenv.Rand(t), testenv.Number(t, "CRFS_JOB_KILLS", 4))
}

func TestTheRecipeForLAMMPS(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "lmp", "lammps")
	newRecipe(t, "lammps", "melt.sh", "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_rmaps_base_oversubscribe=1",
		"OMPI_MCA_hwloc_base_binding_policy=none", "OMPI_MCA_mpi_yield_when_idle=1", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader", "OMPI_MCA_oob_tcp_if_include=lo",
		"OMPI_MCA_btl_vader_backing_directory="+testenv.Dir(t),
	).exercise(testenv.Rand(t), testenv.Number(t, "CRFS_JOB_KILLS", 1))
}
