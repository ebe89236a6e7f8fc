package stack

import (
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/dataserver"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// Stats is the counters of every layer. Those of a closed store are nil.
type Stats struct {
	Medium    medium.Stats         `json:"medium"`
	Transport oncrpc.ResourceStats `json:"transport"`
	Store     *persist.Stats       `json:"store"`
	Server    *server.Stats        `json:"server"`
	Data      *dataserver.Stats    `json:"data_server"`
	Mirror    *mirror.Stats        `json:"mirror"`
}

// Stats returns the counts so far, except the mirror's.
func (s *Stack) Stats() Stats {
	stats := Stats{Medium: s.Device.Stats(), Transport: s.resources.Stats()}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.serving == nil:
	case s.serving.Data != nil:
		stats.Store, stats.Data = new(s.serving.Store.Stats()), new(s.serving.Data.Stats())
	default:
		stats.Store, stats.Server = new(s.serving.Store.Stats()), new(s.serving.Server.Stats())
	}
	return stats
}

// Health returns why the server cannot take writes, or nil.
func (s *Stack) Health() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.serving == nil:
		return ErrNotServing
	case s.serving.Data != nil:
		return s.serving.Data.Health()
	}
	return s.serving.Server.Health()
}
