package e2e

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// These follow the steps in docs/operations.md.

func saveStep(t *testing.T, step string, seed uint64) []byte {
	data := testenv.Bytes(seed, 12<<20)
	putFile(t, step+"/state", data)
	commitDir(t, step)
	return data
}

func TestALostNameServerIsRecoveredFromItsDrain(t *testing.T) {
	t.Parallel()
	c := rig.ServeCluster(t, smallNames("--drain", testenv.Dir(t)), smallData(t), smallData(t))
	mount := rig.Mount(t, "--server", c.Name().URL("tcp"))
	want := saveStep(t, mount.Path("job/1"), 1)
	rig.Must(t, "crfs", "wait", mount.Path("job/1"))
	c.Name().Destroy()

	c.Name().Restart()
	for _, data := range c.Data {
		data.Kill()
		rig.Must(t, "crfsd", "format", "--force", "--store", data.Store)
		data.Restart()
	}
	mount.Remount()
	expectLatest(t, mount.Path("job/1"), "--verify", mount.Path("job"))
	expectFile(t, mount.Path("job/1/state"), want)
	saveStep(t, mount.Path("job/2"), 2)
	expectLatest(t, mount.Path("job/2"), "--verify", mount.Path("job"))
}

func TestALostNameServerIsRecoveredFromABackup(t *testing.T) {
	t.Parallel()
	c, backup := rig.ServeCluster(t, smallNames(), smallData(t), smallData(t)), testenv.Dir(t)+"/backup"
	name := c.Name()
	mount := rig.Mount(t, "--server", name.URL("tcp"))
	kept := saveStep(t, mount.Path("job/1"), 1)
	saveStep(t, mount.Path("job/2"), 2)
	job := startSteadyJob(t, mount.Path("running"), 0)
	name.Stop()
	rig.Must(t, "cp", "--sparse=always", name.Store, backup)
	name.Restart()
	job.finish()

	saveStep(t, mount.Path("job/3"), 3)
	stored := func() (bytes int) {
		for _, data := range c.Data {
			self := data.Status()[0]
			bytes += self.StoredBytes
		}
		return bytes
	}
	before := stored()
	check(t, os.RemoveAll(mount.Path("job/2")))
	rig.Eventually(t, "its objects are deleted", func() bool { return stored() < before-8<<20 })
	mount.Kill()
	name.Destroy()

	rig.Must(t, "cp", backup, name.Store)
	name.Args = []string{"--grace", "100ms"}
	name.Restart()
	for _, data := range c.Data {
		data.Args = []string{"--accept-older-name-server"}
		data.Restart()
	}
	c.Await("active", c.Data...)
	expectCrfsd(t, cmdline.Damaged, "MISSING", "check", "--store", name.Store)
	mount.Remount()
	expectLatest(t, mount.Path("job/1"), "--verify", mount.Path("job"))
	expectFile(t, mount.Path("job/1/state"), kept)
	saveStep(t, mount.Path("job/4"), 4)
	expectLatest(t, mount.Path("job/4"), "--verify", mount.Path("job"))
}

func TestEveryServerOfAClusterIsReplacedInTurnUnderRunningJobs(t *testing.T) {
	t.Parallel()
	c, urls := rig.NewCluster(t), []string{"tcp://" + loopbackAddress(t), "tcp://" + loopbackAddress(t)}
	for i := range urls {
		options := smallNames("--mirror", urls[1-i])
		options.Listen = urls[i : i+1]
		c.AddName(options)
	}
	primary, standby := settled(t, pairServer{Server: c.Names[0]}, pairServer{Server: c.Names[1]})
	c.Add(smallData(t, "--no-handover"))
	c.Add(smallData(t))
	mount := rig.Mount(t, "--server", strings.Join(urls, ","))
	want, job := saveStep(t, mount.Path("job/1"), 1), startSteadyJob(t, mount.Path("running"), 0)
	for _, server := range slices.Concat(c.Data, []*rig.Server{standby.Server, primary.Server}) {
		server.Stop()
		server.Restart()
		primary, standby = settled(t, primary, standby)
		c.Await("active", c.Data...)
		job.expectProgress()
	}
	job.finish()
	expectEqual(t, "sessions lost", statsOf(t, mount.Dir)["remote_sessions_lost_total"].Value, 0)
	expectLatest(t, mount.Path("job/1"), "--verify", mount.Path("job"))
	expectFile(t, mount.Path("job/1/state"), want)
	expectCrfsd(t, 0, "extents and objects agree", "check", "--store", primary.Store)
}
