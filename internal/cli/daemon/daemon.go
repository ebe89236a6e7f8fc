// Package daemon runs crfsd from a [Config]. To a [stack.Stack] it adds the
// configuration file, rpcbind, metrics, the control socket, and the failover of a mirrored pair.
package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/cli/monitor"
	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/portmap"
)

// Daemon is a running server.
type Daemon struct {
	config       Config // as at the start
	log          *slog.Logger
	stack        *stack.Stack
	registration *portmap.Registration
	replica      *replica // nil without a mirror
	commands     *control.Server
	endpoint     *monitor.Endpoint // nil without metrics

	source       func() (Config, error)
	reloading    sync.Mutex // guards settings, and is held while a store opens with them
	settings     settings
	reloadFailed atomic.Bool
	// certificates are those of settings, for connections, which must not wait for the lock.
	certificates atomic.Pointer[tls.Config]

	began    time.Time
	started  chan struct{}
	unjoined atomic.Pointer[error] // why a data server's start takes so long
}

// Start returns once the server answers. If it fails, it has created nothing.
// A data server waits for its name server until ctx ends. A reload calls source.
func Start(ctx context.Context, config Config, source func() (Config, error), log *slog.Logger) (*Daemon, error) {
	d, err := start(ctx, config, source, log)
	if config.Ephemeral && errors.Is(err, crfsproto.ErrRetired) {
		if err = stack.Discard(config.Store); err == nil {
			return start(ctx, config, source, log)
		}
	}
	return d, err
}

func start(ctx context.Context, config Config, source func() (Config, error), log *slog.Logger) (*Daemon, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	d := &Daemon{config: config, source: source, log: log, began: time.Now(), started: make(chan struct{})}
	var err error
	if config.Metrics != "" {
		if d.endpoint, err = monitor.Listen(config.Metrics); err != nil {
			return nil, err
		}
	}
	if d.stack, err = stack.Open(config.Store, config.Size); err != nil {
		return nil, errors.Join(err, d.stopAnswering())
	}
	if err := d.serve(ctx); err != nil {
		return nil, errors.Join(err, d.stopAnswering(), d.stack.Abandon())
	}
	close(d.started)
	d.register()
	d.logMemory(d.config.Limits)
	d.stack.LogStart(log)
	return d, nil
}

func (d *Daemon) serve(ctx context.Context) error {
	urls, err := d.config.listenURLs()
	if err != nil {
		return err
	}
	if len(d.config.Listen) == 0 {
		if err := os.MkdirAll(filepath.Dir(defaultSocket()), 0o755); err != nil {
			return err
		}
	}
	if d.settings, d.config.Limits, err = d.settle(d.config); err != nil {
		return err
	}
	d.certificates.Store(d.settings.tls)
	limitHeap(d.config.Limits)
	limits := oncrpc.Limits{Connections: d.config.Limits.Connections, StagingBytes: int(d.config.Limits.Buffers)}
	if err := d.stack.Listen(urls, limits, d.certificates.Load, d.log); err != nil {
		return err
	}
	if d.config.Mirror != "" {
		if d.replica, err = d.newReplica(); err != nil {
			return err
		}
	}
	// What follows may wait for another server, and the operator must be able to ask why.
	if err := d.takeCommands(); err != nil {
		return err
	}
	if d.endpoint != nil {
		d.endpoint.Serve("crfsd", d.samples, d.Health)
	}
	if d.replica != nil {
		d.replica.start(d.stack)
		return nil
	}
	config := d.settings.stack
	if d.config.isDataServer() {
		return d.serveData(ctx, config)
	}
	return d.stack.ServeUnmirrored(config)
}

// Stats returns the counts so far.
func (d *Daemon) Stats() stack.Stats {
	stats := d.stack.Stats()
	if d.replica != nil {
		stats.Mirror = new(d.replica.node.Stats())
	}
	return stats
}

// Health returns why the server cannot take writes, or nil.
func (d *Daemon) Health() error {
	if err := d.replica.health(); err != nil {
		return err
	}
	err := d.stack.Health()
	if why := d.unjoined.Load(); why != nil && errors.Is(err, stack.ErrNotServing) {
		return fmt.Errorf("waiting for the name server: %w", *why)
	}
	return err
}

// Done is closed if the server can go on no longer, or has been retired. Close then says why.
func (d *Daemon) Done() <-chan struct{} {
	switch {
	case d.replica != nil:
		return d.replica.ended
	case d.config.isDataServer():
		return d.stack.Serving().Data.Done()
	}
	return nil
}

// Close stops the server. Clients keep their sessions for its next start.
func (d *Daemon) Close() error {
	d.unregister()
	spent := d.config.Ephemeral && d.stack.Serving().Data.Retired()
	err := errors.Join(d.replica.stop(), d.stopAnswering(), d.stack.Close())
	if spent && err == nil {
		return stack.Discard(d.config.Store)
	}
	return err
}

// stopAnswering closes the operator's ways in.
func (d *Daemon) stopAnswering() error {
	if d.endpoint != nil {
		d.endpoint.Close()
	}
	if d.commands == nil {
		return nil
	}
	return d.commands.Close()
}
