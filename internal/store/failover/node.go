// Package failover decides which of two mirrored servers is the primary.
//
// Both run a [Node] with the same settings, each naming the other. A node
// alternates between two states:
//
//	standby   it serves no client, and its primary may write its copy
//	primary   it has the store open on a [mirror.Primary], and serves clients
//
// Without etcd the label on the medium says which, and only an operator changes
// it. With etcd the primary holds a lease, and a record beside the lease names
// the copies that hold all that was acknowledged. When the lease ends, either
// of those may take it.
//
// No clock guards a write. While the mirror is current a write needs the mirror,
// which destroys the old primary's connection before it takes over; and to go
// on without the mirror, the primary must first change the record under its
// lease. Clocks guard only what needs no write: a primary answers no call that
// arrives after its lease may have ended.
package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
)

// The bounds of Config.Timeout. etcd grants no shorter lease than 2 s.
const (
	DefaultTimeout = 5 * time.Second
	MinTimeout     = 2 * time.Second
)

// Config describes one server of a pair.
type Config struct {
	// Peer is where the other server listens.
	Peer link.URL
	// TLS is for a Peer on tls://, and Key is the cluster key, if there is one.
	TLS oncrpc.TLS
	Key []byte
	// Allow lists where else its connections may come from.
	Allow []netip.Prefix
	// Etcd lists endpoints. With none, an operator decides the roles.
	Etcd []string
	// Timeout is the length of the primary's etcd lease, and how long it waits for a
	// silent mirror.
	Timeout time.Duration
	Logger  *slog.Logger
}

// Check reports a mistake in c.
func (c Config) Check() error {
	switch {
	case c.Peer.Export != "":
		return fmt.Errorf("a mirror copies every export: leave %q out of --mirror", c.Peer.Export)
	case c.Peer.Scheme != link.SHM && (c.Peer.Host == "" || c.Peer.Port == 0):
		return errors.New("--mirror needs the other server's host and port")
	case c.Timeout != 0 && (c.Timeout < MinTimeout || c.Timeout%time.Second != 0):
		return fmt.Errorf("the failover time-out is a whole number of seconds, and at least %v", MinTimeout)
	}
	return checkEndpoints(c.Etcd)
}

// Store is what lives on the medium.
type Store interface {
	// Blank reports whether m holds nothing. It fails if m holds no store either.
	Blank(m medium.Medium) (bool, error)
	Format(m medium.Medium) error
	// Roots returns [mirror.LeadOptions.Roots].
	Roots(m medium.Medium) ([]medium.Range, error)
	// LastRecord is [mirror.LeadOptions.LastRecord].
	LastRecord(m medium.Medium) (uint64, error)
	// Serve opens the store. It is called each time the node becomes the primary.
	Serve(m medium.Medium) (Server, error)
}

// Server is an open store that serves clients.
type Server interface {
	oncrpc.Service
	mirror.Contents
	io.Closer
}

// Node is one server of a pair. It is the service for that server's listeners,
// and is safe for concurrent use.
type Node struct {
	config    Config
	medium    medium.Medium
	store     Store
	copy      *mirror.Copy
	etcd      *etcdClient   // nil if there is none
	leaseTime time.Duration // config.Timeout, except in tests
	log       *slog.Logger
	orders    chan promotion
	peerAddrs atomic.Pointer[[]netip.Addr]

	term    atomic.Pointer[term]   // nil on a standby
	standby atomic.Pointer[string] // why this is a standby
}

// promotion is an operator's order.
type promotion struct {
	force  bool
	answer chan error
}

// New returns a standby, which does nothing until Run. The caller closes m.
func New(m medium.Medium, store Store, config Config) (*Node, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	config.Timeout = cmp.Or(config.Timeout, DefaultTimeout)
	n := &Node{config: config, medium: m, store: store, leaseTime: config.Timeout, log: cmp.Or(config.Logger, slog.Default()), orders: make(chan promotion)}
	var err error
	n.copy, err = mirror.NewCopy(m, mirror.Options{
		Dial: func(ctx context.Context) (oncrpc.Conn, error) {
			return link.Dial(ctx, config.Peer, link.DialOptions{TLS: config.TLS})
		},
		Timeout: config.Timeout, Arbitrated: len(config.Etcd) > 0, Key: config.Key, Logger: n.log,
	})
	if err == nil && n.copy.Label().Role == mirror.Unpaired {
		var blank bool
		if blank, err = store.Blank(m); err == nil && !blank {
			err = n.labelNewPair()
		}
	}
	if err != nil {
		return nil, err
	}
	return n, nil
}

func (n *Node) labelNewPair() error {
	return n.copy.Relabel(func(l *mirror.Label) {
		*l = mirror.Label{Role: mirror.Leading, Node: l.Node, Pair: mirror.NewID(), Epoch: 1, SizeBytes: n.medium.Info().SizeBytes}
	})
}

// Run plays whichever role falls to this server, until ctx ends or its medium
// or store fails.
func (n *Node) Run(ctx context.Context) (err error) {
	if len(n.config.Etcd) > 0 {
		if n.etcd, err = connectEtcd(n.config.Etcd, n.leaseTime); err != nil {
			return err
		}
		defer n.etcd.close()
	}
	ctx, stop := context.WithCancel(ctx)
	var resolving sync.WaitGroup
	resolving.Go(func() { n.resolvePeer(ctx) })
	defer resolving.Wait()
	defer stop()

	for ctx.Err() == nil {
		t, err := n.standBy(ctx)
		if t != nil {
			err = n.lead(ctx, t)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// AwaitRole gives a node that has just begun to run one time-out in which to find
// its role, so that a client which comes next is not refused for nothing.
func (n *Node) AwaitRole(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, n.config.Timeout)
	defer cancel()
	for ctx.Err() == nil && !n.Serving() && !n.copy.HearsPrimary() {
		if n.standby.Load() != nil && !n.peerAnswers(ctx) {
			return
		}
		time.Sleep(n.pollInterval() / 10)
	}
}

func (n *Node) peerAnswers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_, err := n.copy.Probe(ctx)
	return err == nil
}

// Promote makes a standby the primary, and returns once it serves. The caller
// has confirmed that the old primary is stopped, and never ran degraded.
func (n *Node) Promote(ctx context.Context, force bool) error {
	order := promotion{force, make(chan error, 1)}
	for sent := false; !sent; {
		if n.term.Load() != nil {
			return errors.New("this server is the primary already")
		}
		select {
		case n.orders <- order:
			sent = true
		case <-time.After(n.pollInterval()):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	select {
	case err := <-order.answer:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Detach lets a primary go on without a mirror that is away.
func (n *Node) Detach(ctx context.Context) error {
	t := n.term.Load()
	if t == nil {
		return errors.New("this server is not the primary: run this beside the one that is")
	}
	return t.primary.Detach(ctx)
}

// Serving reports whether this server now answers clients.
func (n *Node) Serving() bool {
	t := n.term.Load()
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.server != nil && t.holds()
}

// Status says in a few words how this server stands with the other.
func (n *Node) Status() string {
	if t := n.term.Load(); t != nil {
		return string(t.primary.State())
	}
	if why := n.standby.Load(); why != nil {
		return "standby: " + *why
	}
	return "standby"
}

// Stats returns the copy's status and counts.
func (n *Node) Stats() mirror.Stats { return n.copy.Stats() }
