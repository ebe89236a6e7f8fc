package e2e

import (
	"bytes"
	"debug/buildinfo"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// figure returns the number that follows name at the start of a line.
func figure(t *testing.T, text, name string) int {
	t.Helper()
	match := regexp.MustCompile(`(?m)^` + name + `:?\s+(\S+)`).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("%s is not in:\n%s", name, text)
	}
	value, err := strconv.ParseFloat(match[1], 64)
	check(t, err)
	return int(value)
}

func peakResidentKiB(t *testing.T, pid int) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	check(t, err)
	return figure(t, string(status), "VmHWM")
}

// The store is on a disk, so all data is staged, and none of the store is mapped.
func TestManyClientsFinishWithinTheServersBuffers(t *testing.T) {
	const clients, buffersBytes = 256, 8 << 20
	const perClientKiB = 256 // for its connection, session and goroutines
	fileBytes, metrics := testenv.Number(t, "CRFS_CLIENT_KIB", 256)<<10, loopbackAddress(t)
	server := rig.Serve(t, rig.ServerOptions{
		Store: testenv.Dir(t) + "/store", Size: fmt.Sprint(2*clients*fileBytes>>20, "M"),
		Args: []string{"--buffers", fmt.Sprint(buffersBytes>>20, "M"), "--metrics", metrics},
		Lone: "it measures the memory of the one process that takes all the data",
	})
	idleKiB := peakResidentKiB(t, server.PID())

	nodes := make([]*client.Client, clients)
	for i := range nodes {
		node, err := client.Dial(t.Context(), []string{server.URL("tcp")}, client.Options{PoolBytes: 2 * fileBytes, Logger: slog.New(slog.DiscardHandler)})
		check(t, err)
		t.Cleanup(func() { check(t, node.Close()) })
		nodes[i] = node
	}
	var running errgroup.Group
	for i, node := range nodes {
		running.Go(func() error { return writeAndReadBack(node, fmt.Sprint(i), testenv.Bytes(uint64(i), fileBytes)) })
	}
	check(t, running.Wait())

	_, text := httpGet(t, metrics, "/metrics")
	stagedBytes, peakKiB := figure(t, text, "crfsd_transport_staging_peak_bytes"), peakResidentKiB(t, server.PID())
	t.Logf("%d clients moved %d KiB each way; staging peaked at %d of %d KiB, and %d calls waited for it; resident memory peaked at %d KiB, from %d KiB when idle",
		clients, clients*fileBytes>>10, stagedBytes>>10, buffersBytes>>10, figure(t, text, "crfsd_transport_staging_waits_total"), peakKiB, idleKiB)
	if stagedBytes == 0 || stagedBytes > buffersBytes {
		t.Errorf("staging peaked at %d bytes of %d", stagedBytes, buffersBytes)
	}
	if limitKiB := idleKiB + buffersBytes>>10 + clients*perClientKiB; peakKiB > limitKiB && !raced(t) {
		t.Errorf("resident memory peaked at %d KiB of %d", peakKiB, limitKiB)
	}
	expectEqual(t, "sessions", figure(t, text, "crfsd_server_sessions"), clients)
}

func writeAndReadBack(node *client.Client, name string, want []byte) error {
	file, err := node.Create(name)
	if err != nil {
		return err
	}
	got := make([]byte, len(want))
	_, writeErr := file.Write(want)
	_, readErr := file.ReadAt(got, 0)
	if err = errors.Join(writeErr, readErr, file.Close()); err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("file %s holds other bytes", name)
	}
	return err
}

// raced reports whether the programs were built with the race detector, which
// multiplies their memory and their time.
func raced(t testing.TB) bool {
	t.Helper()
	info, err := buildinfo.ReadFile(rig.Binary(t, "crfsd"))
	if err != nil {
		t.Fatal(err)
	}
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
