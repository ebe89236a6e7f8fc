//go:build guest

package pincache_test

import (
	"bytes"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
	"github.com/crfs/crfs/internal/rpc/fabric/verbs"
	"github.com/crfs/crfs/pincache"
)

var overVerbs = fabrictest.Subject{
	New:     func() fabric.Fabric { return verbs.New(verbs.Options{}) },
	Address: func(testing.TB) string { return os.Getenv("RDMA_ADDR") + ":0" },
}

// Both ends live in one process, so they share its one limit and its one cache.
func TestGuestOrdinaryUserUnderTheDefaultLimit(t *testing.T) {
	if os.Geteuid() == 0 {
		child := exec.Command(os.Args[0], "-test.run", "^"+t.Name()+"$")
		child.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		child.Dir = "/"
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	must(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 8 * mib, Max: 8 * mib}))
	n := overVerbs.Listen(t, fabric.Queue{MessageBytes: 8 * kib, Receives: 2000})
	if n.Receives() < 100 || n.Receives() > 256 {
		t.Errorf("%d receives of 8 KiB are posted, want nearly a quarter of the limit", n.Receives())
	}
	dialler, acceptor := n.Connect(fabrictest.Roomy)
	var log bytes.Buffer
	cache := pincache.New(pincache.Options{Log: slog.New(slog.NewTextHandler(&log, nil))})
	memory := fabrictest.Memory(t, 12*mib)
	exercise(t, cache, dialler.Conn, cache, acceptor.Conn, memory, 12, 1)

	_, err := dialler.Domain().Register(t.Context(), memory)
	mustBe(t, err, fabric.ErrLimit)
	if !strings.Contains(err.Error(), "ulimit -l") || !strings.Contains(log.String(), "ulimit -l") {
		t.Errorf("the error %q and the log %q must both say how to raise the limit", err, &log)
	}
	must(t, cache.Close())
}

func TestGuestTransfersRegisterOnce(t *testing.T) {
	n := overVerbs.Listen(t, fabrictest.Roomy)
	dialler, acceptor := n.Connect(fabrictest.Roomy)
	cache, memory := pincache.New(pincache.Options{}), fabrictest.Memory(t, mib)
	remote := dialler.Open(dialler.Registered(make([]byte, 4*kib)), fabric.RemoteRead)
	before := n.Fabric.Stats().Registrations
	for at := 0; at < len(memory); at += 32 * kib {
		must(t, cache.Read(t.Context(), acceptor.Conn, memory[at:][:4*kib], remote))
	}
	if made := n.Fabric.Stats().Registrations - before; made != 1 {
		t.Errorf("%d registrations, want 1: %+v", made, cache.Stats())
	}
	must(t, cache.Close())
}
