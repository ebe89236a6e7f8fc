package e2e

import (
	"math"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// As in testdata/scenarios.c.
const (
	block, small = 128 << 10, 1000
	begun        = block + small
	oneFileBytes = 24 * block
)

// traffic is how bytes have reached a mount.
type traffic struct{ intercepted, requested, requests, refused int }

func trafficOf(t testing.TB, mount *rig.Mounted) traffic {
	t.Helper()
	stats := statsOf(t, mount.Dir)
	count := func(name string) int {
		sample, known := stats["fuse_"+name+"_total"]
		if !known {
			t.Fatalf("crfs stats lacks %s", name)
		}
		return int(sample.Value)
	}
	return traffic{count("intercepted_bytes"), count("write_request_bytes"), count("write_requests"), count("rings_refused")}
}

// trafficDuring returns what work adds.
func trafficDuring(t testing.TB, mount *rig.Mounted, work func()) traffic {
	t.Helper()
	a := trafficOf(t, mount)
	work()
	b := trafficOf(t, mount)
	return traffic{b.intercepted - a.intercepted, b.requested - a.requested, b.requests - a.requests, b.refused - a.refused}
}

func expectIntercepted(t testing.TB, got traffic, least, most int) {
	t.Helper()
	if got.intercepted < least || got.intercepted > most || got.intercepted+got.requested == 0 {
		t.Errorf("the mount saw %+v, want %d to %d bytes intercepted", got, least, most)
	}
}

// within returns launch with a new directory beneath dir as its own.
func within(t *testing.T, launch rig.Launch, dir string) rig.Launch {
	launch.Dir = freshDir(t, dir)
	return launch
}

const unbounded = math.MaxInt

// scenarios says how many bytes each must send through rings.
var scenarios = []struct {
	name        string
	least, most int
}{
	{"every-call", begun + 120*(block-1), unbounded},
	{"dup", begun + 2*block + 100*small, unbounded},
	{"dup2", 3*begun + 3*block, unbounded},
	{"fork", 2*begun + 30*block, unbounded}, // the end of the child may cost the parent a part of a write
	{"vfork", 2*begun + block, unbounded},
	{"exec", 3 * block, unbounded},
	{"close-range", begun + block, unbounded},
	{"raw-close", begun + block, unbounded},
	{"racing-close", 10 * (begun + 6*block), unbounded},
	{"racing-raw-close", 10 * (begun + 6*block), unbounded},
	{"threads-on-one-file", begun + 4096, unbounded},
	{"threads-on-their-own-files", 20 * begun, unbounded},
	{"signal-handlers", begun + 500*4096, unbounded},
	{"cancelled-thread", begun + 4*block, unbounded},
	{"looks-between-writes", begun + 200*small + block, unbounded},
	{"mappings", 2 * begun, 2 * begun},
	{"raw-mapping", begun, begun},
	{"kernel-copies", 3 * begun, 3 * begun},
	{"appends", 2*begun + small, 2*begun + small},
	{"append-flag", begun, begun},
	{"lock-from-the-end", begun, begun},
	{"overwrites-in-turn", 2*block + 2000*small, 2*block + 3000*small}, // two of three writers
	{"many-files", 17 * begun, 17 * begun},                             // a process has 16 rings
	{"small-files", 0, 0},
	{"size-limit", 0, 0},
	{"streams", 0, 0},
}

func TestRunScenarios(t *testing.T) {
	mount := posixShm.mount(t)
	for _, build := range []struct{ name, cflags string }{
		{"plain", ""},
		{"ASan and UBSan", "-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"},
		{"TSan", "-O1 -g -fsanitize=thread"},
	} {
		t.Run(build.name, func(t *testing.T) {
			cflags := strings.Fields(build.cflags)
			program, run := rig.Compile(t, "scenarios.c", append([]string{"-O1"}, cflags...)...), rig.UnderRun(t, cflags...)
			// ASan trips over its own marks on the stack when it ends a cancelled thread's signal stack.
			run.Env = []string{"ASAN_OPTIONS=verify_asan_link_order=0:use_sigaltstack=0"}
			if build.name == "TSan" { // it must come before any library that it watches
				tsan := strings.TrimSpace(rig.Must(t, "cc", "-print-file-name=libtsan.so"))
				run = rig.Launch{Env: []string{"LD_PRELOAD=" + tsan + ":" + filepath.Dir(run.Prefix[0]) + "/libcrfs.so", "TSAN_OPTIONS=halt_on_error=1 atexit_sleep_ms=0"}}
			}
			for _, s := range scenarios {
				t.Run(s.name, func(t *testing.T) {
					if build.cflags == "" { // this shows that it expects what Linux does
						within(t, rig.Launch{}, testenv.TmpfsDir(t)).Must(t, program, s.name)
						within(t, run, testenv.TmpfsDir(t)).Must(t, program, s.name)
					}
					run := within(t, run, mount.Dir)
					expectIntercepted(t, trafficDuring(t, mount, func() { run.Must(t, program, s.name) }), s.least, s.most)
					rig.Must(t, "rm", "-r", run.Dir)
				})
			}
		})
	}
	rig.Eventually(t, "the rings are let go", func() bool { return statsOf(t, mount.Dir)["fuse_rings"].Value == 0 })
	mount.Unmount()
}

func TestRunGivesStreamsFewerRequests(t *testing.T) {
	mount, program := posixShm.mount(t), rig.Compile(t, "scenarios.c")
	requests := func(launch rig.Launch) int {
		launch = within(t, launch, mount.Dir)
		got := trafficDuring(t, mount, func() { launch.Must(t, program, "streams") })
		expectFile(t, launch.Dir+"/unclosed", []byte("flushed at exit"))
		return got.requests
	}
	if with, without := requests(rig.UnderRun(t)), requests(rig.Launch{}); with > 20 || without < 200 {
		t.Errorf("4 MB took %d requests with the library, and %d without", with, without)
	}
}

func TestRunLosesNoUpdateUnderLocksAcrossMounts(t *testing.T) {
	c, program := newTwoNodes(t, rig.ServerOptions{}), rig.Compile(t, "scenarios.c")
	var counters []*rig.Process
	for _, node := range []*rig.Mounted{c.a, c.b} {
		run := rig.UnderRun(t)
		run.Dir = node.Dir
		counters = append(counters, run.Start(t, program, "count-under-a-lock"))
	}
	for i, node := range []*rig.Mounted{c.a, c.b} {
		expectEqual(t, "a counter's end", counters[i].Wait(), rig.Result{})
		expectIntercepted(t, trafficOf(t, node), block+100, block+100)
	}
	expectEqual(t, "the count", textAt(t, openFile(t, c.a.Path("count"), 0), 0, 1)[0], 200)
}
