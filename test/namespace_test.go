package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

var tenant = &syscall.Credential{Uid: 2008, Gid: 2008, Groups: []uint32{3000}}

// container starts programs in user, mount, pid and network namespaces of their
// own. They see source, a directory of mount, at the path returned, and not the rest.
func container(t *testing.T, mount *rig.Mounted, source, options string) (rig.Launch, string) {
	inside := testenv.Dir(t)
	return rig.Launch{User: tenant, Prefix: []string{
		testenv.Program(t, "unshare", "util-linux"), "-Urmnpf", "--mount-proc", "--kill-child", "sh", "-ec",
		`mount --no-canonicalize --bind -o "$1" "$2" "$3"; mount --no-canonicalize -t tmpfs none "$4"; shift 4; exec "$@"`,
		"-", options, source, inside, filepath.Dir(mount.Dir),
	}}, inside
}

// sharedMount has a directory "site/job" that belongs to the tenant.
func sharedMount(t *testing.T) (*rig.Server, *rig.Mounted) {
	testenv.Root(t)
	allowed := rig.Launch{User: tenant}.Run(t, testenv.Program(t, "unshare", "util-linux"), "-Urmn", "true").Code == 0
	testenv.Require(t, allowed, "let ordinary users make user namespaces")
	server := rig.Serve(t, rig.ServerOptions{Size: "64M"})
	mount := rig.Mount(t, "--server", server.URL("tcp"), "--allow-other")
	check(t, os.MkdirAll(mount.Path("site/job"), 0o755))
	rig.OwnedBy(t, rig.Launch{User: tenant}, mount.Path("site/job"))
	return server, mount
}

func expectExit(t *testing.T, result rig.Result, code cmdline.ExitCode, mention string) {
	t.Helper()
	if result.Code != int(code) || !strings.Contains(result.Stderr, mention) {
		t.Errorf("got %+v, want status %d and a mention of %q", result, code, mention)
	}
}

func TestCommandsWorkFromOtherNamespaces(t *testing.T) {
	_, mount := sharedMount(t)
	job := mount.Path("site/job")
	whole, top := container(t, mount, mount.Dir, "rw")
	part, bound := container(t, mount, job, "rw")
	for _, c := range []struct {
		name   string
		launch rig.Launch
		job    string
	}{
		{"user", rig.Launch{User: tenant, Prefix: []string{"unshare", "-Ur"}}, job},
		{"network", rig.Launch{Prefix: []string{"unshare", "-n"}}, job},
		{"all, with the mount", whole, top + "/site/job"},
		{"all, with one directory", part, bound},
	} {
		t.Run(c.name, func(t *testing.T) {
			// Long names take many pieces to send, and many files many to list.
			name := c.name + strings.Repeat("\xff", 200)
			dir := c.job + "/" + name
			c.launch.Must(t, "sh", "-ec", `mkdir "$1"; cd "$1"; for n in $(seq 200); do echo $n >"rank-$n-of-a-job"; done`, "-", dir)
			c.launch.Must(t, "crfs", "commit", dir)
			if got := c.launch.Must(t, "crfs", "latest", "--verify", c.job); got != dir+"\n" {
				t.Errorf("the latest is %q", got)
			}
			if got := strings.Count(c.launch.Must(t, "crfs", "verify", "--manifest", dir), "\n"); got != 200 {
				t.Errorf("the manifest has %d lines", got)
			}
			c.launch.Must(t, "sh", "-ec", `cd "$1"; "$2" restore . ../work`, "-", dir, rig.Binary(t, "crfs"))
			expectFile(t, job+"/work/rank-7-of-a-job", []byte("7\n"))
			check(t, os.RemoveAll(job+"/work"))
			if stats := c.launch.Must(t, "crfs", "stats", "--interval=1ms", c.job); !strings.Contains(stats, mount.Dir) {
				t.Errorf("stats are %s", stats)
			}
		})
	}
	mount.Unmount()
}

func TestAContainersRootHasOnlyItsUsersRights(t *testing.T) {
	_, mount := sharedMount(t)
	inside, site := container(t, mount, mount.Path("site"), "rw")
	for name, group := range map[string]int{"ours": int(tenant.Groups[0]), "theirs": 3001} {
		dir := mount.Path("site", name)
		check(t, errors.Join(os.MkdirAll(dir+"/1", 0o755), os.Chown(dir, 0, group), os.Chmod(dir, 0o750)))
	}
	inside.Must(t, "crfs", "list", site+"/ours")
	expectExit(t, inside.Run(t, "crfs", "list", site+"/theirs"), cmdline.Failed, "permission denied")
	if result := inside.Run(t, "crfs", "commit", site+"/ours/1"); result.Code != 1 || statesOf(t, mount.Path("site/ours")) != "1:uncommitted" {
		t.Errorf("a commit of root's directory: %+v", result)
	}
	expectExit(t, inside.Run(t, "crfs", "umount", site), cmdline.Unreachable, "namespace")
}

