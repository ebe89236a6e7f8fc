package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/cli/doctor"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func loopbackAddress(t *testing.T) string { return fmt.Sprint("127.0.0.1:", rig.FreePort(t)) }

func httpGet(t *testing.T, address, path string) (status int, body string) {
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Minute}).Get("http://" + address + path)
	check(t, err)
	text, err := io.ReadAll(response.Body)
	check(t, errors.Join(err, response.Body.Close()))
	return response.StatusCode, string(text)
}

func TestStatsMetricsAndHealthFollowAMount(t *testing.T) {
	serverAddress, mountAddress := loopbackAddress(t), loopbackAddress(t)
	server := rig.Serve(t, rig.ServerOptions{Args: []string{"--metrics", serverAddress}})
	mount := rig.Mount(t, "--server", server.URL("shm"), "--metrics", mountAddress)
	file := openFile(t, mount.Path("f"), createFlags)
	for n := range 100 {
		writeAt(t, file, make([]byte, 1000), n*1000)
	}
	check(t, errors.Join(file.Sync(), file.Close()))

	// For statistics and health, a mount gives its server only a second.
	var table string
	rig.Eventually(t, "the server answers in time", func() bool {
		table = rig.Must(t, "crfs", "stats", mount.Dir, "--interval", "1ms")
		return strings.Contains(table, "server sessions")
	})
	for _, row := range []string{`survives +a crash of the daemon only`, `written bytes +97.7 KiB`, `writes +100\n`, `writes per chunk +\d`, `fsync p99 seconds +\d`, `server sessions +1\n`} {
		if !regexp.MustCompile(`(?m)^` + row).MatchString(table) {
			t.Errorf("no row is like %q in:\n%s", row, table)
		}
	}
	for _, c := range []struct{ address, path, want string }{
		{mountAddress, "/metrics", "\ncrfs_written_bytes_total 100000\n"},
		{serverAddress, "/metrics", "\ncrfsd_server_sessions 1\n"},
		{mountAddress, "/healthz", "ok"},
		{serverAddress, "/healthz", "ok"},
		{mountAddress, "/debug/pprof/goroutine?debug=1", "mounter.Run"},
		{serverAddress, "/debug/pprof/goroutine?debug=1", "runServe"},
	} {
		var status int
		var body string
		rig.Eventually(t, c.path+" is available", func() bool {
			status, body = httpGet(t, c.address, c.path)
			return status != http.StatusServiceUnavailable
		})
		if status != http.StatusOK || !strings.Contains(body, c.want) {
			t.Errorf("%s gave %d without %q:\n%s", c.path, status, c.want, body)
		}
	}

	server.Kill()
	if status, _ := httpGet(t, mountAddress, "/healthz"); status != http.StatusServiceUnavailable {
		t.Errorf("with no server, the mount's health is %d", status)
	}
	if stats := statsOf(t, mount.Dir); stats["problem"].Text == "" || stats["writes_total"].Value != 100 {
		t.Errorf("with no server, stats are %v", stats)
	}
}

// wakeUps counts how often the threads of a process have been scheduled, and
// for how long they have run.
func wakeUps(t *testing.T, pid int) (count int, ran time.Duration) {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	check(t, err)
	for _, thread := range threads {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", pid, thread.Name()))
		if fields := strings.Fields(string(text)); err == nil && len(fields) == 3 {
			nanoseconds, _ := strconv.Atoi(fields[0]) // the kernel wrote them
			slices, _ := strconv.Atoi(fields[2])
			count, ran = count+slices, ran+time.Duration(nanoseconds)
		}
	}
	testenv.Require(t, count > 0, "this kernel keeps no scheduler statistics")
	return count, ran
}

func TestAnIdleMountAndServerSleep(t *testing.T) {
	c := newTwoNodes(t, rig.ServerOptions{Size: "32M"})
	check(t, os.WriteFile(c.a.Path("f"), make([]byte, 5<<20), 0o644))
	c.expect(t, "f", make([]byte, 5<<20))
	sleepers := []*rig.Process{c.a.Process, c.b.Process}
	if c.server.Cluster == nil { // a name server calls its data servers each second
		sleepers = append(sleepers, c.server.Process)
	}
	for _, process := range sleepers {
		rig.Eventually(t, fmt.Sprint(process, " sleeps through 300 ms"), func() bool {
			count, ran := wakeUps(t, process.PID())
			time.Sleep(300 * time.Millisecond)
			countAfter, ranAfter := wakeUps(t, process.PID())
			return countAfter == count && ranAfter == ran
		})
	}
}

func TestDoctorGivesARemedyForEachFinding(t *testing.T) {
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	result := rig.Run(t, "crfs", "doctor", "--json", "--server", server.URL("tcp")+",tcp://"+loopbackAddress(t))
	var findings []doctor.Finding
	check(t, json.Unmarshal([]byte(result.Stdout), &findings))
	summary := ""
	for _, finding := range findings {
		summary += fmt.Sprintf("%s:%s ", finding.Check, finding.Verdict)
		if (finding.Remedy == "") != (finding.Verdict == doctor.OK) {
			t.Errorf("%+v", finding)
		}
	}
	if !regexp.MustCompile(`^fuse:ok .* library:.* rdma:.* memlock:.* dax:.* server:ok server:fail (data-servers:ok )?$`).MatchString(summary) || result.Code != 1 {
		t.Errorf("exit code %d for %s", result.Code, summary)
	}
}
