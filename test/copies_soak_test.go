package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// computeNode is a mount with a data server of its own.
type computeNode struct {
	server *rig.Server
	*rig.Mounted
}

func startNode(t *testing.T, cluster *rig.Cluster) computeNode {
	server := addDomain(cluster, "--ephemeral")
	return computeNode{server, mountOf(t, cluster, "--local", server.URL("shm"))}
}

func (n computeNode) destroy() {
	n.server.Destroy()
	n.Kill()
}

// lazyJob saves a rank on each of some mounts for ever, and names the checkpoints that are reported protected.
const lazyJob = `set -e
crfs=$1 step=$2; shift 2
while :; do
	step=$((step + 1)) rank=0
	mkdir "$1/job/$step"
	for mount; do
		rank=$((rank + 1))
		seq -f "$step $rank %g" 60000 >"$mount/job/$step/$rank"
	done
	"$crfs" commit --wait=2m "$1/job/$step"
	"$crfs" list "$1/job"
done`

var reportedProtected = regexp.MustCompile(`(?m)^(\d+) .*, protected`)

func TestSoakOfLazyCopiesWithNodesDestroyed(t *testing.T) {
	rounds, random := testenv.Number(t, "CRFS_NODE_LOSSES", 4), testenv.Rand(t)
	rig.Limit = max(rig.Limit, time.Duration(rounds)*10*time.Second)
	t.Parallel()
	cluster := serveDomains(t, 0, "--lease=3s", "--rebuild-after=500ms")
	nodes := []computeNode{startNode(t, cluster), startNode(t, cluster), startNode(t, cluster)}
	login := mountOf(t, cluster)
	job := makeParent(t, login.Path("job"), "--copies=2", "--lazy-copies", "--keep=1")
	step, protected, fallbacks := 0, 0, 0
	for range rounds {
		running := rig.Launch{}.Start(t, "sh", "-c", lazyJob, "job", rig.Binary(t, "crfs"), fmt.Sprint(step), nodes[0].Dir, nodes[1].Dir, nodes[2].Dir)
		rig.Eventually(t, "the job has a protected checkpoint", func() bool { return reportedProtected.MatchString(running.Stdout()) || !running.Running() })
		time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
		if !running.Running() {
			t.Fatalf("the job failed by itself: %+v", running.Wait())
		}
		victim := random.IntN(len(nodes))
		nodes[victim].destroy()
		running.Kill()
		for _, match := range reportedProtected.FindAllStringSubmatch(running.Stdout(), -1) {
			reported, _ := strconv.Atoi(match[1])
			protected = max(protected, reported)
		}

		result := rig.Run(t, "crfs", "latest", "--set-aside", job)
		named, err := strconv.Atoi(filepath.Base(result.Stdout[:max(1, len(result.Stdout))-1]))
		if step = named; err != nil || step < protected {
			t.Fatalf("checkpoint %d was reported protected, and crfs latest gave %+v", protected, result)
		}
		if regexp.MustCompile("skipped").MatchString(result.Stderr) {
			fallbacks++
		}
		for rank := 1; rank <= len(nodes); rank++ {
			var want []byte
			for line := 1; line <= 60000; line++ {
				want = fmt.Appendln(want, step, rank, line)
			}
			expectFile(t, fmt.Sprint(job, "/", step, "/", rank), want)
		}
		nodes[victim] = startNode(t, cluster)
		rig.Must(t, "crfs", "wait", "--protected", fmt.Sprint(job, "/", step)) // two copies outlive one loss at a time
		rig.Must(t, "sh", "-c", `rm -rf "$0"/.set-aside-* "$0/$1"`, job, fmt.Sprint(step+1))
	}
	t.Logf("%d nodes were destroyed in %d checkpoints; crfs latest skipped a newer one %d times", rounds, step, fallbacks)
}

func TestAnMPIJobLosesANodeAndResumesOnAnother(t *testing.T) {
	t.Parallel()
	const restart = "job/1/melt.%.restart"
	// Larger than the usual box, so that each rank's file reaches a data server.
	start := regexp.MustCompile(`0 10`).ReplaceAllString(fmt.Sprintf(lammpsStart, restart), "0 16")
	local := testenv.Dir(t)
	check(t, os.MkdirAll(local+"/job/1", 0o755))
	lammps(t, rig.Launch{}, start, slices.Repeat([]string{local}, 4))
	want := resumeLAMMPS(t, restart, slices.Repeat([]string{local}, 4)...)

	cluster := serveDomains(t, 0)
	var nodes []computeNode
	var dirs []string
	for range 4 {
		nodes = append(nodes, startNode(t, cluster))
		dirs = append(dirs, nodes[len(dirs)].Dir)
	}
	job := makeParent(t, nodes[0].Path("job"), "--copies=2", "--lazy-copies")
	check(t, os.Mkdir(job+"/1", 0o755))
	lammps(t, rig.Launch{}, start, dirs)
	commitDir(t, job+"/1")
	rig.Must(t, "crfs", "wait", "--protected", job+"/1")
	for _, node := range nodes {
		expectAtLeast(t, "what a rank wrote straight to a data server", movedDirectly(t, node.Mounted, "written"), 100<<10)
	}

	nodes[2].destroy()
	dirs[2] = startNode(t, cluster).Dir
	expectLatest(t, job+"/1", job)
	expectEqual(t, "what LAMMPS computes", resumeLAMMPS(t, restart, dirs...), want)
}
