package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// pythonUnderRun is python, with a few more words for its script.
func pythonUnderRun(t *testing.T, script string, args ...string) *rig.Process {
	t.Helper()
	const prelude = `
import errno
def begin(path):
    fd = create(path); os.write(fd, b'a' * (128 << 10)); os.write(fd, b'b' * 1000)
    return fd
def outcome(call, *args):
    try: call(*args)
    except OSError as error: return errno.errorcode[error.errno]
    return 'ok'
`
	return launchPython(t, rig.UnderRun(t), prelude+script, args...)
}

// begunFile is what the script's begin writes.
var begunFile = []byte(strings.Repeat("a", block) + strings.Repeat("b", small))

// finish lets a script proceed to its end, and returns what it printed meanwhile.
func finish(t *testing.T, script *rig.Process) string {
	t.Helper()
	script.Signal(syscall.SIGUSR1)
	result := script.Wait()
	if result.Code != 0 {
		t.Fatalf("the script gave %+v", result)
	}
	return strings.TrimSpace(strings.ReplaceAll(result.Stdout, "ready\n", ""))
}

// step lets a script proceed until it is ready again.
func step(t *testing.T, script *rig.Process) {
	t.Helper()
	before := script.Log()
	script.Signal(syscall.SIGUSR1)
	rig.Eventually(t, "the script is ready again", func() bool { return script.Log() != before })
	expectEqual(t, "what the script printed", script.Log(), before+"ready\n")
}

// Nothing else asks about the file, and the mount is killed before it would look by itself.
func TestRunPublishesWhatIsInARing(t *testing.T) {
	for name, publish := range map[string]string{
		"rename of the file":      "os.rename('d/tmp', 'd/f')",
		"rename of its directory": "os.rename('d', 'e')",
		"link":                    "os.link('d/tmp', 'd/f')",
		"fsync":                   "os.fsync(fd)",
	} {
		t.Run(name, func(t *testing.T) {
			c := newTwoNodes(t, crashable)
			script := pythonUnderRun(t, "os.chdir(args[0]); os.mkdir('d'); fd = begin('d/tmp'); proceed(); os.write(fd, b'c' * 1000); os.write(fd, b'end'); "+
				publish+"; os.kill(int(args[1]), signal.SIGKILL)", c.a.Dir, fmt.Sprint(c.a.PID()))
			rig.Eventually(t, "the ring is in use", func() bool { return trafficOf(t, c.a).intercepted == begun })
			finish(t, script)
			path := strings.TrimSpace(rig.Must(t, "find", c.b.Dir, "-type", "f", "-print", "-quit"))
			expectFile(t, path, fmt.Append(begunFile[:begun:begun], strings.Repeat("c", 1000), "end"))
		})
	}
}

func TestRunCommitsWhatIsInARing(t *testing.T) {
	c := newTwoNodes(t, rig.ServerOptions{})
	check(t, os.MkdirAll(c.a.Path("job/tmp"), 0o755))
	check(t, os.Mkdir(c.a.Path("job/open"), 0o755))
	rig.Must(t, "crfs", "policy", "--commit-on-rename", "step-*", c.a.Path("job"))
	writer := pythonUnderRun(t, "os.chdir(args[0]); begin('open/f'); fd = begin('tmp/f'); proceed(); os.close(fd); os.rename('tmp', 'step-1')", c.a.Path("job"))
	rig.Must(t, "crfs", "commit", "--snapshot", c.a.Path("job/open"), c.a.Path("snapshot"))
	expectFile(t, c.b.Path("snapshot/f"), begunFile)
	finish(t, writer)
	commitDir(t, c.a.Path("job/step-1"))
	expectFile(t, latestOf(t, c.b.Path("job"))+"/f", begunFile)
	expectIntercepted(t, trafficOf(t, c.a), 2*begun, 2*begun)
}

