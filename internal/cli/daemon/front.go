package daemon

import (
	"errors"
	"sync"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

var errNotServing = errors.New("the server is not serving")

// front is what the listeners serve. It lets them be open before the store is,
// and lets the service behind them change.
type front struct {
	// A connection waits for the start to end, well or not: to whoever sees the
	// port open, a refusal would look like a fault.
	started  chan struct{}
	endStart func()

	mu       sync.Mutex
	service  oncrpc.Service
	admitted map[*admission]struct{}
	handlers sync.WaitGroup
}

func newFront() *front {
	started := make(chan struct{})
	return &front{started: started, endStart: sync.OnceFunc(func() { close(started) })}
}

type admission struct {
	oncrpc.Handler
	front      *front
	disconnect func()
}

func (f *front) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	<-f.started
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.service == nil {
		return nil, errNotServing
	}
	handler, err := f.service.Admit(peer)
	if err != nil {
		return nil, err
	}
	a := &admission{Handler: handler, front: f, disconnect: peer.Disconnect}
	f.admitted[a] = struct{}{}
	f.handlers.Add(1)
	return a, nil
}

func (a *admission) Close() {
	a.Handler.Close()
	a.front.mu.Lock()
	defer a.front.mu.Unlock()
	delete(a.front.admitted, a)
	a.front.handlers.Done()
}

// open has service answer new connections. The front must be shut.
func (f *front) open(service oncrpc.Service) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.service, f.admitted = service, map[*admission]struct{}{}
	f.endStart()
}

// shut ends every connection, and waits until none of their calls is running.
func (f *front) shut() {
	f.mu.Lock()
	admitted := f.admitted
	f.service, f.admitted = nil, nil
	f.mu.Unlock()
	for a := range admitted {
		a.disconnect()
	}
	f.handlers.Wait()
}
