//go:build guest

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// mirrorCounts returns a server's metrics of its mirror, by their last words.
func mirrorCounts(t *testing.T, address string) map[string]float64 {
	response, err := http.Get("http://" + address + "/metrics")
	check(t, err)
	text, err := io.ReadAll(response.Body)
	check(t, err)
	check(t, response.Body.Close())
	counts := map[string]float64{}
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, "crfsd_mirror_"); ok {
			name, value, _ := strings.Cut(strings.TrimSpace(rest), " ")
			counts[name], err = strconv.ParseFloat(value, 64)
			check(t, err)
		}
	}
	return counts
}

func TestGuestNativeFlushMirrorsIntoDevDAX(t *testing.T) {
	const device = "/dev/dax0.0"
	urls := []string{"rdma://" + os.Getenv("RDMA_ADDR") + ":20051", "rdma://" + os.Getenv("RDMA_ADDR") + ":20052"}
	metrics, store := fmt.Sprint("127.0.0.1:", rig.FreePort(t)), testenv.TmpfsDir(t)+"/store"
	rig.Must(t, "crfsd", "format", "--store", store, "--size", "64M")
	rig.Must(t, "crfsd", "format", "--store", device, "--force")
	rig.Must(t, "crfsd", "demote", "--store", device, "--yes")
	serve := func(i int, store string, args ...string) pairServer {
		args = append(args, "--mirror", urls[1-i], "--failover-timeout", "20s")
		return pairServer{Server: rig.Serve(t, rig.ServerOptions{Store: store, Size: "none", Listen: urls[i : i+1], Args: args})}
	}
	mirror := serve(1, device)
	primary, _ := settled(t, serve(0, store, "--metrics", metrics), mirror)

	data, before := testenv.Bytes(1, 6<<20+17), mirrorCounts(t, metrics)
	mount := rig.Mount(t, "--server", strings.Join(urls, ","))
	check(t, os.WriteFile(mount.Path("checkpoint"), data, 0o644))
	after := mirrorCounts(t, metrics)
	grew := func(name string) int { return int(after[name] - before[name]) }
	if grew("placed_bytes_total") < len(data) || grew("native_flushes_total") == 0 || grew("carried_bytes_total")+grew("requested_flushes_total") != 0 {
		t.Errorf("the checkpoint did not go by RDMA WRITE and native FLUSH alone: %v, then %v", before, after)
	}

	primary.Destroy()
	rig.Must(t, "crfsd", "promote", "--store", device, "--yes", "--force")
	expectFile(t, mount.Path("checkpoint"), data)
}