func TestRunReportsAFullStore(t *testing.T) {
	// It is the other open that learns of the failure, just after a write through the ring.
	for name, learn := range map[string]string{"fsync": "os.fsync, other", "close": "os.close, other", "rename": "os.rename, 'f', 'g'"} {
		t.Run(name, func(t *testing.T) {
			mount := rig.Mount(t, "--server", rig.Serve(t, rig.ServerOptions{Size: "32M"}).URL("shm"))
			script := pythonUnderRun(t, `
os.chdir(args[0]); fd = begin('f'); other = os.open('f', os.O_WRONLY); proceed()
filler = create('filler')
for size in 1 << 20, 64 << 10:
    while outcome(os.write, filler, bytes(size)) == outcome(os.fsync, filler) == 'ok': pass
    filler = create(f'filler{size}')
os.write(fd, bytes(900 << 10))
print(outcome(`+learn+`), outcome(os.write, fd, b'x'), outcome(os.fsync, fd), outcome(os.close, fd))`, mount.Dir)
			expectEqual(t, "outcomes", finish(t, script), "ENOSPC ENOSPC ENOSPC ENOSPC")
			expectIntercepted(t, trafficOf(t, mount), 8<<20, unbounded)
		})
	}
	t.Run("write", func(t *testing.T) {
		mount := rig.Mount(t, "--server", rig.Serve(t, rig.ServerOptions{Size: "32M"}).URL("shm"), "--pool-size=8M")
		script := pythonUnderRun(t, `
fd = begin(args[0]); proceed()
for _ in range(1000):
    if (first := outcome(os.write, fd, bytes(300000))) != 'ok': break
print(first, outcome(os.write, fd, b'x'), outcome(os.fsync, fd), outcome(os.close, fd))`, mount.Path("f"))
		expectEqual(t, "outcomes", finish(t, script), "ENOSPC ENOSPC ENOSPC ENOSPC")
		expectIntercepted(t, trafficOf(t, mount), 8<<20, unbounded)
	})
}

func TestRunWritersThatWaitForRoomHoldUpNobody(t *testing.T) {
	mount, makeRoom := fullStore(t)
	source, want := testenv.Dir(t)+"/source", testenv.Bytes(1, 40<<20)
	putFile(t, source, want)
	run := rig.UnderRun(t)
	writer, doomed := run.Start(t, "dd", "if="+source, "of="+mount.Path("f"), "bs=1M"), run.Start(t, "dd", "if="+source, "of="+mount.Path("doomed"), "bs=1M")
	awaitDeferred(t, mount, 2)
	rig.Eventually(t, "both wait in the kernel", func() bool { return statsOf(t, mount.Dir)["fuse_waiting_requests"].Value == 2 })
	rig.Must(t, "stat", mount.Path("f"))
	rig.Must(t, "mv", mount.Path("other/tmp"), mount.Path("other/1"))
	commitDir(t, mount.Path("other/1"))
	doomed.Kill()
	expectEqual(t, "the writer still waits", writer.Running(), true)
	expectIntercepted(t, trafficOf(t, mount), 1<<20, unbounded)

	makeRoom()
	expectEqual(t, "the writer's status", writer.Wait().Code, 0)
	expectFile(t, mount.Path("f"), want)
}

func TestRunKeepsTheWritesOfAKilledWriterUncommitted(t *testing.T) {
	c := newTwoNodes(t, rig.ServerOptions{})
	const die = "os.write(fd, b'end'); os.kill(os.getpid(), signal.SIGKILL)\n"
	for name, script := range map[string]string{
		"kill":            "fd = begin(args[0]); proceed(); " + die,
		"a handler exits": "fd = begin(args[0]); proceed(); os.write(fd, b'end'); os._exit(143)",
		"a child dies":    "fd = create(args[0]); proceed()\nif os.fork() == 0: os.write(fd, b'a' * (128 << 10) + b'b' * 1000); " + die + "os.wait(); os.close(fd)",
	} {
		t.Run(name, func(t *testing.T) {
			check(t, os.MkdirAll(c.b.Path(name, "tmp"), 0o755))
			rig.Must(t, "crfs", "policy", "--commit-on-rename", "step-*", c.b.Path(name))
			expectIntercepted(t, trafficDuring(t, c.a, func() {
				writer := pythonUnderRun(t, script, c.a.Path(name, "tmp/f"))
				check(t, os.Rename(c.b.Path(name, "tmp"), c.b.Path(name, "step-1")))
				writer.Signal(syscall.SIGUSR1)
				writer.Wait()
				awaitReleases(t, c.a)
			}), begun+3, begun+3)
			expectFile(t, c.b.Path(name, "step-1/f"), fmt.Append(begunFile[:begun:begun], "end"))
			expectStatus(t, cmdline.NoCheckpoint, "", "latest", c.b.Path(name))
			if problem := listOf(t, c.b.Path(name))[0].Problem; !strings.Contains(problem, "killed") {
				t.Errorf("the list says %q", problem)
			}
		})
	}
}

