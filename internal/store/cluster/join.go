package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/objects"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// maxMembers bounds the data servers on record.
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
		r.Moved = r.Moved || !isNew && !slices.Equal(r.URLs, args.URLs)
		r.Store, r.URLs, r.Domain, r.Survives, r.TotalBytes = args.Store, args.URLs, args.Domain, args.Survives, args.TotalBytes
		if r.Ephemeral = args.Ephemeral; r.State != Retiring {
			r.State = Active
		}
	})
	if err != nil {
		return crfsproto.Joined{}, err
	}
	c.locked(func() { m.boot = args.Boot })
	if isNew {
		c.log.Info("a data server has joined", "server", m.id, "urls", args.URLs, "failure_domain", args.Domain)
		c.locked(func() { c.members[m.id] = m })
		c.background.Go(func() { c.watch(m) })
	}
	m.poke()
	return crfsproto.Joined{Cluster: c.keys.Cluster, Server: m.id, Heard: c.history()[0]}, nil
}

// usable returns those of a data server's URLs that may be dialled.
func (c *Cluster) usable(urls []string) ([]string, error) {
	if !c.config.Private {
		return urls, nil
	}
	if private := link.OnlyPrivate(urls); len(private) > 0 {
		return private, nil
	}
	return nil, vfs.Errorf(syscall.EPROTONOSUPPORT, "an export demands TLS, so a data server must listen on tls:// and advertise that")
}

// admit finds the member that a store is, or numbers a new one.
func (c *Cluster) admit(args *crfsproto.Join) (m *member, isNew bool, err error) {
	was := args.Joined
	if _, err := link.ParseList(strings.Join(args.URLs, ",")); err != nil {
		return nil, false, fmt.Errorf("%w: %w", err, syscall.EINVAL)
	}
	if _, err := c.usable(args.URLs); err != nil {
		return nil, false, err
	}
	switch {
	case c.life.Err() != nil:
		return nil, false, persist.ErrClosed
	case was.Cluster != "" && was.Cluster != c.keys.Cluster:
		return nil, false, vfs.Errorf(syscall.EXDEV, "its store belongs to cluster %s, and this is cluster %s; "+
			"join that cluster's name server, or destroy its objects with 'crfsd format --force'", was.Cluster, c.keys.Cluster)
	case was.Heard.Term != 0 && !c.history().Includes(was.Heard):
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
	if len(c.members) >= maxMembers {
		return nil, false, vfs.Errorf(syscall.EUSERS, "the cluster has had its limit of %d data servers", maxMembers)
	}
	return newMember(id), true, nil
}

// replaceIfSucceeded gives up waiting for a server in whose place one answers that
// joined with a blank store. If its own store does come back, it takes up its place again.
func (c *Cluster) replaceIfSucceeded(old *member) {
	var stranger bool
	if c.locked(func() { stranger = errors.Is(old.failure, objects.ErrStranger) }); !stranger {
		return
	}
	successors := c.all(func(m *member) bool { return m.id > old.id && m.up && !m.Moved && slices.Equal(m.URLs, old.URLs) })
	if len(successors) == 0 {
		return
	}
	c.log.Warn("a data server has come back with a blank store, and is a new server", "was", old.id, "is", successors[0].id)
	err := c.giveUp(old, Replaced)
	if err == nil && c.placement.Holding(old.id).Copies == 0 {
		err = c.giveUp(old, Retired)
	}
	if err != nil {
		c.log.Error("cannot record the loss of a data server", "server", old.id, "error", err)
	}
}

// giveUp records that a server has left, and marks whatever it took with it as damaged.
func (c *Cluster) giveUp(m *member, state State) error {
	c.recording.Lock()
	err := c.update(m, func(r *record) {
		if r.State != Retired {
			r.State, r.WholeAtBoot = state, 0
		}
	})
	c.recording.Unlock()
	if err != nil || c.placement.Holding(m.id).Copies == 0 {
		return err
	}
	return c.markLost()
}

// markLost marks as damaged the files that need copies which are bad, or on servers that have left.
func (c *Cluster) markLost() error {
	var needed []vfs.ServerID
	for _, m := range c.all(func(m *member) bool { return m.State.lost() || len(m.damaged)+len(m.missing) > 0 }) {
		if c.placement.Holding(m.id).Copies > 0 {
			needed = append(needed, m.id)
		}
	}
	if len(needed) == 0 {
		return nil
	}
	v := c.view()
	files, err := c.placement.Lose(func(stored vfs.Copy) bool {
		return v.of(stored.Server).lacks(stored.ID) || c.stateOf(stored.Server).lost()
	})
	if files > 0 {
		c.log.Error("data servers have lost data that files need", "servers", needed, "damaged_files", files)
	}
	return err
}
