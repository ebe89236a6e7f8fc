package cluster

import (
	"fmt"
	"strings"
	"time"

	"github.com/crfs/crfs/internal/rpc/objects"
	"github.com/crfs/crfs/internal/vfs"
)

// Server describes a data server.
type Server struct {
	ID       vfs.ServerID `json:"id"`
	State    State        `json:"state"`
	Since    time.Time    `json:"since"` // when it last came up or went away
	URLs     []string     `json:"urls"`
	Domain   string       `json:"failure_domain"`
	Survives string       `json:"survives"`
	Problem  string       `json:"problem,omitempty"`

	TotalBytes  int64 `json:"total_bytes"`
	FreeBytes   int64 `json:"free_bytes"`
	StoredBytes int64 `json:"stored_bytes"` // in objects that files need
	Objects     int64 `json:"objects,omitzero"`

	WriteRate float64 `json:"write_bytes_per_second"`
	ReadRate  float64 `json:"read_bytes_per_second"`
}

// Servers describes the data servers, in order of ID, retired ones included.
func (c *Cluster) Servers() (all []Server) {
	if c == nil {
		return nil
	}
	for _, m := range c.all(func(*member) bool { return true }) {
		h := c.placement.Holding(m.id)
		c.mu.RLock()
		s := Server{
			ID: m.id, State: m.state(), Since: m.since, URLs: m.URLs, Domain: m.Domain, Survives: m.Survives, Problem: m.problem(h.Copies),
			TotalBytes: max(h.TotalBytes, m.TotalBytes), FreeBytes: h.FreeBytes, StoredBytes: h.StoredBytes, Objects: h.Copies,
		}
		if m.up {
			s.WriteRate, s.ReadRate = m.writeRate, m.readRate
		}
		c.mu.RUnlock()
		if err := c.movers.trouble(m.id); err != nil && s.Problem == "" && s.State.answers() {
			s.Problem = "it cannot use the drain: " + err.Error()
		}
		all = append(all, s)
	}
	return all
}

func (m *member) problem(copies int64) string {
	switch {
	case m.State.lost() && copies > 0:
		return fmt.Sprintf("files still need %d of its objects", copies)
	case m.State.lost():
		return ""
	case m.failure != nil:
		return m.failure.Error()
	case m.report.Problem != "":
		return m.report.Problem
	case m.stuck != nil:
		return m.stuck.Error()
	case len(m.missing) > 0:
		return fmt.Sprintf("it came back without %d of its objects", len(m.missing))
	case len(m.damaged) > 0:
		return fmt.Sprintf("%d of its objects are damaged", len(m.damaged))
	case m.stopping():
		return "it is stopping, and hands over its only copies"
	}
	return ""
}

// Weakest returns the least that data survives on any server, given what it does on this one.
func (c *Cluster) Weakest(survives string) string {
	if c == nil {
		return survives
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, m := range c.members {
		if !m.State.lost() && strings.HasPrefix(survives, "power loss") {
			survives = m.Survives
		}
	}
	return survives
}

// Stats describes the cluster.
type Stats struct {
	Servers        int           `json:"servers" help:"Data servers that have not left."`
	Away           int           `json:"servers_away" help:"Data servers that do not answer."`
	Troubled       int           `json:"servers_troubled" help:"Data servers with a problem that crfsd status names."`
	Domains        int           `json:"failure_domains" help:"Failure domains that have a data server which has not been given up."`
	ShortFiles     int           `json:"files_short_of_copies" help:"Files that have fewer copies than their policy asks for."`
	DegradedFiles  int           `json:"files_degraded" help:"Of those, the files for which no more can be made, for lack of a failure domain with room or of a good copy."`
	Objects        int64         `json:"objects" help:"Objects on data servers."`
	StoredBytes    int64         `json:"stored_bytes" help:"Bytes in those objects."`
	FreeBytes      int64         `json:"free_bytes" help:"Bytes that still fit on the data servers."`
	DeletedObjects uint64        `json:"deleted_objects_total" help:"Objects that data servers were told to delete."`
	MovedBytes     uint64        `json:"moved_bytes_total" help:"Bytes copied between data servers."`
	Relay          objects.Stats `json:"relay"`
}

// Stats returns the counts so far.
func (c *Cluster) Stats() (stats Stats) {
	if c == nil {
		return stats
	}
	stats = Stats{DeletedObjects: c.deletedObjects.Load(), MovedBytes: c.movedBytes.Load(), Relay: c.client.Stats()}
	last, _ := c.keeper.latest()
	stats.Domains, stats.ShortFiles, stats.DegradedFiles = c.Domains(), last.short, last.stuck
	for _, s := range c.Servers() {
		stats.Objects, stats.StoredBytes, stats.FreeBytes = stats.Objects+s.Objects, stats.StoredBytes+s.StoredBytes, stats.FreeBytes+s.FreeBytes
		if !s.State.lost() {
			stats.Servers++
		}
		if s.State == Away {
			stats.Away++
		}
		if s.Problem != "" {
			stats.Troubled++
		}
	}
	return stats
}