func TestRunOutlivesItsMount(t *testing.T) {
	// The mount dies while the ring is in use, so the writer has no cause to wake it.
	const kill = "fd = begin(args[0]); os.fsync(fd); proceed(); os.write(fd, b'x'); os.kill(int(args[1]), signal.SIGKILL); proceed()\n"
	start := func(t *testing.T, script string, args ...string) (*rig.Mounted, *rig.Process) {
		mount := posixDir.mount(t)
		writer := pythonUnderRun(t, kill+script, append([]string{mount.Path("f"), fmt.Sprint(mount.PID())}, args...)...)
		expectIntercepted(t, trafficOf(t, mount), begun, begun)
		step(t, writer)
		mount.Wait()
		return mount, writer
	}
	t.Run("writes fail", func(t *testing.T) {
		_, writer := start(t, `
for _ in range(100):
    if (first := outcome(os.write, fd, bytes(300000))) != 'ok': break
print(first, outcome(os.write, fd, b'x'), outcome(os.fsync, fd), outcome(os.close, fd))`)
		expectEqual(t, "outcomes", finish(t, writer), "ENOTCONN ENOTCONN ENOTCONN ENOTCONN")
	})
	for name, closeIt := range map[string]string{"close": "outcome(os.close, fd)", "close_range": "os.closerange(fd, fd + 1)"} {
		t.Run("another file after "+name, func(t *testing.T) {
			local := testenv.Dir(t) + "/f"
			_, writer := start(t, closeIt+"; assert begin(args[2]) == fd", local)
			finish(t, writer)
			expectFile(t, local, begunFile)
		})
	}
	t.Run("the same file on the next mount", func(t *testing.T) {
		mount, writer := start(t, "outcome(os.close, fd); proceed(); os.truncate(args[0], 0); assert begin(args[0]) == fd; os.close(fd)")
		step(t, writer)
		mount.Remount()
		finish(t, writer)
		expectFile(t, mount.Path("f"), begunFile)
		expectIntercepted(t, trafficOf(t, mount), begun, begun)
	})
	t.Run("a wait for the ring ends", func(t *testing.T) {
		mount := posixDir.mount(t)
		writer := pythonUnderRun(t, "fd = begin(args[0]); os.fsync(fd); proceed()\nwhile outcome(os.pwrite, fd, bytes(1 << 20), 0) == 'ok': pass", mount.Path("f"))
		expectIntercepted(t, trafficOf(t, mount), begun, begun)
		mount.Pause()
		writer.Signal(syscall.SIGUSR1)
		rig.Eventually(t, "the writer waits", func() bool {
			call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", writer.PID())) // else it has ended, which the wait reports
			return strings.HasPrefix(string(call), fmt.Sprint(syscall.SYS_IOCTL, " "))
		})
		mount.Kill()
		expectEqual(t, "the writer's status", writer.Wait().Code, 0)
	})
}

func TestRunUsesFUSEPastTheBoundOfAMount(t *testing.T) {
	const rings, each, processes = 512, 16, 512/16 + 1
	mount := posixDir.mount(t)
	script := pythonUnderRun(t, `
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
for process in range(int(args[1])):
    done, tell = os.pipe()
    if os.fork() == 0:
        for file in range(int(args[2])): begin(f'{args[0]}/{process}-{file}')
        os.write(tell, b'x'); signal.sigwait([signal.SIGUSR1]); os._exit(0)
    os.close(tell); assert os.read(done, 1)
proceed()
for _ in range(int(args[1])): assert os.wait()[1] == 0`, mount.Dir, fmt.Sprint(processes), fmt.Sprint(each))
	expectEqual(t, "rings", statsOf(t, mount.Dir)["fuse_rings"].Value, rings)
	finish(t, script)
	expectEqual(t, "traffic", trafficOf(t, mount), traffic{intercepted: rings * begun, requested: each * begun, requests: 2 * each, refused: each})
	for _, name := range namesIn(t, mount.Dir) {
		expectFile(t, mount.Path(name), begunFile)
	}
	rig.Eventually(t, "the rings are let go", func() bool { return statsOf(t, mount.Dir)["fuse_rings"].Value == 0 })
}

