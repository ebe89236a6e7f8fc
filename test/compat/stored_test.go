//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// states returns the name and state of each directory in parent, in order.
func states(t *testing.T, launch rig.Launch, parent string) string {
	t.Helper()
	var list []struct{ Name, State string }
	check(t, json.Unmarshal([]byte(launch.Must(t, "crfs", "list", "--json", parent)), &list))
	return fmt.Sprint(list)
}

func TestAReleasedStore(t *testing.T) {
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		for _, c := range []struct {
			name string
			dir  func(testing.TB) string
			end  func(*rig.Process)
		}{{"stopped on a disk", testenv.Dir, (*rig.Process).Stop}, {"killed on tmpfs", testenv.TmpfsDir, (*rig.Process).Kill}} {
			t.Run(c.name, func(t *testing.T) {
				server := rig.Serve(t, rig.ServerOptions{Launch: release, Store: c.dir(t) + "/store", Size: "64M"})
				mount := release.Mount(t, "--server", server.URL("shm"))
				putTree(t, mount.Path("job/z"), 1)
				putTree(t, mount.Path("job/work"), 2)
				release.Must(t, "crfs", "policy", "--keep=2", "--commit-on-rename=step-*", mount.Path("job"))
				release.Must(t, "crfs", "commit", mount.Path("job/z"))
				release.Must(t, "crfs", "commit", "--snapshot", mount.Path("job/work"), mount.Path("job/a"))
				release.Must(t, "crfs", "restore", mount.Path("job/z"), mount.Path("restored"))
				mount.Unmount()
				c.end(server.Process)

				today.Must(t, "crfsd", "check", "--store", server.Store)
				server.Launch = today
				server.Restart()
				mount = today.Mount(t, "--server", server.URL("shm"))
				job := mount.Path("job")
				expectEqual(t, "the checkpoints", states(t, today, job), "[{z committed} {a committed} {work uncommitted}]")
				expectEqual(t, "the latest", today.Must(t, "crfs", "latest", "--verify", job), job+"/a\n")
				expectTree(t, job+"/z", 1)
				expectTree(t, job+"/a", 2)

				check(t, os.Rename(job+"/work", job+"/step-3"))
				rig.Eventually(t, "the release's policy commits and retains", func() bool {
					return states(t, today, job) == "[{a committed} {step-3 committed}]"
				})
				expectTree(t, mount.Path("restored"), 1)
				mount.Unmount()
				server.Stop()
				today.Must(t, "crfsd", "check", "--store", server.Store)
			})
		}
	})
}

func TestAReleasedDrain(t *testing.T) {
	t.Parallel()
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		t.Run("directory", func(t *testing.T) { useReleasedDrain(t, release, testenv.Dir(t), nil) })
		t.Run("s3", func(t *testing.T) {
			s3 := rig.ServeS3(t)
			useReleasedDrain(t, release, "s3://"+s3.Bucket+"/site", s3.Env)
		})
	})
}

func useReleasedDrain(t *testing.T, release rig.Launch, drain string, env []string) {
	server := rig.Serve(t, rig.ServerOptions{Launch: rig.Launch{Bin: release.Bin, Env: env}, Size: "64M", Args: []string{"--drain", drain, "--quota=12M"}})
	var steps []string // their names sort against the order of their commits
	save := func(launch rig.Launch, mount *rig.Mounted) {
		step := fmt.Sprint("job/", 9-len(steps))
		putTree(t, mount.Path(step), uint64(len(steps)))
		launch.Must(t, "crfs", "commit", mount.Path(step))
		launch.Must(t, "crfs", "wait", mount.Path(step))
		steps = append(steps, step)
	}
	expectSteps := func(mount *rig.Mounted) {
		t.Helper()
		expectEqual(t, "the latest", today.Must(t, "crfs", "latest", "--verify", mount.Path("job")), mount.Path(steps[len(steps)-1])+"\n")
		for seed, step := range steps {
			expectTree(t, mount.Path(step), uint64(seed))
		}
		// A write to a restored copy brings the data back into the store.
		today.Must(t, "crfs", "restore", mount.Path(steps[0]), mount.Path("work"))
		appendTo(t, mount.Path("work/large"), "more")
		expectFile(t, mount.Path("work/large"), append(testenv.Bytes(0, largeBytes), "more"...))
		check(t, os.RemoveAll(mount.Path("work")))
	}
	mount := release.Mount(t, "--server", server.URL("shm"))
	for range 3 {
		save(release, mount)
	}
	rig.Eventually(t, "the oldest is evicted", func() bool { return strings.HasPrefix(states(t, release, mount.Path("job")), "[{9 evicted}") })
	mount.Unmount()
	server.Stop()

	server.Bin = today.Bin
	server.Restart()
	mount = today.Mount(t, "--server", server.URL("shm"))
	expectSteps(mount)
	save(today, mount)
	mount.Unmount()
	server.Stop()

	check(t, os.Remove(server.Store))
	server.Restart()
	mount.Remount()
	rig.Eventually(t, "the new store has read the drain", func() bool { return today.Run(t, "crfs", "latest", mount.Path("job")).Code != 3 })
	expectEqual(t, "the adopted checkpoints", states(t, today, mount.Path("job")), "[{9 evicted} {8 evicted} {7 evicted} {6 evicted}]")
	expectSteps(mount)
}

