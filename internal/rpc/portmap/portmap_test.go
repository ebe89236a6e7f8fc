package portmap

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

var nfs, mount = Program{100003, 3}, Program{100005, 3}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestRegisterWithoutRpcbind(t *testing.T) {
	_, err := Register(t.Context(), filepath.Join(testenv.Dir(t), "none"), netip.MustParseAddrPort("127.0.0.1:2049"), nfs)
	if !errors.Is(err, ErrAbsent) {
		t.Errorf("got %v, want %v", err, ErrAbsent)
	}
}

func TestPortOf(t *testing.T) {
	for address, want := range map[string]int{"10.0.0.1.8.1": 2049, "::1.255.255": 65535, "": 0, "/run/a.b.sock": 0, "::.256.0": 0} {
		if got := portOf(address); got != want {
			t.Errorf("%q: got %d, want %d", address, got, want)
		}
	}
}

// rpcbind's addresses are fixed, so the test runs itself again in namespaces of
// its own, where the machine's rpcbind cannot be reached.
func TestWithRealRpcbind(t *testing.T) {
	testenv.Root(t)
	rpcbind := testenv.Program(t, "rpcbind", "rpcbind")
	const isolated = "CRFS_TEST_ISOLATED"
	if os.Getenv(isolated) == "" {
		launch := rig.Launch{Prefix: []string{"unshare", "--net", "--mount"}, Env: []string{isolated + "=1"}}
		if result := launch.Run(t, os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$"); result.Code != 0 || !strings.Contains(result.Stdout, "--- PASS") {
			t.Fatalf("exit code %d", result.Code)
		}
		return
	}
	must(t, unix.Mount("run", "/run", "tmpfs", 0, ""))
	rig.Must(t, "ip", "link", "set", "lo", "up")
	rig.Launch{}.Start(t, rpcbind, "-f")
	rig.Eventually(t, "rpcbind answers", func() bool {
		_, err := Find(t.Context(), "127.0.0.1:111", nfs)
		return errors.Is(err, ErrUnregistered)
	})
	register := func(listener string, programs ...Program) (*Registration, error) {
		return Register(t.Context(), LocalSocket, netip.MustParseAddrPort(listener), programs...)
	}
	wantPort := func(host string, p Program, want int) {
		t.Helper()
		if got, err := Find(t.Context(), host+":111", p); got != want || errors.Is(err, ErrUnregistered) != (want == 0) {
			t.Errorf("program %d on %s: got port %d and %v, want %d", p.Number, host, got, err, want)
		}
	}

	first, err := register("[::]:3000", nfs)
	must(t, err)
	wantPort("127.0.0.1", nfs, 3000)
	if listed := strings.Join(strings.Fields(rig.Must(t, "rpcinfo", "-p", "127.0.0.1")), " "); !strings.Contains(listed, "100003 3 tcp 3000") {
		t.Errorf("rpcinfo lists %s", listed)
	}
	if _, err := register("127.0.0.1:4000", mount, nfs); !strings.Contains(fmt.Sprint(err), "port 3000") {
		t.Errorf("a second server got %v", err)
	}
	wantPort("127.0.0.1", nfs, 3000)
	wantPort("127.0.0.1", mount, 0)

	restarted, err := register("[::]:3000", nfs, mount)
	must(t, err)
	must(t, restarted.Unregister(t.Context()))
	wantPort("127.0.0.1", nfs, 0)

	_, err = register("[::1]:5000", nfs)
	must(t, err)
	must(t, first.Unregister(t.Context()))
	wantPort("[::1]", nfs, 5000)
}
