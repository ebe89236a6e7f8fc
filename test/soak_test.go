package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// soak is four jobs on two nodes, which must see no error whatever else is killed.
type soak struct {
	twoNodes
	t      *testing.T
	random *rand.Rand
	jobs   []runningJob
}

func startSoak(t *testing.T, server *rig.Server) *soak {
	s := &soak{twoNodes: mountTwice(t, server, "--chunk-size=256K"), t: t, random: testenv.Rand(t)}
	for range 2 {
		s.jobs = append(s.jobs, startSoakJob(t, uint64(s.random.Uint32()), s.a, s.b), startSoakJob(t, uint64(s.random.Uint32()), s.b, s.a))
	}
	for _, job := range s.jobs { // after which it heeds SIGTERM
		rig.Eventually(t, "a job starts", func() bool { return job.Log() != "" })
	}
	return s
}

func (s *soak) checkpoints() (count int) {
	s.t.Helper()
	for _, job := range s.jobs {
		if count += job.acknowledged(); !job.Running() {
			s.t.Fatalf("a job has failed: %s", job.Wait().Stderr)
		}
	}
	return count
}

// awaitMoment returns when the next kill is due. One in four strikes during
// the recovery and reconnection that follow the last.
func (s *soak) awaitMoment(kill int) {
	s.t.Helper()
	if before := s.checkpoints(); kill%4 != 3 {
		rig.Eventually(s.t, "the jobs go on", func() bool { return s.checkpoints() > before })
	}
	time.Sleep(time.Duration(s.random.Int64N(int64(20 * time.Millisecond))))
}

func (s *soak) kill(server *rig.Server) {
	s.t.Helper()
	if !server.Running() {
		s.t.Fatalf("%s has ended by itself", server.Process)
	}
	server.Relaunch()
}

// finish ends the jobs, and verifies and removes their checkpoints.
func (s *soak) finish() {
	s.t.Logf("%d checkpoints were verified", s.checkpoints())
	for _, job := range s.jobs {
		job.Stop()
	}
	for _, job := range s.jobs {
		job.verifyAndRemove(s.t)
	}
	expectRingsIfUnderRun(s.t, s.a, s.b)
}

func (s *soak) shutDown() {
	s.a.Unmount()
	s.b.Unmount()
	s.server.StopAndCheck()
}

func TestSoakOfRandomKillsUnderVerifyingWriters(t *testing.T) {
	// Unlinked files wait out the grace period, which kills this close together prolong.
	s := startSoak(t, rig.Serve(t, rig.ServerOptions{Store: testenv.Dir(t) + "/store", Size: "1G", Lone: "a cluster has a soak of its own"}))
	for kill := range testenv.Number(t, "CRFS_SOAK_KILLS", 200) {
		s.awaitMoment(kill)
		s.kill(s.server)
	}
	s.finish()
	s.shutDown()
}

func TestSoakOfAClusterWithKillsJoinsAndRetirements(t *testing.T) {
	const killsPerChange = 6 // of the cluster's members
	kills := testenv.Number(t, "CRFS_CLUSTER_KILLS", 2*killsPerChange)
	rig.Limit = max(rig.Limit, time.Duration(kills)*5*time.Second)
	t.Parallel()
	// The lease is how long a dead mount keeps what it had not published.
	cluster := rig.ServeCluster(t, rig.ServerOptions{Store: testenv.Dir(t) + "/store", Args: []string{"--lease=5s"}})
	joins, stores := 0, []string{testenv.Dir(t), testenv.TmpfsDir(t)}
	join := func() {
		cluster.Add(rig.ServerOptions{Store: fmt.Sprint(stores[joins%2], "/", joins), Size: "1G"})
		joins++
	}
	join()
	join()
	s := startSoak(t, cluster.Name())

	// A third node dies with its job. What that was told is durable is read a few deaths later.
	node := rig.Mount(t, "--server", s.server.URL("tcp"), "--chunk-size=256K")
	mortals := []runningJob{startSoakJob(t, uint64(s.random.Uint32()), node, s.a)}
	killNode := func() {
		job := mortals[len(mortals)-1]
		if !job.Running() {
			t.Fatalf("a job has failed before its node: %s", job.Wait().Stderr)
		}
		node.Kill()
		job.Kill()
	}
	victims := []func(){
		func() { s.kill(s.server) },
		func() { s.kill(cluster.Data[s.random.IntN(len(cluster.Data))]) },
		func() {
			killNode()
			cluster.Await("active", cluster.Data[0]) // a mount does not wait for its server at first
			node.Remount()
			if mortals = append(mortals, startSoakJob(t, uint64(s.random.Uint32()), node, s.a)); len(mortals) > 4 {
				mortals[0].verifyAndRemove(t)
				mortals = slices.Delete(mortals, 0, 1)
			}
		},
	}
	for kill := range kills {
		if kill%len(victims) == 0 {
			s.random.Shuffle(len(victims), func(i, j int) { victims[i], victims[j] = victims[j], victims[i] })
		}
		s.awaitMoment(kill)
		victims[kill%len(victims)]()
		switch {
		case kill%killsPerChange != killsPerChange/2:
		case len(cluster.Data) == 2 || len(cluster.Data) == 3 && kill > 2*killsPerChange && s.random.IntN(2) == 0:
			join()
		default:
			cluster.Await("active", cluster.Data...)
			cluster.Retire(cluster.Data[s.random.IntN(len(cluster.Data))])
		}
	}
	killNode()
	t.Logf("%d kills, %d joins and %d retirements", kills, joins-2, joins-len(cluster.Data))
	s.finish()
	for _, job := range mortals {
		job.verifyAndRemove(t)
	}
	awaitEmpty(t, cluster)
	rig.Must(t, "crfsd", "check", "--store", s.server.Store)
	s.shutDown()
}
