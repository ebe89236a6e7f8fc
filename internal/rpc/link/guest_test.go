//go:build guest

package link_test

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/testenv"
)

func onVerbs(t testing.TB) link.URL {
	address := os.Getenv("RDMA_ADDR")
	testenv.Require(t, address != "", "RDMA_ADDR is not set; run make test-vm")
	return link.URL{Scheme: link.RDMA, Host: address}
}

func TestGuestVerbs(t *testing.T) {
	everyTransport.run(t, onVerbs)
	everyFabric.run(t, onVerbs)
}

func TestGuestLinkOnVerbs(t *testing.T) { everyLink.run(t, onVerbs) }

func TestGuestManyConnections(t *testing.T) {
	testManyConnections(t, onVerbs, testenv.Number(t, "CRFS_CONNECTIONS", 50))
}

// Both ends share the one limit, with the default number of connections.
func TestGuestDefaultMemlock(t *testing.T) {
	const nobody, limitBytes = 65534, 8 * miB
	if os.Geteuid() == 0 {
		child := exec.CommandContext(bounded(t), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
		child.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limitBytes, Max: limitBytes}))
	if got := fabric.LockableBytes(); got != limitBytes {
		t.Fatalf("this process may lock %d bytes", got)
	}
	memory := mapped(t, 16*miB)
	r := newRig(t, onVerbs, setup{service: echo.Service{Memory: mapped(t, len(memory))}, limits: oncrpc.Limits{Connections: 2048}})
	r.clientHost = r.serverHost
	hammer(t, r.dial(none), memory, 8, 4)
	if waits := r.serverHost.Stats().Pins.Waits; waits == 0 {
		t.Error("the limit was never reached")
	}
}
