//go:build guest

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestGuestTooLittleLockedMemoryFallsBackToTCP(t *testing.T) {
	limited := rig.Launch{Prefix: strings.Fields("prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock")}
	for name, ends := range map[string]struct{ server, mount rig.Launch }{"server": {server: limited}, "mount": {mount: limited}} {
		t.Run(name, func(t *testing.T) {
			urls := []string{fmt.Sprintf("rdma://%s:%d", os.Getenv("RDMA_ADDR"), rig.FreePort(t)), "tcp://" + loopbackAddress(t)}
			rig.Serve(t, rig.ServerOptions{Launch: ends.server, Size: "32M", Listen: urls})
			mount, data := ends.mount.Mount(t, "--server", strings.Join(urls, ",")), testenv.Bytes(1, 1<<20)
			check(t, os.WriteFile(mount.Path("checkpoint"), data, 0o644))
			expectFile(t, mount.Path("checkpoint"), data)
			if log := mount.Log(); !strings.Contains(log, "fell back") || !strings.Contains(log, "of locked memory, and has 64") {
				t.Errorf("the mount does not say why it is on TCP:\n%s", log)
			}
			mount.Unmount()
		})
	}
}
