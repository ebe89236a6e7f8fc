package cluster

import (
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// maxMembers bounds the data servers that a cluster has ever had.
const maxMembers = 1 << 16

// join admits a data server, which has proved the cluster key.
func (c *Cluster) join(args *crfsproto.Join) (crfsproto.Joined, error) {
	c.recording.Lock()
	defer c.recording.Unlock()
	m, isNew, err := c.admit(args)
	if err != nil {
		c.log.Warn("refused a data server", "urls", args.URLs, "why", err)
		return crfsproto.Joined{}, err
	}
	err = c.update(m, func(r *record) {
		r.Store, r.URLs, r.Domain, r.Survives, r.TotalBytes = args.Store, args.URLs, args.Domain, args.Survives, args.TotalBytes
		if r.State != Retiring {
			r.State = Active
		}
	})
	if err != nil {
		return crfsproto.Joined{}, err
	}
	if isNew {
		c.log.Info("a data server has joined", "server", m.id, "urls", args.URLs, "failure_domain", args.Domain)
		c.locked(func() { c.members[m.id] = m })
		c.background.Go(func() { c.watch(m) })
	}
	m.poke()
	for _, old := range c.all(func(old *member) bool {
		return isNew && old != m && !old.State.lost() && slices.Equal(old.URLs, args.URLs)
	}) {
		c.background.Go(func() { c.replace(old, m.id) })
	}
	return crfsproto.Joined{Cluster: c.keys.Cluster, Server: m.id, Record: c.placement.Durable()}, nil
}

// admit finds the member that a store is, or numbers a new one.
func (c *Cluster) admit(args *crfsproto.Join) (m *member, isNew bool, err error) {
	was := args.Joined
	if _, err := link.ParseList(strings.Join(args.URLs, ",")); err != nil {
		return nil, false, fmt.Errorf("%w: %w", err, syscall.EINVAL)
	}
	switch {
	case c.life.Err() != nil:
		return nil, false, persist.ErrClosed
	case was.Cluster != "" && was.Cluster != c.keys.Cluster:
		return nil, false, vfs.Errorf(syscall.EXDEV, "its store belongs to cluster %s, and this is cluster %s; "+
			"join that cluster's name server, or destroy its objects with 'crfsd format --force'", was.Cluster, c.keys.Cluster)
	case was.Record > c.placement.Durable():
		return nil, false, vfs.Errorf(syscall.ESTALE, "%v", crfsproto.ErrOlderNameServer)
	}
	id := max(was.Server, 1)
	for was.Server == 0 && c.placement.Holding(id).Copies > 0 { // whose record is lost
		id++
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, known := range c.members {
		switch {
		case known.Store != args.Store && known.id == was.Server:
			return nil, false, vfs.Errorf(syscall.EEXIST, "another store is data server %d; destroy this one's objects with 'crfsd format --force'", known.id)
		case known.Store != args.Store:
			if was.Server == 0 {
				id = max(id, known.id+1)
			}
		case known.State == Retired:
			return nil, false, crfsproto.ErrRetired
		case known.up && known.report.Boot != args.Boot && !slices.Equal(known.URLs, args.URLs):
			return nil, false, fmt.Errorf("%w: data server %d still answers at %s, with the same store", vfs.ErrLater, known.id, known.URLs[0])
		default:
			return known, false, nil
		}
	}
	if id > maxMembers {
		return nil, false, vfs.Errorf(syscall.EUSERS, "the cluster has had its limit of %d data servers", maxMembers)
	}
	return newMember(id), true, nil
}

// replace gives up waiting for a server at whose address a blank store has joined.
// If its own store does come back, it takes up its place again.
func (c *Cluster) replace(old *member, by vfs.ServerID) {
	if c.sync(old) { // two hosts may have the same socket's path
		return
	}
	state := Replaced
	if c.placement.Holding(old.id).Copies == 0 {
		state = Retired
	}
	c.log.Warn("a data server has come back with a blank store, and is a new server", "was", old.id, "is", by)
	if err := c.giveUp(old, state); err != nil {
		c.log.Error("cannot record the loss of a data server", "server", old.id, "error", err)
	}
}

// giveUp records that a server has left, and marks whatever it took with it as damaged.
func (c *Cluster) giveUp(m *member, state State) error {
	c.recording.Lock()
	err := c.update(m, func(r *record) { r.State, r.WholeAtBoot = state, 0 })
	c.recording.Unlock()
	if err != nil || c.placement.Holding(m.id).Copies == 0 {
		return err
	}
	files, err := c.placement.Lose(func(stored vfs.Copy) bool { return c.stateOf(stored.Server).lost() })
	c.log.Error("a data server has left with data that files need", "server", m.id, "damaged_files", files)
	return err
}
