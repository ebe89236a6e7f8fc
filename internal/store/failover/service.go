package failover

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/internal/sys/chans"
)

// resolveEvery is how soon a peer that has moved to a new address is known again.
const resolveEvery = 30 * time.Second

// connection routes the calls of one connection: the other server's to the
// copy, and a client's to the server of the term in which it connected.
type connection struct {
	peer    oncrpc.Peer
	pair    oncrpc.Handler // nil unless the other server may be calling
	exposed bool           // it is plain, and the other server must come by TLS
	term    *term          // nil unless it was admitted as a client
	client  oncrpc.Handler
	dropped atomic.Bool
}

// Admit implements oncrpc.Service.
func (n *Node) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	c := &connection{peer: peer, exposed: n.config.Peer.Scheme == link.TLS && !peer.Private()}
	if n.mayBePeer(peer) {
		c.pair = n.copy.Handler(peer)
	}
	if err := c.admitAsClient(n.term.Load()); err != nil && c.pair == nil {
		return nil, err
	}
	return c, nil
}

var errStandby = errors.New("this server is a standby")

func (c *connection) admitAsClient(t *term) error {
	if t == nil {
		return errStandby
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.server == nil {
		return errStandby
	}
	client, err := t.server.Admit(c.peer)
	if err == nil {
		c.term, c.client, t.clients[c] = t, client, struct{}{}
		t.handlers.Add(1)
	}
	return err
}

// mayBePeer only spares the copy from unrelated hosts. The copy checks for itself who
// its primary is.
func (n *Node) mayBePeer(peer oncrpc.Peer) bool {
	addr := peer.Addr.Addr().WithZone("")
	known := n.peerAddrs.Load()
	return peer.Transport == link.SHM || addr.IsLoopback() || peer.Addr.Addr() == peer.Local.Addr() ||
		(known != nil && slices.Contains(*known, addr)) ||
		slices.ContainsFunc(n.config.Allow, func(network netip.Prefix) bool { return network.Contains(addr) })
}

func (n *Node) resolvePeer(ctx context.Context) {
	for n.config.Peer.Scheme != link.SHM && ctx.Err() == nil {
		delay := n.config.Timeout
		// A failure shows in the log as a failure to dial.
		if addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", n.config.Peer.Host); err == nil {
			for i, addr := range addrs {
				addrs[i] = addr.Unmap().WithZone("")
			}
			n.peerAddrs.Store(&addrs)
			delay = resolveEvery
		}
		chans.Sleep(ctx.Done(), delay)
	}
}

func (c *connection) handlerOf(proc oncrpc.Procedure) oncrpc.Handler {
	if proc.Program == mirror.Program {
		return c.pair
	}
	return c.client
}

func (c *connection) PayloadAt(proc oncrpc.Procedure, prefix []byte) (int, bool) {
	if handler := c.handlerOf(proc); handler != nil {
		return handler.PayloadAt(proc, prefix)
	}
	return 0, false
}

func (c *connection) Serve(req *oncrpc.Request) {
	switch handler := c.handlerOf(req.Procedure); {
	case req.Program == mirror.Program && c.exposed:
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.NeedsTLS}) // a failure has ended the connection
	case handler != nil && (req.Program == mirror.Program || (!c.dropped.Load() && c.term.holds())):
		handler.Serve(req)
	case req.Program == mirror.Program:
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.Denied}) // a failure has ended the connection
	default:
		// A crfs client takes this refusal as a hint to try its next URL. A stock
		// client would give its application EIO, so it only loses the connection.
		if handler != nil || req.Program != crfsproto.Program && req.Program != crfsproto.ClusterProgram {
			c.disconnect()
		}
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.SystemError})
	}
}

func (c *connection) disconnect() {
	c.dropped.Store(true)
	c.peer.Disconnect()
}

func (c *connection) Close() {
	if c.pair != nil {
		c.pair.Close()
	}
	if c.client != nil {
		c.client.Close()
		c.term.mu.Lock()
		delete(c.term.clients, c)
		c.term.mu.Unlock()
		c.term.handlers.Done()
	}
}
