package failover

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/store/mirror"
)

// term is one spell as the primary.
type term struct {
	lease    *etcdLease // nil without etcd
	promoted bool
	order    *promotion // what began it, if an operator did
	primary  *mirror.Primary

	mu      sync.Mutex
	server  Server // nil until it may serve, and once it may not
	clients map[*connection]struct{}

	handlers sync.WaitGroup // of clients
}

func (t *term) holds() bool { return t.lease == nil || t.lease.Holds() }

func (t *term) lapsed() <-chan struct{} {
	if t.lease == nil {
		return nil
	}
	return t.lease.ctx.Done()
}

func (t *term) answerOrder(err error) {
	if t.order != nil {
		t.order.answer <- err
		t.order = nil
	}
}

// lead serves until ctx ends or this server is deposed. An error ends the node.
func (n *Node) lead(ctx context.Context, t *term) (err error) {
	defer func() { t.answerOrder(errors.Join(errors.New("the server could not take over"), err)) }()
	options := mirror.LeadOptions{LastRecord: n.store.LastRecord, Promoted: t.promoted}
	if t.lease != nil {
		options.Arbiter = t.lease
		defer t.lease.release()
	}
	if options.Roots, err = n.store.Roots(n.medium); err != nil {
		return err
	}
	if t.primary, err = n.copy.Lead(options); err != nil {
		return err
	}
	n.standby.Store(nil)
	n.term.Store(t)
	defer n.term.Store(nil)

	// Opening waits for the mirror, perhaps for ever.
	var server Server
	opened := make(chan error, 1)
	go func() {
		var err error
		if server, err = n.store.Serve(t.primary); err == nil {
			err = t.primary.Opened(server)
		}
		opened <- err
	}()
	for began := time.Now(); ; opened = nil {
		var deposed error
		select {
		case err = <-opened:
			if err == nil {
				t.admitClients(server)
				n.log.Info("serving as the primary", "epoch", n.copy.Label().Epoch, "promoted", t.promoted, "opened_in", time.Since(began))
				t.answerOrder(nil)
				continue
			}
			opened = nil
		case <-ctx.Done():
		case <-t.lapsed():
			deposed = context.Cause(t.lease.ctx)
		case <-t.primary.Deposed():
			deposed = t.primary.Err()
		}
		t.dropClients()
		if opened != nil || deposed != nil || err != nil || t.primary.State() == mirror.Waiting {
			_ = t.primary.Close() // it cannot fail
		}
		if opened != nil {
			<-opened
		}
		return errors.Join(err, n.closeServer(t, server), n.stepDown(deposed))
	}
}

func (t *term) admitClients(server Server) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.server, t.clients = server, map[*connection]struct{}{}
}

// dropClients comes before the store is made to fail, so that no client hears
// of the failure: each sends its calls again to the next primary.
func (t *term) dropClients() {
	t.mu.Lock()
	clients := t.clients
	t.server, t.clients = nil, nil
	t.mu.Unlock()
	for client := range clients {
		client.disconnect()
	}
}

// closeServer closes the store, cleanly if the mirror still answers.
func (n *Node) closeServer(t *term, server Server) error {
	closed := make(chan error, 1)
	go func() {
		t.handlers.Wait()
		if server == nil {
			closed <- nil
		} else {
			closed <- server.Close()
		}
	}()
	for {
		select {
		case err := <-closed:
			if t.primary.Err() != nil {
				err = nil // it was made to fail, and its journal holds all that counts
			}
			return errors.Join(err, t.primary.Close())
		case <-time.After(n.pollInterval()):
			if t.primary.Err() != nil || !t.holds() || t.primary.State() == mirror.Waiting {
				_ = t.primary.Close() // it cannot fail
			}
		}
	}
}

// stepDown acts on the reason why a term was cut short, if it was.
func (n *Node) stepDown(deposed error) error {
	if deposed == nil || errors.Is(deposed, mirror.ErrMediumFailed) {
		return deposed
	}
	if errors.Is(deposed, mirror.ErrBehind) {
		n.log.Info("opening the store again", "because", deposed)
		return nil
	}
	n.log.Warn("no longer the primary", "cause", deposed)
	if n.etcd != nil {
		return nil
	}
	return n.copy.Relabel(func(l *mirror.Label) {
		if l.Degraded() {
			l.Role = mirror.Diverged
		} else {
			l.Role = mirror.Stale
		}
	})
}
