package fusefs

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/cli/daemon"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// The mount, the client, the server and its store are all in this process, so
// its heap sees the whole path. One copy of the data would be 100 times the limit.
func TestSteadyWritesAllocateNoPayload(t *testing.T) {
	dir := testenv.TmpfsDir(t)
	urls := []string{"shm://" + filepath.Join(dir, "sock")}
	server, err := daemon.Start(t.Context(), daemon.Config{Store: filepath.Join(dir, "store"), Size: 256 << 20, Listen: urls}, nil, quiet)
	must(t, err)
	defer func() { must(t, server.Close()) }()
	c, err := client.Dial(t.Context(), urls, client.Options{PoolBytes: 8 << 20, Logger: quiet})
	must(t, err)
	defer func() { must(t, c.Close()) }()

	for name, w := range map[string]struct {
		writeBytes, totalBytes int
		writeback              bool
	}{
		"large":     {4 << 20, 32 << 20, false},
		"small":     {8 << 10, 16 << 20, false},
		"writeback": {1 << 20, 16 << 20, true},
	} {
		t.Run(name, func(t *testing.T) {
			s, err := Mount(rig.MountPoint(t), c, Options{Writeback: w.writeback, Logger: quiet})
			must(t, err)
			file, err := os.Create(filepath.Join(s.mountpoint, name))
			must(t, err)
			defer func() { must(t, errors.Join(file.Close(), s.Unmount())) }()
			data := testenv.Bytes(1, w.writeBytes)
			write := func() (allocatedBytes uint64) {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				for offset := 0; offset < w.totalBytes; offset += w.writeBytes {
					_, err := file.WriteAt(data, int64(offset))
					must(t, err)
				}
				must(t, file.Sync())
				runtime.ReadMemStats(&after)
				return after.TotalAlloc - before.TotalAlloc
			}
			// Workers and message buffers are made in whichever pass first needs
			// them. A payload buffer would be made in every pass.
			perByte := float64(min(write(), write(), write(), write())) / float64(w.totalBytes)
			if t.Logf("%.5f bytes allocated for each byte written", perByte); perByte > 0.01 {
				t.Fail()
			}
		})
	}
}
