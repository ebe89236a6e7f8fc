// Package mounter is the life of a mount's process: it connects to the source,
// mounts, answers commands, and ends without losing a write.
package mounter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/fusefs"
	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/cli/monitor"
	"github.com/crfs/crfs/internal/sys/chans"
)

// Config describes a mount.
type Config struct {
	MountPoint string
	Source     Source
	Client     client.Options
	FUSE       fusefs.Options
	Metrics    string // HOST:PORT, or empty for none
}

// process is a mount being served.
type process struct {
	dir     string
	mount   control.Mount
	log     *slog.Logger
	started time.Time
	source  *openSource
	fuse    *fusefs.Server

	unmounting sync.Mutex
	freed      chan struct{}   // holds a token once the mount point is free
	forced     context.Context // ends once the mount is to be forced off
	force      context.CancelFunc
	ended      chan struct{} // closed when the rest are set
	wasForced  bool
	result     error
}

// Run serves a mount until it is unmounted. It calls ready once the mount works.
func Run(ctx context.Context, config Config, ready func() error) error {
	dir, err := prepareMountPoint(ctx, config.MountPoint, config.Client.Logger)
	if err != nil {
		return err
	}
	p := &process{dir: dir, log: config.Client.Logger.With("mount", dir), started: time.Now(), freed: make(chan struct{}, 1), ended: make(chan struct{})}
	p.forced, p.force = context.WithCancel(context.Background())
	defer p.force()
	var endpoint *monitor.Endpoint
	if config.Metrics != "" {
		if endpoint, err = monitor.Listen(config.Metrics); err != nil {
			return err
		}
		defer endpoint.Close()
	}
	if p.source, err = config.Source.open(ctx, dir, config.Client); err != nil {
		return err
	}
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT)
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE) // a closed terminal must not take a job's mount away
	defer signal.Stop(signals)

	config.FUSE.Source = p.source.name
	if p.fuse, err = fusefs.Mount(dir, p.source.client, config.FUSE); err != nil {
		return errors.Join(err, p.source.discard())
	}
	commands, err := p.listenForCommands(config.FUSE.AllowOther)
	if err != nil {
		return errors.Join(err, p.fuse.Unmount(), p.source.discard())
	}
	if endpoint != nil {
		endpoint.Serve("crfs", func() []monitor.Sample { return monitor.Flatten(p.stats(ctx)) }, func() error { return p.health(ctx) })
	}
	p.log.Info("mounted", "source", p.source.name, "survives", p.source.client.Stats().Survives)
	if err := ready(); err != nil {
		return errors.Join(err, commands.Close(), p.fuse.Unmount(), p.source.discard())
	}
	go p.handleSignals(signals)
	go func() { p.result = p.serve(); close(p.ended) }()
	select {
	case <-p.ended:
	case <-p.freed:
		if err := p.awaitEndOrForce(); err != nil {
			p.log.Warn("only a signal can now force this process to end", "error", err)
			<-p.ended
		}
	}
	return errors.Join(p.result, commands.Close())
}

func (p *process) listenForCommands(allowOthers bool) (*control.Server, error) {
	place, err := control.Locate(p.dir)
	if err != nil {
		return nil, err
	}
	p.mount = place.Mount
	commands := control.NewServer(allowOthers)
	unmountCommand.Handle(commands, p.unmountFor)
	waitingCommand.Handle(commands, p.waitingFor)
	checkpointCommand.Handle(commands, p.checkpoint)
	statsCommand.Handle(commands, func(ctx context.Context, _ control.Caller, _ bool) (Stats, error) { return p.stats(ctx), nil })
	if err := commands.Listen(place.Mount, p.fuse.Mounted); err != nil {
		return nil, err
	}
	p.fuse.Carry(commands)
	return commands, nil
}

// serve waits for the mount to end, and closes what lay beneath it.
func (p *process) serve() error {
	closed := make(chan error, 1)
	go func() {
		if p.fuse.Wait(); p.forced.Err() == nil {
			closed <- p.source.close()
		}
	}()
	select {
	case err := <-closed:
		if err != nil {
			return fmt.Errorf("%s is unmounted, but did not close cleanly: %w", p.dir, err)
		}
		p.log.Info("unmounted")
		return nil
	case <-p.forced.Done():
		// Requests may be running, so nothing can be closed. To a store or a
		// server this is a crash, which loses nothing that was acknowledged.
		p.log.Warn("forced off; writes that were not synced or closed may be lost")
		p.wasForced = true
		return forceOff(p.mount, p.fuse.Mounted)
	}
}

// handleSignals unmounts at the first signal. A job that got the same signal may be
// writing its last checkpoint, so a busy mount serves on until it is idle, or
// until a second signal.
func (p *process) handleSignals(signals <-chan os.Signal) {
	<-signals
	go func() { <-signals; p.force() }()
	for reported := ""; ; {
		err := p.unmount(p.forced)
		if err == nil || p.forced.Err() != nil {
			return
		}
		if err.Error() != reported {
			reported = err.Error()
			p.log.Error("cannot unmount yet; another signal forces it", "error", err)
		}
		if !chans.Sleep(p.ended, 500*time.Millisecond) {
			return
		}
	}
}