// pairServer is one crfsd of a mirrored pair with no etcd.
type pairServer struct {
	*rig.Server
	metrics monitored
}

func servePair(t *testing.T, launch rig.Launch, scheme string) (primary, mirror pairServer) {
	var urls [2]string
	for i := range urls {
		if urls[i] = "shm://" + testenv.Dir(t) + "/sock"; scheme == "tcp" {
			urls[i] = fmt.Sprint("tcp://127.0.0.1:", rig.FreePort(t))
		}
	}
	serve := func(i int) pairServer {
		metrics := newMonitored(t)
		return pairServer{rig.Serve(t, rig.ServerOptions{Launch: launch, Size: "64M", Listen: urls[i : i+1], Args: []string{"--mirror", urls[1-i], metrics.flag()}}), metrics}
	}
	primary, mirror = serve(0), serve(1)
	rig.Eventually(t, "the pair is in step", func() bool {
		primary, mirror = mirror, primary
		return primary.leads(t)
	})
	return primary, mirror
}

// leads reports whether the server is a primary that serves, with a current mirror.
func (s pairServer) leads(t *testing.T) bool {
	_, page := s.metrics.get(t, "/metrics")
	status, _ := s.metrics.get(t, "/healthz")
	return status == 200 && strings.Contains(page, "\ncrfsd_mirror_primary 1\n") && strings.Contains(page, "\ncrfsd_mirror_in_step 1\n")
}

// TestAReleasedPair upgrades one server at a time, so each is the primary of
// a mirror of the other age.
func TestAReleasedPair(t *testing.T) {
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		for _, scheme := range schemes {
			t.Run(scheme, func(t *testing.T) {
				primary, mirror := servePair(t, release, scheme)
				urls := primary.Listen[0] + "," + mirror.Listen[0]
				mount, trees := release.Mount(t, "--server", urls), uint64(0)
				write := func() {
					rig.Eventually(t, "the pair is in step", func() bool { return primary.leads(t) })
					putTree(t, mount.Path(fmt.Sprint(trees)), trees)
					trees++
				}
				write()
				for range 2 {
					mirror.Stop()
					mirror.Launch = today
					mirror.Restart()
					write()

					primary.Kill()
					var promoted rig.Result
					rig.Eventually(t, "the mirror misses its primary", func() bool {
						promoted = today.Run(t, "crfsd", "promote", "--yes", "--store", mirror.Store)
						return !strings.Contains(promoted.Stderr, "still connected")
					})
					expectEqual(t, "the exit code of promote, which said "+promoted.Stderr, promoted.Code, 0)
					primary.Restart()
					primary, mirror = mirror, primary
					write()
				}
				mount.Unmount()

				mount = today.Mount(t, "--server", urls)
				for tree := range trees {
					expectTree(t, mount.Path(fmt.Sprint(tree)), tree)
				}
				mount.Unmount()
				for _, server := range []pairServer{primary, mirror} {
					server.Stop()
					today.Must(t, "crfsd", "check", "--store", server.Store)
				}
			})
		}
	})
}

// A released server cannot prove a cluster key, whether it is the primary or the mirror.
func TestAReleasedServerPairsWithOneThatHasAClusterKey(t *testing.T) {
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		old, keyed := servePair(t, release, "tcp")
		mount := release.Mount(t, "--server", old.Listen[0]+","+keyed.Listen[0])
		keyed.Stop()
		keyed.Launch, keyed.Args = today, append(keyed.Args, "--cluster-key-file", rig.NewCluster(t).KeyFile())
		keyed.Restart()
		rig.Eventually(t, "the pair is in step", func() bool { return old.leads(t) })
		putTree(t, mount.Path("0"), 0)

		old.Kill()
		rig.Eventually(t, "the mirror is promoted", func() bool { return today.Run(t, "crfsd", "promote", "--yes", "--store", keyed.Store).Code == 0 })
		old.Restart()
		rig.Eventually(t, "the pair is in step again", func() bool { return keyed.leads(t) })
		putTree(t, mount.Path("1"), 1)
		expectTree(t, mount.Path("0"), 0)
		mount.Unmount()
	})
}
