package stack

import (
	"errors"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// Config says how to open a store and serve it.
type Config struct {
	Server        server.Config
	MetadataBytes int64

	private bool // the only client is in this process
}

// Store is an open store and the server that runs on it.
type Store struct {
	Store  *persist.Store
	Server *server.Server
}

// ServeUnmirrored opens a store that has no mirror, and lets clients in.
func (s *Stack) ServeUnmirrored(config Config) error {
	if err := mirror.CheckUnmirrored(s.Device); err != nil {
		return err
	}
	opened, err := s.OpenStore(s.Device, config)
	if err == nil {
		s.Serve(opened.Server)
	}
	return err
}

// OpenStore opens the store on m, which is the device or a mirror on top of it.
func (s *Stack) OpenStore(m medium.Medium, config Config) (*Store, error) {
	store, err := openOrFormat(m, s.mayFormat, persist.Options{Log: config.Server.Logger, MetadataBytes: config.MetadataBytes})
	if err != nil {
		return nil, err
	}
	if config.private {
		err = endSessions(store)
	}
	opened := &Store{Store: store}
	if err == nil {
		opened.Server, err = server.New(store, config.Server)
	}
	if err != nil {
		return nil, errors.Join(err, store.Close())
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serving = opened
	return opened, nil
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

// CloseStore closes the store, if one is open. Its clients must be gone.
func (s *Stack) CloseStore() error {
	s.mu.Lock()
	opened := s.serving
	s.serving = nil
	s.mu.Unlock()
	if opened == nil {
		return nil
	}
	return errors.Join(opened.Server.Close(), opened.Store.Close())
}