func TestAReadOnlyBindMountCarriesNoChange(t *testing.T) {
	_, mount := sharedMount(t)
	job := mount.Path("site/job")
	rig.Launch{User: tenant}.Must(t, "mkdir", job+"/1")
	rig.Must(t, "crfs", "commit", job+"/1")
	inside, bound := container(t, mount, job, "ro,nosuid,nodev")
	if got := inside.Must(t, "crfs", "latest", bound); got != bound+"/1\n" {
		t.Errorf("the latest is %q", got)
	}
	expectExit(t, inside.Run(t, "crfs", "uncommit", bound+"/1"), cmdline.Failed, "read-only")
	expectLatest(t, job+"/1", job)
}

func TestCommandsInAContainerGiveUp(t *testing.T) {
	for name, fault := range map[string]func(*rig.Server, *rig.Mounted){
		"stopped server": func(s *rig.Server, _ *rig.Mounted) { s.Pause() },
		"dead server":    func(s *rig.Server, _ *rig.Mounted) { s.Kill() },
		"stopped mount":  func(_ *rig.Server, m *rig.Mounted) { m.Pause() },
		"dead mount":     func(_ *rig.Server, m *rig.Mounted) { m.Kill() },
	} {
		t.Run(name, func(t *testing.T) {
			server, mount := sharedMount(t)
			launch, bound := container(t, mount, mount.Path("site/job"), "rw")
			inside := enter(t, launch)
			fault(server, mount)
			expectExit(t, inside.Run(t, "crfs", "latest", "--timeout=300ms", bound), cmdline.Unreachable, bound)
			if strings.HasSuffix(name, "server") && !strings.Contains(inside.Must(t, "crfs", "stats", "--interval=1ms", bound), "problem") {
				t.Error("stats show no problem")
			}
		})
	}
}

// enter starts a container, and returns how to join it.
func enter(t *testing.T, container rig.Launch) rig.Launch {
	first := container.Start(t, "sh", "-c", "echo ready; exec sleep infinity")
	rig.Eventually(t, "the container is ready", func() bool { return strings.Contains(first.Log(), "ready") })
	target := fmt.Sprint(first.PID())
	return rig.Launch{User: tenant, Prefix: []string{
		testenv.Program(t, "nsenter", "util-linux"), "--preserve-credentials", "-t", target, "-U", "-m", "-n", "--pid=/proc/" + target + "/ns/pid_for_children",
	}}
}

// Where the tenant is root, a socket of the tenant's looks like one of root's.
func TestAUserNamespaceTrustsNoSocketOverTheMount(t *testing.T) {
	_, mount := sharedMount(t)
	var stat unix.Stat_t
	check(t, unix.Stat(mount.Dir, &stat))
	newest := fmt.Sprintf("@crfs/%d:%d/ffffffffffffffff/mock", unix.Major(stat.Dev), unix.Minor(stat.Dev))
	mock := listenAs(t, tenant.Uid, newest)

	inside := rig.Launch{User: tenant, Prefix: []string{"unshare", "-Ur"}}
	expectExit(t, inside.Run(t, "crfs", "latest", "--timeout=10s", mount.Path("site/job")), cmdline.NoCheckpoint, "")
	mount.Kill()
	expectExit(t, inside.Run(t, "crfs", "latest", "--timeout=10s", mount.Path("site/job")), cmdline.Unreachable, "has ended")
	if _, _, err := unix.Accept(mock); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("the mock was called: %v", err)
	}
}

// listenAs returns a socket that the kernel takes for a user's.
func listenAs(t *testing.T, uid uint32, name string) int {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Close(fd)) })
	check(t, unix.Bind(fd, &unix.SockaddrUnix{Name: name}))
	listening := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so that the thread ends with its changed user
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, 0, uintptr(uid), 0); errno != 0 {
			listening <- errno
			return
		}
		listening <- unix.Listen(fd, 8)
	}()
	check(t, <-listening)
	return fd
}
