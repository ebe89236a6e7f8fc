package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// localPair starts two servers on this host, with no etcd.
func localPair(t *testing.T, scheme string, storeDir func(testing.TB) string, options rig.ServerOptions) (primary, mirror pairServer, urls string) {
	var listen [2]string
	for i := range listen {
		if listen[i] = "shm://" + filepath.Join(testenv.Dir(t), "sock"); scheme == "tcp" {
			listen[i] = fmt.Sprintf("tcp://127.0.0.1:%d", rig.FreePort(t))
		}
	}
	side := func(i int) rig.ServerOptions {
		o := options
		o.Store, o.Size, o.Listen, o.Args = filepath.Join(storeDir(t), "store"), "64M", listen[i:i+1], append([]string{"--mirror", listen[1-i]}, o.Args...)
		return o
	}
	a, b := rig.ServePair(t, side(0), side(1))
	primary, mirror = settled(t, pairServer{Server: a}, pairServer{Server: b})
	return primary, mirror, strings.Join(listen[:], ",")
}

func expectRefusal(t *testing.T, result rig.Result, want string) {
	t.Helper()
	if result.Code == 0 || !strings.Contains(result.Stderr, want) {
		t.Fatalf("got %+v, want a refusal with %q", result, want)
	}
}

func TestAnOperatorDetachesAndPromotes(t *testing.T) {
	t.Parallel()
	primary, mirror, urls := localPair(t, "tcp", testenv.Dir, rig.ServerOptions{})
	mount, data := rig.Mount(t, "--server", urls), testenv.Bytes(1, 5<<20+17)
	expectRefusal(t, rig.Run(t, "crfs", "mount", "--server", mirror.URL("tcp"), rig.MountPoint(t)), "standby")
	expectRefusal(t, rig.Run(t, "crfsd", "promote", "--yes", "--store", mirror.Store), "still connected")

	mirror.Kill()
	expectRefusal(t, rig.Run(t, "crfsd", "serve", "--store", mirror.Store, "--listen", mirror.URL("tcp")), "is a mirror")
	expectRefusal(t, rig.Run(t, "crfsd", "check", "--repair", "--store", mirror.Store), "is a mirror")
	written := make(chan error, 1)
	go func() { written <- os.WriteFile(mount.Path("alone"), data, 0o644) }()
	primary.awaitLog(t, "until `crfsd detach`")
	if len(written) > 0 {
		t.Fatalf("a write ended with the mirror away: %v", <-written)
	}
	rig.Must(t, "crfsd", "detach", "--store", primary.Store)
	check(t, <-written)

	mirror.Restart()
	settled(t, primary, mirror)
	primary.Destroy()
	expectRefusal(t, rig.Launch{Stdin: "no\n"}.Run(t, "crfsd", "promote", "--store", mirror.Store), "not confirmed")
	mirror.promote(t, rig.Launch{Stdin: "yes\n"})
	expectFile(t, rig.Mount(t, "--server", urls).Path("alone"), data)
	check(t, os.WriteFile(mount.Path("later"), data, 0o644))
}

var mirroredData = rig.ServerOptions{Lone: "a pair mirrors only the data in its own store"}

func TestADamagedBlockIsRepairedFromTheMirror(t *testing.T) {
	for _, c := range []struct {
		scheme, path string
		storeDir     func(testing.TB) string
	}{{"tcp", "chunk", testenv.Dir}, {"shm", "chunk", testenv.TmpfsDir}, {"shm", "direct", testenv.TmpfsDir}} {
		t.Run(c.scheme+" "+c.path, func(t *testing.T) {
			t.Parallel()
			primary, mirror, urls := localPair(t, c.scheme, c.storeDir, mirroredData)
			args, data := []string{"--server", urls}, testenv.Bytes(2, 3<<20+17)
			if c.scheme == "shm" {
				args = append(args, "--path", c.path)
			}
			mount := rig.Mount(t, args...)
			check(t, os.WriteFile(mount.Path("f"), data, 0o644))
			mount.Unmount()

			// A restart must not copy the damage over the good bytes.
			primary.Kill()
			flipStored(t, primary.Store, data[1<<20+100:][:32])
			primary.Restart()
			settled(t, primary, mirror)
			mount.Remount()
			expectFile(t, mount.Path("f"), data)
			primary.awaitLog(t, "repaired damaged data")
			mount.Unmount()
			for _, server := range []pairServer{primary, mirror} {
				server.StopAndCheck()
			}
		})
	}
}

