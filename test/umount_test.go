package e2e

import (
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func awaitPrinted(t *testing.T, process *rig.Process, texts ...string) {
	t.Helper()
	for _, text := range texts {
		rig.Eventually(t, process.String()+" prints "+text, func() bool { return strings.Contains(process.Log(), text) })
	}
}

// startBlockedWriter returns a process that has written 5 bytes, and is syncing
// them to a server that has been stopped.
func startBlockedWriter(t *testing.T, server *rig.Server, path string) *rig.Process {
	gate := testenv.Dir(t) + "/gate"
	writer := rig.Launch{}.Start(t, testenv.Program(t, "perl", "perl"), "-MIO::Handle", "-e", `
		open(F, ">", $ARGV[0]) && syswrite(F, "a") && F->sync or die;
		warn "opened"; select(undef, undef, undef, 0.01) until -e $ARGV[1];
		syswrite(F, "12345", 5) or die; warn "written"; F->sync or die`, path, gate)
	awaitPrinted(t, writer, "opened")
	server.Pause()
	check(t, os.WriteFile(gate, nil, 0o644))
	awaitPrinted(t, writer, "written")
	return writer
}

func TestUmountSaysWhatItWaitsForAndForceOvertakesIt(t *testing.T) {
	for _, attempt := range []string{"running", "interrupted", "signalled"} {
		t.Run(attempt, func(t *testing.T) {
			server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
			mount := rig.Mount(t, "--server", server.URL("tcp"), "--timeout", "1h")
			check(t, os.Mkdir(mount.Path("job"), 0o755))
			writer := startBlockedWriter(t, server, mount.Path("job/rank\x1b0"))
			if attempt == "signalled" {
				mount.Signal(syscall.SIGTERM)
			}
			plain := rig.Launch{}.Start(t, "crfs", "umount", mount.Dir)
			awaitPrinted(t, plain, `/job/rank\x1b0": 5 B: `, "server")
			if attempt == "interrupted" {
				plain.Kill()
			}

			rig.Must(t, "crfs", "umount", "--force", mount.Dir)
			if isMounted(mount.Dir) || writer.Wait().Code == 0 || mount.Wait().Code != 0 {
				t.Error("the mount stayed or failed, or the writer was told that all is well")
			}
			if attempt != "interrupted" {
				expectExit(t, plain.Wait(), cmdline.Failed, "forced off")
			}
		})
	}
}

func TestAnInterruptedUmountLeavesTheMount(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	mount := rig.Mount(t, "--server", server.URL("tcp"), "--timeout", "1h")
	startBlockedWriter(t, server, mount.Path("f")).Kill()
	plain := rig.Launch{}.Start(t, "crfs", "umount", mount.Dir)
	awaitPrinted(t, plain, mount.Path("f"))
	plain.Kill()
	statsOf(t, mount.Dir) // by its answer, the mount has seen the hang-up
	server.Signal(syscall.SIGCONT)
	awaitReleases(t, mount)
	expectFile(t, mount.Path("f"), []byte("a12345"))
	mount.Unmount()
}

func TestForceEndsAMountWhoseProcessIsStopped(t *testing.T) {
	testenv.Root(t)
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	mount := rig.Mount(t, "--server", server.URL("tcp"), "--timeout", "1h")
	writer := startBlockedWriter(t, server, mount.Path("f"))
	mount.Pause()
	expectExit(t, rig.Run(t, "crfs", "umount", mount.Dir), cmdline.Unreachable, "--force")
	rig.Must(t, "crfs", "umount", "--force", mount.Dir)
	if isMounted(mount.Dir) || writer.Wait().Code == 0 {
		t.Error("the mount stayed, or the writer was told that all is well")
	}
}

func TestForceEndsAProcessThatOutlivesItsUnmount(t *testing.T) {
	testenv.Root(t)
	mount, bound := rig.Mount(t, "--dir", testenv.Dir(t)), rig.MountPoint(t)
	check(t, syscall.Mount(mount.Dir, bound, "", syscall.MS_BIND, ""))
	plain := rig.Launch{}.Start(t, "crfs", "umount", mount.Dir)
	awaitPrinted(t, plain, "unmounted; waiting")
	rig.Must(t, "crfs", "umount", "--force", mount.Dir)
	expectEqual(t, "the mount's status", mount.Wait().Code, 0)
	expectExit(t, plain.Wait(), cmdline.Failed, "forced off")
	expectExit(t, rig.Run(t, "crfs", "umount", "--force", mount.Dir), cmdline.Failed, "not on a crfs mount")
}

func TestAWaitOnAFailingDrainIsVisibleFromEveryMount(t *testing.T) {
	mount, makeRoom := fullStore(t)
	address := loopbackAddress(t)
	idle := rig.Mount(t, mount.Args[0], mount.Args[1], "--metrics", address)
	writer := startFill(t, mount.Path("big"), 30)
	rig.Eventually(t, "the writer's mount gives both problems", func() bool {
		problem := statsOf(t, mount.Dir)["problem"].Text
		return strings.Contains(problem, "the drain fails") && strings.Contains(problem, "writes are waiting")
	})
	rig.Eventually(t, "the idle mount gives the server's", func() bool {
		status, body := httpGet(t, address, "/healthz")
		return status == http.StatusServiceUnavailable && strings.Contains(body, "the drain fails") &&
			strings.Contains(statsOf(t, idle.Dir)["problem"].Text, "the drain fails")
	})
	plain := rig.Launch{}.Start(t, "crfs", "umount", mount.Dir)
	awaitPrinted(t, plain, mount.Path("big")+": ", "the drain fails")
	plain.Kill()

	makeRoom()
	expectEqual(t, "the writer's status", writer.Wait().Code, 0)
	rig.Eventually(t, "all is well again", func() bool {
		status, _ := httpGet(t, address, "/healthz")
		return status == http.StatusOK && statsOf(t, mount.Dir)["problem"].Text == ""
	})
}
