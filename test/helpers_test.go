package e2e

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/cli/monitor"
	"github.com/crfs/crfs/internal/cli/mounter"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectFile(t testing.TB, path string, want []byte) {
	t.Helper()
	got, err := os.ReadFile(path)
	check(t, err)
	if !bytes.Equal(got, want) {
		t.Fatalf("%s holds %d bytes that are not the %d written", path, len(got), len(want))
	}
}

func isMounted(dir string) bool {
	_, err := control.Locate(dir)
	return err == nil
}

// flipStored damages the place in a store that holds these bytes of a file.
func flipStored(t testing.TB, store string, stored []byte) {
	t.Helper()
	image, err := os.ReadFile(store)
	check(t, err)
	if copies := bytes.Count(image, stored); copies != 1 {
		t.Fatalf("the store holds %d copies of the bytes to damage", copies)
	}
	file, err := os.OpenFile(store, os.O_WRONLY|os.O_SYNC, 0)
	check(t, err)
	_, err = file.WriteAt([]byte{^stored[0]}, int64(bytes.Index(image, stored)))
	check(t, err)
	check(t, file.Close())
}

// flipServed is flipStored for whichever of a cluster's stores holds the bytes.
func flipServed(t testing.TB, server *rig.Server, stored []byte) {
	t.Helper()
	for _, s := range server.All() {
		image, err := os.ReadFile(s.Store)
		if check(t, err); bytes.Contains(image, stored) {
			flipStored(t, s.Store, stored)
			return
		}
	}
	t.Fatal("no store holds the bytes to damage")
}

// awaitReleases waits until a mount has no file open. The kernel tells it of a
// last close only after close(2) has returned.
func awaitReleases(t testing.TB, mount *rig.Mounted) {
	t.Helper()
	rig.Eventually(t, "every file is released", func() bool { return statsOf(t, mount.Dir)["open_files"].Value == 0 })
}

// awaitExpiries lets a test sit out a short lease with nothing open that a stall
// of its healthy client would cost.
func awaitExpiries(t testing.TB, server *rig.Server, sessions int) {
	t.Helper()
	rig.Eventually(t, "the silent clients are given up", func() bool { return strings.Count(server.Log(), "a session expired") >= sessions })
}

// statsOf returns what "crfs stats --json" says, by the names of the metrics.
func statsOf(t testing.TB, dir string) map[string]monitor.Sample {
	t.Helper()
	var stats mounter.Stats
	check(t, json.Unmarshal([]byte(rig.Must(t, "crfs", "stats", "--json", "--interval=1ms", dir)), &stats))
	samples := map[string]monitor.Sample{}
	for _, sample := range monitor.Flatten(stats) {
		samples[sample.Name] = sample
	}
	return samples
}
