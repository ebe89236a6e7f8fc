package relay

import (
	"sync/atomic"
	"testing"
	"time"
)

// serveAll runs a relay on the requests sent to the channel, until the test ends.
func serveAll(t *testing.T, limit *Limit) chan<- func() {
	requests, done, ended := make(chan func()), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		var receiving atomic.Int32
		Run(done, limit, func(turn *Relay) {
			for {
				if receiving.Add(1) > 1 {
					t.Error("two workers have the turn")
				}
				request, ok := <-requests
				if receiving.Add(-1); !ok || !turn.Serve(0, 0, request) {
					return
				}
			}
		})
	}()
	t.Cleanup(func() { close(requests); close(done); <-ended })
	return requests
}

func taken(requests chan<- func(), request func(), patience time.Duration) bool {
	select {
	case requests <- request:
		return true
	case <-time.After(patience):
		return false
	}
}

func TestABlockedRequestHoldsUpNoOtherUntilTheLimit(t *testing.T) {
	for name, limit := range map[string]*Limit{"PerRelay": {PerRelay: 4, Shared: 100}, "Shared": {PerRelay: 100, Shared: 3}} {
		t.Run(name, func(t *testing.T) {
			requests, release := serveAll(t, limit), make(chan struct{})
			for round := range 3 {
				for range 1000 { // so that the next is taken for quick
					requests <- func() {}
				}
				for i := range 4 {
					if !taken(requests, func() { <-release }, time.Minute) {
						t.Fatalf("round %d: request %d waits for those before it", round, i)
					}
				}
				if taken(requests, func() {}, 20*time.Millisecond) {
					t.Error("a request was served past the limit")
				}
				for range 4 {
					release <- struct{}{}
				}
			}
		})
	}
}
