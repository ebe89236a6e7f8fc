//go:build guest

package e2e

import (
	"os"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// No test that follows this one in the last boot needs the second NVDIMM as fsdax.
func TestGuestNativeLAMMPSResumesFromTwoDataServersOnNVDIMMs(t *testing.T) {
	rig.Must(t, "hostname", "localhost") // Open MPI refuses the guest's, "(none)"
	rig.Must(t, "ndctl", "create-namespace", "--force", "--reconfig", "namespace1.0", "--mode", "devdax", "--map", "mem")
	cluster := rig.ServeCluster(t, rig.ServerOptions{Size: "16M", Listen: overRDMA(t)})
	var addresses []string
	for _, device := range []string{devdax, "/dev/dax1.0"} {
		addresses = append(addresses, loopbackAddress(t))
		rig.Must(t, "crfsd", "format", "--store", device, "--force")
		cluster.Add(rig.ServerOptions{Store: device, Size: "none", Listen: overRDMA(t), Args: []string{"--metrics", addresses[len(addresses)-1]}})
	}
	expectCounted := func(counter string, inAll int) {
		t.Helper()
		sum := 0
		for _, address := range addresses {
			_, text := httpGet(t, address, "/metrics")
			count := figure(t, text, "crfsd_data_server_transfers_"+counter+"_total")
			expectAtLeast(t, counter+" of one data server", count, 1)
			sum += count
		}
		t.Logf("%s: %d", counter, sum)
		expectAtLeast(t, counter+" of both", sum, inAll)
	}
	mount := rig.Mount(t, "--server", cluster.Name().URL("rdma"), "--chunk-size=64K", "--path=direct")
	restart, local := mount.Path("melt.restart"), testenv.TmpfsDir(t)+"/melt.restart"
	writeLAMMPS(t, restart+"\nwrite_restart "+local)
	want, err := os.ReadFile(local)
	check(t, err)
	expectCounted("direct_write_bytes", len(want)-vfs.SmallFileBytes)
	expectCounted("native_flushes", 2)

	mount.Kill()
	for _, server := range cluster.Name().All() {
		server.Restart()
	}
	mount.Remount()
	thermo := resumeLAMMPS(t, restart)
	expectCounted("direct_read_bytes", 2) // not all: a read that spans two objects of one server is gathered
	expectEqual(t, "what LAMMPS computes", thermo, resumeLAMMPS(t, local))
	expectFile(t, restart, want)
}
