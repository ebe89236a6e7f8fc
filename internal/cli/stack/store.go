package stack

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/store/dataserver"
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
	ScrubEvery    time.Duration

	private bool // the only client is in this process
}

// Store is an open store and the one server that runs on it.
type Store struct {
	Store  *persist.Store
	Server *server.Server
	Data   *dataserver.Server

	holders sync.WaitGroup
}

// Serving returns the open store, or nil.
func (s *Stack) Serving() *Store {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.serving
}

// Hold returns the open store, or nil, and keeps it open until release. Its
// server may be closed meanwhile, which ends whatever waits for another.
func (s *Stack) Hold() (opened *Store, release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.serving == nil {
		return nil, func() {}
	}
	s.serving.holders.Add(1)
	return s.serving, s.serving.holders.Done
}

func (s *Stack) setServing(opened *Store) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serving = opened
}

func (c Config) options() persist.Options {
	return persist.Options{Log: c.Server.Logger, MetadataBytes: c.MetadataBytes, ScrubEvery: c.ScrubEvery}
}

// ServeData joins a cluster, for which it waits until ctx ends, and serves the
// store as one of its data servers.
func (s *Stack) ServeData(ctx context.Context, config Config, member dataserver.Config) error {
	if err := mirror.CheckUnmirrored(s.Device); err != nil {
		return err
	}
	member.Survives, member.DataPath = s.Device.Info().Survives, config.Server.DataPath()
	data := dataserver.New(member)
	store, err := openOrFormat(s.Device, s.mayFormat, config.options(), func(info persist.Info) error { return data.Join(ctx, info) })
	if err != nil {
		return errors.Join(err, data.Close())
	}
	if err := data.Start(store); err != nil {
		return errors.Join(err, data.Close(), store.Close())
	}
	s.setServing(&Store{Store: store, Data: data})
	s.Serve(data)
	data.AwaitContact(ctx)
	return nil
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
	store, err := openOrFormat(m, s.mayFormat, config.options(), config.Server.Accept)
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
	s.setServing(opened)
	return opened, nil
}

// Reload applies what can change of config to the open store, if there is one,
// and limits the connections. If it fails, nothing has changed.
func (s *Stack) Reload(config Config, connections int) error {
	opened, release := s.Hold()
	defer release()
	if opened != nil && opened.Server != nil {
		if err := opened.Server.Reload(config.Server); err != nil {
			return err
		}
	}
	if opened != nil {
		opened.Store.SetMetadataBytes(config.MetadataBytes)
	}
	s.resources.LimitConnections(connections)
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

// CloseStore closes the store, if one is open. Its clients must be gone.
func (s *Stack) CloseStore() error {
	s.mu.Lock()
	opened := s.serving
	s.serving = nil
	s.mu.Unlock()
	var err error
	switch {
	case opened == nil:
		return nil
	case opened.Data != nil:
		err = opened.Data.Close()
	default:
		err = opened.Server.Close()
	}
	opened.holders.Wait()
	return errors.Join(err, opened.Store.Close())
}
