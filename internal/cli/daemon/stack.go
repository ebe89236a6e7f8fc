package daemon

import (
	"errors"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// stack is an open store and what runs on it.
type stack struct {
	store  *persist.Store
	server *server.Server
}

// serveAlone opens a store that has no mirror, and lets clients in.
func (d *Daemon) serveAlone() error {
	if err := mirror.CheckAlone(d.device); err != nil {
		return err
	}
	if err := d.openStack(d.device); err != nil {
		return err
	}
	d.front.open(d.serving.server)
	return nil
}

// openStack opens the store on m, and sets d.serving.
func (d *Daemon) openStack(m medium.Medium) error {
	config, err := d.config.serverConfig(d.log)
	if err != nil {
		return err
	}
	if d.replica != nil {
		config.Mirror = d.replica.node.Standing
	}
	s := &stack{}
	s.store, err = openStore(m, d.config.Size > 0, persist.Options{Log: d.log, MetadataBytes: int64(d.config.Limits.Metadata)})
	if err != nil {
		return err
	}
	if d.config.Private {
		err = endSessions(s.store)
	}
	if err == nil {
		s.server, err = server.New(s.store, config)
	}
	if err != nil {
		return errors.Join(err, s.store.Close())
	}
	d.mu.Lock()
	d.serving = s
	d.mu.Unlock()
	return nil
}

// endSessions spares a private server the grace period: no earlier client can
// come back to it.
func endSessions(store *persist.Store) error {
	for _, session := range store.Sessions() {
		if err := store.EndSession(session.ID, vfs.Incomplete); err != nil {
			return err
		}
	}
	return store.EndGrace()
}

// closeStack closes the store, if one is open. Its clients must be gone.
func (d *Daemon) closeStack() error {
	d.mu.Lock()
	s := d.serving
	d.serving = nil
	d.mu.Unlock()
	if s == nil {
		return nil
	}
	return errors.Join(s.server.Close(), s.store.Close())
}
