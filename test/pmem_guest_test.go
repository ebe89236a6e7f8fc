//go:build guest

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

const (
	devdax               = "/dev/dax0.0"
	guestCheckpointBytes = 6<<20 + 5
)

func overRDMA(t *testing.T) []string {
	return []string{fmt.Sprintf("rdma://%s:%d", os.Getenv("RDMA_ADDR"), rig.FreePort(t))}
}

func serveOverRDMA(t *testing.T, options rig.ServerOptions) *rig.Server {
	options.Listen = overRDMA(t)
	return rig.Serve(t, options)
}

func serveFreshDevdax(t *testing.T, args ...string) *rig.Server {
	rig.Must(t, "crfsd", "format", "--store", devdax, "--force")
	return serveOverRDMA(t, rig.ServerOptions{Store: devdax, Size: "none", Args: args})
}

func packetsReceived(t *testing.T) int {
	text, err := os.ReadFile("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts")
	count, parseErr := strconv.Atoi(strings.TrimSpace(string(text)))
	check(t, errors.Join(err, parseErr))
	return count
}

// checkpointDirectly writes and syncs through a mount, requires that the bytes
// were placed directly and flushed in the given way, and kills the mount.
func checkpointDirectly(t *testing.T, server *rig.Server, flush string) {
	mount, want := rig.Mount(t, "--server", server.URL("rdma")), testenv.Bytes(1, guestCheckpointBytes)
	file := openFile(t, mount.Path("checkpoint"), createFlags)
	writeAt(t, file, want, 0)
	check(t, file.Sync())
	expectTraffic(t, mount, guestCheckpointBytes-1<<20, "direct_write")
	stats := statsOf(t, mount.Dir)
	if got := stats["remote_flush_mode"].Text; got != flush || (stats["remote_link_native_flushes_total"].Value > 0) != (flush == "native") {
		t.Errorf("flushed by %q, with %v native flushes; want %q", got, stats["remote_link_native_flushes_total"].Value, flush)
	}
	if survives := stats["survives"].Text; survives != "power loss" {
		t.Errorf("devdax survives %q", survives)
	}
	mount.Kill()
}

func expectCheckpoint(t *testing.T, server *rig.Server) {
	mount := rig.Mount(t, "--server", server.URL("rdma"))
	expectFile(t, mount.Path("checkpoint"), testenv.Bytes(1, guestCheckpointBytes))
	expectTraffic(t, mount, guestCheckpointBytes-1<<20, "direct_read")
	mount.Unmount()
}

func TestGuestEveryPathCarriesAMountsTraffic(t *testing.T) {
	url := serveFreshDevdax(t).URL("rdma")
	exerciseForcedPaths(t, url, 600_001)
	exerciseChosenPaths(t, rig.Mount(t, "--server", url), "direct_write", "direct_read")
}

func TestGuestReadAfterWriteNeedsTheOperatorsWord(t *testing.T) {
	checkpointDirectly(t, serveFreshDevdax(t, "--read-after-write-is-durable"), "read")
}

func TestGuestFsdaxIsStagedAndDurable(t *testing.T) {
	dir := testenv.Dir(t)
	rig.Must(t, "mkfs.ext4", "-qF", "-b", "4096", "/dev/pmem1", "128M")
	rig.Must(t, "mount", "-o", "dax", "/dev/pmem1", dir)
	t.Cleanup(func() { rig.Must(t, "umount", dir) })
	server, want := serveOverRDMA(t, rig.ServerOptions{Store: dir + "/store", Size: "32M"}), testenv.Bytes(1, guestCheckpointBytes)
	mount := rig.Mount(t, "--server", server.URL("rdma"))
	check(t, os.WriteFile(mount.Path("checkpoint"), want, 0o644))
	server.Restart()
	expectFile(t, mount.Path("checkpoint"), want)
	expectTraffic(t, mount, guestCheckpointBytes-1<<20, "read_chunk", "write_chunk")
	if !strings.Contains(server.Log(), "fsdax") {
		t.Errorf("the server did not find fsdax: %s", server.Log())
	}
}

func TestGuestAnOrdinaryUserGetsByOn8MiBOfLockedMemory(t *testing.T) {
	check(t, errors.Join(os.Chmod("/dev/fuse", 0o666), os.Chmod("/dev/infiniband/rdma_cm", 0o666), os.Chmod("/dev/infiniband/uverbs0", 0o666)))
	user := rig.Launch{User: rig.Nobody, Prefix: []string{"prlimit", "--memlock=8388608"}}
	server, want := serveOverRDMA(t, rig.ServerOptions{Launch: user, Size: "64M"}), testenv.Bytes(1, 20<<20)
	mount, source := user.Mount(t, "--server", server.URL("rdma")), filepath.Join(testenv.TmpfsDir(t), "source")
	check(t, os.WriteFile(source, want, 0o644))
	user.Must(t, "sh", "-ec", `dd if="$0" of="$1" bs=1M; dd if="$1" bs=1M | cmp - "$0"`, source, mount.Path("copy"))
	for _, log := range []string{server.Log(), mount.Log()} {
		if !strings.Contains(log, "ulimit -l") {
			t.Errorf("this log does not say how to raise the limit:\n%s", log)
		}
	}
	mount.Unmount()
}

// counter is a process whose state is in its memory.
const counter = `n=0; while :; do n=$((n + 1)); echo $n >"$0/next"; mv "$0/next" "$0/count"; sleep 0.2; done`

func TestGuestCRIURestoresAProcessAfterACrash(t *testing.T) {
	criu, state := testenv.Program(t, "criu", "criu"), testenv.TmpfsDir(t)
	server := serveOverRDMA(t, rig.ServerOptions{Size: "64M"})
	mount := rig.Mount(t, "--server", server.URL("rdma"))
	// CRIU needs the process ids again, so all of it happens in a namespace of its own.
	inNamespace := rig.Launch{Prefix: []string{"unshare", "--pid", "--fork", "--kill-child", "--mount-proc"}}
	inNamespace.Must(t, "sh", "-ec", `echo 5000 >/proc/sys/kernel/ns_last_pid
		setsid sh -c "$1" "$2" </dev/null >/dev/null 2>&1 &
		until [ "$(cat "$2/count" 2>/dev/null || echo 0)" -ge 3 ]; do sleep 0.1; done
		"$0" dump --tree $! --images-dir "$3"`, criu, counter, state, mount.Dir)
	count := func() int {
		text, _ := os.ReadFile(state + "/count") // absent counts as 0
		n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		return n
	}
	atDump := count()
	check(t, os.Remove(state+"/count"))
	server.Restart()
	mount.Remount()

	restored := inNamespace.Start(t, criu, "restore", "--images-dir", mount.Dir)
	rig.Eventually(t, "the process counts again", func() bool { return count() > 0 || !restored.Running() })
	if now := count(); now <= atDump {
		t.Errorf("dumped at %d, and went on with %d", atDump, now)
	}
}

func TestGuestNativeFlushCompletesAnFsync(t *testing.T) {
	server := serveFreshDevdax(t)
	checkpointDirectly(t, server, "native")
	server.Restart()
	expectCheckpoint(t, server)
}
