package daemon

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/failover"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/persist"
)

// replica makes the daemon one server of a mirrored pair. Its node opens and
// closes the store as the server's role changes.
type replica struct {
	node   *failover.Node
	cancel context.CancelFunc
	ended  chan struct{}
	err    error // set before ended is closed
}

func (c Config) pairConfig() (failover.Config, error) {
	config := failover.Config{Timeout: c.FailoverTimeout.Duration}
	if c.Mirror == "" {
		if len(c.Etcd) > 0 || config.Timeout != 0 {
			return config, errors.New("--etcd and --failover-timeout are for a pair of servers; give --mirror too, or leave them out")
		}
		return config, nil
	}
	for _, endpoint := range c.Etcd {
		config.Etcd = append(config.Etcd, strings.TrimSpace(endpoint))
	}
	for _, export := range c.Exports {
		for _, network := range export.Allow {
			config.Allow = append(config.Allow, network.Prefix)
		}
	}
	var err error
	if config.Peer, err = link.Parse(c.Mirror); err != nil {
		return config, err
	}
	urls, _ := c.listenURLs() // Check reports its error
	for _, url := range urls {
		if url.Scheme == config.Peer.Scheme && url.Address() == config.Peer.Address() {
			return config, fmt.Errorf("%s is where this server listens; give --mirror the other server's URL", url)
		}
	}
	if len(c.Listen) == 0 && config.Peer.Scheme != link.SHM {
		return config, errors.New("the other server could not call this one back; add a --listen that it can reach")
	}
	return config, config.Check()
}

func (d *Daemon) newReplica() (*replica, error) {
	config, err := d.config.pairConfig()
	if err != nil {
		return nil, err
	}
	config.Logger, config.TLS, config.Key = d.log, d.certificates.Load, d.settings.stack.Server.Cluster.Key
	node, err := failover.New(d.stack.Device, replicaStore{d}, config)
	if err != nil {
		return nil, err
	}
	return &replica{node: node, ended: make(chan struct{})}, nil
}

// start returns once the server has its role.
func (r *replica) start(layers *stack.Stack) {
	var ctx context.Context
	ctx, r.cancel = context.WithCancel(context.Background())
	layers.Serve(r.node)
	go func() {
		r.err = r.node.Run(ctx)
		close(r.ended)
		r.cancel()
	}()
	r.node.AwaitRole(ctx)
}

func (r *replica) stop() error {
	if r == nil {
		return nil
	}
	r.cancel()
	<-r.ended
	return r.err
}

func (r *replica) health() error {
	if r == nil {
		return nil
	}
	if status := r.node.Status(); !r.node.Serving() || status == string(mirror.Waiting) {
		return fmt.Errorf("mirror: %s", status)
	}
	return nil
}

// replicaStore is the daemon's store, as a node sees it.
type replicaStore struct{ daemon *Daemon }

func (s replicaStore) Blank(m medium.Medium) (bool, error) {
	_, err := s.Roots(m)
	if errors.Is(err, persist.ErrBlank) && s.daemon.config.Size > 0 {
		return true, nil
	}
	return false, err
}

func (replicaStore) Format(m medium.Medium) error {
	return stack.Explain(m.Info().Path, persist.Format(m, persist.FormatOptions{}))
}

func (replicaStore) Roots(m medium.Medium) ([]medium.Range, error) {
	roots, err := persist.Roots(m)
	return roots, stack.Explain(m.Info().Path, err)
}

func (replicaStore) LastRecord(m medium.Medium) (uint64, error) { return persist.LastRecord(m) }

func (s replicaStore) Serve(m medium.Medium) (failover.Server, error) {
	d := s.daemon
	d.reloading.Lock()
	defer d.reloading.Unlock()
	config := d.settings.stack
	config.Server.Mirror = d.replica.node.Status
	opened, err := d.stack.OpenStore(m, config)
	if err != nil {
		return nil, err
	}
	return replicaServer{opened.Server, opened.Store, d.stack}, nil
}

type replicaServer struct {
	oncrpc.Service
	store *persist.Store
	stack *stack.Stack
}

func (s replicaServer) InUse() []medium.Range { return s.store.InUse() }

func (s replicaServer) Scrub(ctx context.Context) { s.store.Scrub(ctx) }

func (s replicaServer) Close() error { return s.stack.CloseStore() }

// Promote makes the mirror's copy at path the primary, whether or not its server runs.
func Promote(ctx context.Context, path string, force bool) error {
	return order(ctx, path, promoteCommand, force, func(m medium.Medium) error { return failover.Promote(m, force) })
}

// Detach lets the primary's copy at path go on without its mirror, whether or
// not its server runs.
func Detach(ctx context.Context, path string) error {
	return order(ctx, path, detachCommand, false, failover.Detach)
}

// order changes a copy itself, or has the server that holds it do so.
func order(ctx context.Context, path string, command control.Command[bool, bool], flag bool, offline func(medium.Medium) error) error {
	device, openErr := medium.Open(path, medium.Options{})
	if openErr == nil {
		return errors.Join(offline(device), device.Close())
	}
	if !errors.Is(openErr, medium.ErrInUse) {
		return openErr
	}
	if _, err := call(ctx, path, command, flag); !errors.Is(err, notRunning{path}) {
		return err
	}
	return fmt.Errorf("%s is %w, which is no crfsd with --mirror in this network namespace; stop that process, or run this beside it as its user", path, medium.ErrInUse)
}
