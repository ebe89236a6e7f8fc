//go:build guest

package verbs

import (
	"bytes"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
	"github.com/crfs/crfs/internal/testenv"
)

const childMarker = "CRFS_TEST_CHILD"

// inChild runs the test again, with the libraries loaded afresh, and returns its output.
func inChild(t *testing.T, env ...string) string {
	t.Helper()
	child := exec.Command(os.Args[0], "-test.run", "^"+t.Name()+"$", "-test.timeout", "90s")
	child.Env = append(append(os.Environ(), childMarker+"=1"), env...)
	output, err := child.CombinedOutput()
	if err != nil {
		t.Fatalf("with %v: %v\n%s", env, err, output)
	}
	return string(output)
}

// readThrough moves bytes through a grant of the acceptor's memory.
func readThrough(t *testing.T, dialler, acceptor fabrictest.End, memory []byte) {
	copy(memory, testenv.Bytes(1, len(memory)))
	target := dialler.Registered(make([]byte, len(memory)))
	must(t, dialler.Read(t.Context(), target, acceptor.Open(acceptor.Register(memory), fabric.RemoteRead)))
	if !bytes.Equal(target.Bytes, memory) {
		t.Error("the wrong bytes arrived")
	}
}

func TestGuestSiteSettingsReachTheDevice(t *testing.T) {
	if os.Getenv(childMarker) != "" {
		dialler, acceptor := connect(t, Options{trustWindows: true})
		store := filepath.Join(testenv.TmpfsDir(t), "store")
		must(t, os.WriteFile(store, make([]byte, 4096), 0o600))
		readThrough(t, dialler, acceptor, mapFile(t, store, 0, 4096))
		if !acceptor.Domain().Traits().GrantsRegister {
			_, _ = os.Stdout.WriteString("by window\n")
		}
		return
	}
	provider := filepath.Join(t.TempDir(), "provider.so")
	shell(t, "cc -shared -fPIC -o "+provider+" ../../../../test/testdata/provider.c")
	// Each end registers its messages, the dialler a buffer, and the acceptor its store.
	for env, counts := range map[string]map[string]int{
		"CRFS_RDMA_TOS=106": {"traffic class 106": 2, "relaxed": 3, "strict": 1, "by window": 1},
		"NO_WINDOWS=1":      {"traffic class 0": 2, "by window": 0},
		"CRFS_RDMA_WINDOWS=off CRFS_RDMA_RELAXED_ORDERING=off": {"relaxed": 0, "by window": 0},
	} {
		output := inChild(t, append(strings.Fields(env), "LD_PRELOAD="+provider)...)
		for text, want := range counts {
			if got := strings.Count(output, text); got != want {
				t.Errorf("with %s, %q came %d times, want %d:\n%s", env, text, got, want, output)
			}
		}
	}
}

// The kernel sends these events: when a bond fails over, and when a driver is reloaded.
func TestGuestAListenerComesBack(t *testing.T) {
	const address, addDevice = "198.51.100.1", "rdma link add spare type rxe netdev spare0"
	if os.Getenv(childMarker) == "" {
		shell(t, `modprobe bonding max_bonds=0; ip link add spare0 type bond mode active-backup fail_over_mac active
			for port in port0 port1; do ip link add $port type dummy; ip link set $port master spare0; done
			ip link set spare0 up; ip address add `+address+"/24 dev spare0; "+addDevice)
		defer shell(t, "rdma link delete spare || true; for link in spare0 port0 port1; do ip link delete $link; done")
		inChild(t, "RDMA_ADDR="+address)
		return
	}
	f := New(Options{})
	listener, err := f.Listen(address+":0", fabrictest.Roomy)
	must(t, err)
	// serves accepts as a server does, until a peer is heard.
	serves := func() {
		heard := make(chan struct{})
		go func() {
			defer close(heard)
			testenv.Await(t, "the listener is back", func() bool {
				request, err := listener.Accept()
				if err == nil {
					request.Reject("heard")
				}
				return err == nil
			})
		}()
		testenv.Await(t, "a peer is heard", func() bool {
			_, err := f.Dial(t.Context(), listener.Addr(), nil, fabrictest.Roomy)
			return errors.Is(err, fabric.ErrRejected)
		})
		<-heard
	}
	shell(t, "ip link set spare0 type bond active_slave port1")
	_, err = listener.Accept()
	mustBe(t, err, errAddressMoved)
	serves()

	reload := exec.Command("sh", "-ec", "rdma link delete spare; "+addDevice)
	must(t, reload.Start())
	_, err = listener.Accept()
	mustBe(t, err, errDeviceGone)
	serves()
	must(t, errors.Join(reload.Wait(), listener.Close()))
	_, err = listener.Accept()
	mustBe(t, err, net.ErrClosed)
}