// Each exec leaves a ring behind, bound to a file that stays open.
func TestRunUsesFUSEPastTheBoundOfAProcess(t *testing.T) {
	const lives, rings = 40, 32
	mount, run := posixDir.mount(t), rig.UnderRun(t)
	run.Env = []string{`LIFE=[ $1 -gt 0 ] || exit 0; printf "%131072s" ""; exec dash -c "$LIFE" - $(($1 - 1))`}
	run.Must(t, testenv.Program(t, "dash", "dash"), "-c", `exec >"$0"; exec dash -c "$LIFE" - $1`, mount.Path("f"), fmt.Sprint(lives))
	expectFile(t, mount.Path("f"), []byte(strings.Repeat(" ", lives*block)))
	got := trafficOf(t, mount)
	if expectIntercepted(t, got, block, rings*block); got.refused == 0 {
		t.Errorf("no ring was refused: %+v", got)
	}
}

func TestRunGarbageInARingFailsOnlyItsFile(t *testing.T) {
	mount := posixShm.mount(t)
	bystander := pythonUnderRun(t, "fd = begin(args[0]); proceed(); os.close(fd)", mount.Path("bystander"))
	for name, spoil := range map[string]string{
		"head":   "head.value += 1 << 40",
		"record": "ctypes.memset(at + 4096, 0xff, 2 << 20); head.value += 4096",
		"all":    "ctypes.memset(at, 0x5a, 4096 + (2 << 20))",
	} {
		script := pythonUnderRun(t, `
fd = begin(args[0]); os.fsync(fd)
at = next(int(line.split('-')[0], 16) for line in open('/proc/self/maps') if 'crfs-ring' in line)
head = ctypes.c_uint64.from_address(at)
proceed(); `+spoil+`
print(outcome(os.fsync, fd), outcome(os.write, fd, b'x'), outcome(os.close, fd))
os.close(begin(args[0] + ' next'))`, mount.Path(name))
		expectEqual(t, name, finish(t, script), "EIO EIO EIO")
		expectFile(t, mount.Path(name+" next"), begunFile)
	}
	finish(t, bystander)
	expectFile(t, mount.Path("bystander"), begunFile)
	expectIntercepted(t, trafficOf(t, mount), 7*begun, 7*begun)
}

// The kernel locks the last page to be told a size, and holds that lock while it
// waits for the page. The mount is stopped until both requests are on their way.
func TestRunTellsASizeWhileAnUnseenMappingReadsTheLastPage(t *testing.T) {
	testenv.Root(t)
	mount := posixDir.mount(t)
	script := pythonUnderRun(t, `
mount, SYS_mmap, SYS_futex = int(args[1]), int(args[2]), args[3]
libc, long = ctypes.CDLL(None), ctypes.c_long
libc.syscall.restype = long
fd = begin(args[0]); size = os.fstat(fd).st_size; proceed()
at = libc.syscall(*map(long, (SYS_mmap, 0, size, 1, 1, fd, 0)))
os.write(fd, b'c'); os.kill(mount, signal.SIGSTOP)
def state(path): return open(path).read().split()
while any(state(f'/proc/{mount}/task/{task}/stat')[2] != 'T' for task in os.listdir(f'/proc/{mount}/task')): pass
last = ctypes.create_string_buffer(2)
threads = [threading.Thread(target=os.fstat, args=[fd]), threading.Thread(target=libc.memcpy, args=[last, long(at + size - 1), long(2)])]
for thread in threads:
    thread.start()
    while state(f'/proc/self/task/{thread.native_id}/syscall')[0] in ('running', SYS_futex): time.sleep(0.001)
os.kill(mount, signal.SIGCONT)
for thread in threads: thread.join()
print(last.raw.decode())`, mount.Path("f"), fmt.Sprint(mount.PID()), fmt.Sprint(syscall.SYS_MMAP), fmt.Sprint(syscall.SYS_FUTEX))
	// No signal could end such a deadlock.
	defer time.AfterFunc(time.Minute, func() { t.Error("it hangs; forcing the mount off: ", syscall.Unmount(mount.Dir, syscall.MNT_FORCE)) }).Stop()
	expectEqual(t, "the last bytes", finish(t, script), "bc")
	expectIntercepted(t, trafficOf(t, mount), begun+1, begun+1)
}
