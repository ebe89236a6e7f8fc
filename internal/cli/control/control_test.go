package control

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/vfs"
)

var nameCommand = Command[bool, string]{Name: "name"}

func newMount() Mount {
	return Mount{Dir: "/mnt", device: "test-" + rand.Text(), owner: uint32(os.Geteuid())}
}

// serve starts a server that answers with its name, and counts the calls it runs.
func serve(t *testing.T, mount Mount, name string, present bool) *atomic.Int32 {
	s, calls := NewServer(false), new(atomic.Int32)
	nameCommand.Handle(s, func(context.Context, Caller, bool) (string, error) { calls.Add(1); return name, nil })
	if err := s.Listen(mount, func() bool { return present }); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return calls
}

func TestTheLastMountWithADeviceNumberAnswers(t *testing.T) {
	mount := newMount()
	for i := range 20 {
		serve(t, mount, fmt.Sprint(i), true)
		if got, err := nameCommand.Call(t.Context(), mount, true); got != fmt.Sprint(i) || err != nil {
			t.Fatalf("after mount %d the answer is %q, %v", i, got, err)
		}
	}
}

func TestAProcessThatOutlivesItsMountRunsNoCommand(t *testing.T) {
	mount := newMount()
	calls := serve(t, mount, "old", false)
	if _, err := nameCommand.Call(t.Context(), mount, true); !errors.Is(err, ErrNoProcess) || calls.Load() != 0 {
		t.Errorf("it ran %d, and the caller got %v", calls.Load(), err)
	}
}

func TestATimeOutIsNotTakenForADeadProcess(t *testing.T) {
	mount := newMount()
	serve(t, mount, "live", true)
	ctx, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	_, err := nameCommand.Call(ctx, mount, true)
	if errors.Is(err, ErrNoProcess) || !errors.Is(err, vfs.ErrUnreachable) || !strings.Contains(err.Error(), "no answer") {
		t.Errorf("got %v", err)
	}
}