func TestACatchUpDoesNotCopyDamageOverGoodBytes(t *testing.T) {
	t.Parallel()
	primary, mirror, urls := localPair(t, "shm", testenv.TmpfsDir, mirroredData)
	mount, data := rig.Mount(t, "--server", urls), testenv.Bytes(3, 2<<20)
	putFile(t, mount.Path("job/f"), data)
	mount.Unmount()
	primary.Stop()
	mirror.Stop()
	flipStored(t, mirror.Store, data[1<<20+100:][:32])
	rig.Must(t, "crfsd", "promote", "--yes", "--store", mirror.Store)
	mirror.Restart()
	primary.Restart()
	rig.Eventually(t, "the old primary has caught up", mirror.hasCurrentMirror)
	for _, server := range []pairServer{mirror, primary} {
		server.StopAndCheck()
	}
}

// churningJob saves snapshots until the file $3 exists. Each step also restores an
// old one, which the quota has evicted by then, and appends to it.
const churningJob = `set -e
cd "$2"
data() { seq -f "$1 %g" 100000; }
mkdir work
for step in $(seq 1000000); do
	[ ! -e "$3" ] || exit 0
	data $step >work/data
	"$1" commit --snapshot work job/$step >/dev/null
	if [ $step -gt 3 ]; then
		"$1" restore job/$((step - 3)) old >/dev/null
		echo more >>old/data
		{ data $((step - 3)); echo more; } | cmp - old/data
		rm -r old
	fi
	echo $step
done`

func TestFailoversInTheMiddleOfDrainEvictionRecallAndRetention(t *testing.T) {
	t.Parallel()
	drain, random := testenv.TmpfsDir(t), testenv.Rand(t)
	primary, mirror, urls := localPair(t, "shm", testenv.TmpfsDir, rig.ServerOptions{Args: []string{"--drain", drain, "--quota=4M"}})
	mount := rig.Mount(t, "--server", urls)
	check(t, os.Mkdir(mount.Path("job"), 0o755))
	rig.Must(t, "crfs", "policy", "--keep=5", "--prune-drain", mount.Path("job"))
	enough := testenv.Dir(t) + "/enough"
	job := rig.Launch{}.Start(t, "sh", "-c", churningJob, "job", rig.Binary(t, "crfs"), mount.Dir, enough)
	steps := func() int { return strings.Count(job.Log(), "\n") }
	advance := func(goal int) {
		rig.Eventually(t, "the job goes on", func() bool { return steps() >= goal || !job.Running() })
		if !job.Running() {
			t.Fatalf("the job failed: %+v", job.Wait())
		}
	}
	advance(5)
	for range testenv.Number(t, "CRFS_FAILOVERS", 2) {
		time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
		primary.Kill()
		mirror.promote(t, rig.Launch{}, "--yes")
		primary.Restart()
		primary, mirror = settled(t, primary, mirror)
		advance(steps() + 1)
	}
	// The commit of a job that is killed could land after the latest has been chosen.
	putFile(t, enough, nil)
	if result := job.Wait(); result.Code != 0 {
		t.Fatalf("the job failed: %+v", result)
	}
	last := latestOf(t, "--verify", mount.Path("job"))
	rig.Must(t, "crfs", "wait", last)
	primary.Kill()

	fresh := rig.Mount(t, "--server", rig.Serve(t, rig.ServerOptions{Size: "16M", Args: []string{"--drain", drain}}).URL("shm"))
	expectLatest(t, fresh.Path("job", filepath.Base(last)), "--verify", fresh.Path("job"))
}
