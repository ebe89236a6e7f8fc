package daemon

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

var errReached = errors.New("the service was asked")

type refuser struct{}

func (refuser) Admit(oncrpc.Peer) (oncrpc.Handler, error) { return nil, errReached }

func TestAnEarlyConnectionWaitsForTheStartToEnd(t *testing.T) {
	for want, end := range map[error]func(*Daemon) error{
		errReached:    func(d *Daemon) error { d.front.open(refuser{}); return nil },
		errNotServing: (*Daemon).stop,
	} {
		synctest.Test(t, func(t *testing.T) {
			d, answer := &Daemon{front: newFront()}, make(chan error, 1)
			go func() { _, err := d.front.Admit(oncrpc.Peer{}); answer <- err }()
			if synctest.Wait(); len(answer) > 0 {
				t.Fatalf("the connection did not wait: %v", <-answer)
			}
			if err := end(d); err != nil {
				t.Fatal(err)
			}
			if got := <-answer; !errors.Is(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
		})
	}
}
