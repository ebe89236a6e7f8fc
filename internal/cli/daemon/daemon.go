// Package daemon assembles a running server from a [Config]: the medium, the
// store on it, the RPC programs above that, and the listeners in front.
package daemon

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/portmap"
	"github.com/crfs/crfs/internal/store/medium"
)

// Daemon is a running server.
type Daemon struct {
	config       Config
	log          *slog.Logger
	device       *medium.Device
	resources    *oncrpc.Resources
	listeners    []*link.Listener
	front        *front
	registration *portmap.Registration
	replica      *replica // nil without a mirror

	mu      sync.Mutex
	serving *stack // nil while no store is open
}

// Start returns once the server answers. If it fails, it has created nothing.
func Start(config Config, log *slog.Logger) (*Daemon, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	device, err := openMedium(config.Store, config.Size)
	if err != nil {
		return nil, err
	}
	d := &Daemon{config: config, log: log, device: device, front: newFront()}
	if err = d.listen(); err == nil && config.Mirror != "" {
		err = d.startReplica()
	} else if err == nil {
		err = d.serveAlone()
	}
	if err != nil {
		return nil, errors.Join(err, d.Abandon())
	}
	d.register()
	if !config.Private {
		info := device.Info()
		log.Info("serving", "store", info.Path, "medium", info.Kind, "size", size.Bytes(info.SizeBytes).String(), "survives", info.Survives)
	}
	return d, nil
}

func (d *Daemon) listen() error {
	urls, err := d.config.listenURLs()
	if err != nil {
		return err
	}
	if len(d.config.Listen) == 0 {
		if err := os.MkdirAll(filepath.Dir(DefaultSocket()), 0o755); err != nil {
			return err
		}
	}
	if d.resources, err = oncrpc.NewResources(d.config.Limits.transport()); err != nil {
		return err
	}
	for _, url := range urls {
		listener, err := link.Listen(url, d.front, link.ListenOptions{Resources: d.resources, Logger: d.log})
		if err != nil {
			return err
		}
		d.listeners = append(d.listeners, listener)
	}
	return nil
}

// Close stops the server. Clients keep their sessions for its next start.
func (d *Daemon) Close() error { return errors.Join(d.stop(), d.device.Close()) }

// Abandon is Close for a start that went no further: it also removes the store
// if Start created it.
func (d *Daemon) Abandon() error { return errors.Join(d.stop(), abandon(d.device)) }

func (d *Daemon) stop() (err error) {
	d.front.endStart()
	d.unregister()
	err = d.replica.stop()
	for _, listener := range d.listeners {
		err = errors.Join(err, listener.Close())
	}
	d.front.shut()
	err = errors.Join(err, d.closeStack())
	if d.resources != nil {
		err = errors.Join(err, d.resources.Close())
	}
	return err
}
