package server_test

import (
	"errors"
	"net"
	"testing"

	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/persist"
)

func TestListenRefusesBadURLsAndAClosedServer(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	for _, url := range []string{"127.0.0.1:0", "tcp://127.0.0.1:0/export", "shm://" + testenv.Dir(t) + "/missing/sock"} {
		if _, err := host.Server.Listen(url); err == nil {
			t.Errorf("it listens on %s", url)
		}
	}
	host.Stop()
	if _, err := host.Server.Listen("tcp://127.0.0.1:0"); !errors.Is(err, net.ErrClosed) {
		t.Errorf("a closed server gave %v", err)
	}
}

func TestAMirroredStoreCannotBeServedInProcess(t *testing.T) {
	path := testenv.TmpfsDir(t) + "/store"
	medium, err := persist.OpenMedium(path, 1<<20)
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(mirror.WriteLabel(medium, mirror.Label{Role: mirror.Current}), medium.Close()); err != nil {
		t.Fatal(err)
	}
	for range 2 { // a refusal leaves it unlocked
		if _, err := persist.OpenMedium(path, 0); !errors.Is(err, persist.ErrMirrored) {
			t.Errorf("got %v", err)
		}
	}
}
