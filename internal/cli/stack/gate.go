package stack

import (
	"errors"
	"sync"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

var errNotServing = errors.New("the server is not serving")

// gate is what the listeners serve. It lets them be open before the store is,
// and lets the service behind them change.
type gate struct {
	// A connection waits for the start to end, well or not: to whoever sees the
	// port open, a refusal would look like a fault.
	started  chan struct{}
	endStart func()

	mu       sync.Mutex
	service  oncrpc.Service
	admitted map[*admission]struct{}
	handlers sync.WaitGroup
}

func newGate() *gate {
	started := make(chan struct{})
	return &gate{started: started, endStart: sync.OnceFunc(func() { close(started) })}
}

type admission struct {
	oncrpc.Handler
	gate       *gate
	disconnect func()
}

func (g *gate) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	<-g.started
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.service == nil {
		return nil, errNotServing
	}
	handler, err := g.service.Admit(peer)
	if err != nil {
		return nil, err
	}
	a := &admission{Handler: handler, gate: g, disconnect: peer.Disconnect}
	g.admitted[a] = struct{}{}
	g.handlers.Add(1)
	return a, nil
}

func (a *admission) Close() {
	a.Handler.Close()
	a.gate.mu.Lock()
	defer a.gate.mu.Unlock()
	delete(a.gate.admitted, a)
	a.gate.handlers.Done()
}

// open has service answer new connections. It is called once.
func (g *gate) open(service oncrpc.Service) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.service, g.admitted = service, map[*admission]struct{}{}
	g.endStart()
}

// shut ends every connection, and waits until none of their calls is running.
func (g *gate) shut() {
	g.mu.Lock()
	admitted := g.admitted
	g.service, g.admitted = nil, nil
	g.mu.Unlock()
	for a := range admitted {
		a.disconnect()
	}
	g.handlers.Wait()
}
