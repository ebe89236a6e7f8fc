package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// expectTraffic requires that each of the paths has carried at least so much.
func expectTraffic(t *testing.T, mount *rig.Mounted, atLeastBytes int, paths ...string) {
	t.Helper()
	stats := statsOf(t, mount.Dir)
	for _, path := range paths {
		if got := stats["remote_link_"+path+"_bytes_total"].Value; got < float64(atLeastBytes) {
			t.Errorf("%s carried %v bytes; want at least %d", path, got, atLeastBytes)
		}
	}
}

func exerciseForcedPaths(t *testing.T, url string, sizeBytes int) {
	for i, c := range []struct{ flag, carriers string }{
		{"inline", "inline"},
		{"fast", "fast"},
		{"chunk", "read_chunk write_chunk"},
		{"long", "long_call long_reply"},
		{"direct", "direct_write direct_read"},
	} {
		t.Run(c.flag, func(t *testing.T) {
			mount, want := rig.Mount(t, "--server", url, "--path", c.flag), testenv.Bytes(uint64(i), sizeBytes)
			check(t, os.WriteFile(mount.Path(c.flag), want, 0o644))
			expectFile(t, mount.Path(c.flag), want)
			carriedBytes := sizeBytes * 3 / 4
			if c.flag == "long" {
				carriedBytes = 500 // payloads have chunks of their own
			}
			expectTraffic(t, mount, carriedBytes, strings.Fields(c.carriers)...)
			mount.Unmount()
		})
	}
}

// exerciseChosenPaths leaves the choice to the client, which goes by size.
func exerciseChosenPaths(t *testing.T, mount *rig.Mounted, largeWrites, largeReads string) {
	write := func(sizeBytes int, carrier string) {
		t.Helper()
		path, want := mount.Path(fmt.Sprint(sizeBytes)), testenv.Bytes(1, sizeBytes)
		for range 3 { // the first may only ask for a buffer or a lease
			check(t, os.WriteFile(path, want, 0o644))
		}
		expectFile(t, path, want)
		expectTraffic(t, mount, sizeBytes, carrier)
	}
	write(1000, "inline")
	write(24<<10, "fast")
	write(2<<20, largeWrites)
	expectTraffic(t, mount, 1<<20, largeReads)

	const longBytes = 16 << 10
	check(t, unix.Setxattr(mount.Path("1000"), "user.long", testenv.Bytes(2, longBytes), 0))
	expectTraffic(t, mount, longBytes, "long_call")
	for n := range 50 {
		check(t, os.Symlink("x", mount.Path(fmt.Sprintf("%0250d", n))))
	}
	_, err := os.ReadDir(mount.Dir)
	check(t, err)
	expectTraffic(t, mount, 8<<10, "long_reply")

	// A chunk of this many runs is a long call too, unless it ages and leaves in parts.
	scattered, want := openFile(t, mount.Path("scattered"), createFlags), make([]byte, 3999)
	for offset := 0; offset < len(want); offset += 2 {
		want[offset] = 1
		writeAt(t, scattered, []byte{1}, offset)
	}
	check(t, scattered.Close())
	expectFile(t, mount.Path("scattered"), want)
}

func TestEveryPathCarriesAMountsTrafficOverShm(t *testing.T) {
	url := rig.Serve(t, rig.ServerOptions{Listen: []string{"shm://" + testenv.Dir(t) + "/sock"}}).URL("shm")
	exerciseForcedPaths(t, url, 5<<20+1)
	exerciseChosenPaths(t, rig.Mount(t, "--server", url), "read_chunk", "write_chunk")
}

func TestAPathThatTheTransportLacksIsRefused(t *testing.T) {
	url := rig.Serve(t, rig.ServerOptions{}).URL("tcp")
	for _, path := range []string{"fast", "direct"} {
		mount := rig.Launch{}.Start(t, "crfs", "mount", "--foreground", "--server", url, "--path", path, rig.MountPoint(t))
		rig.Eventually(t, "the mount starts or fails", func() bool { return !mount.Running() || strings.Contains(mount.Log(), "mounted") })
		if mount.Running() {
			t.Errorf("--path %s was ignored on TCP", path)
		}
	}
}
