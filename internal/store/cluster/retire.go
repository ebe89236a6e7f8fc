package cluster

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// movesPerServer is how many objects each of the remaining servers fetches at once.
const movesPerServer = 2

// Retire begins to empty a data server, which is retired once that is done. With
// force it retires one at once that is away or cannot be emptied, and the files
// that have data only there are damaged.
func (c *Cluster) Retire(id vfs.ServerID, force bool) error {
	found := c.all(func(m *member) bool { return m.id == id })
	if len(found) == 0 {
		return vfs.Errorf(syscall.ENODEV, "the cluster has no data server %d", id)
	}
	m := found[0]
	if c.stateOf(id) == Away { // it may only not have been asked yet, and must not be given up for that
		c.sync(m)
	}
	held := c.placement.Holding(id)
	var state State
	var stuck bool
	c.locked(func() { state, stuck = m.state(), m.stuck != nil })
	switch {
	case c.life.Err() != nil: // so every server seems away
		return persist.ErrClosed
	case state == Retired:
		return nil
	case !state.answers() && (force || held.Copies == 0), force && stuck:
		c.log.Warn("retiring a data server without emptying it", "server", id, "objects", held.Copies)
		return c.giveUp(m, Retired)
	case !state.answers():
		return vfs.Errorf(syscall.EHOSTUNREACH, "data server %d is %s, so it cannot be emptied; start it, or give up its %d objects with --force", id, state, held.Copies)
	case state == Retiring:
		return nil
	}
	var roomBytes int64
	for _, o := range c.offers() {
		if o.Server != id {
			roomBytes += o.FreeBytes
		}
	}
	if roomBytes < held.StoredBytes {
		return vfs.Errorf(syscall.ENOSPC, "data server %d holds %d bytes, and the others have room for %d; add a server, or remove files", id, held.StoredBytes, roomBytes)
	}
	c.log.Info("emptying a data server", "server", id, "bytes", held.StoredBytes)
	c.recording.Lock()
	defer c.recording.Unlock()
	return c.update(m, func(r *record) {
		if r.State == Active {
			r.State = Retiring
		}
	})
}

// empty moves a retiring server's objects to the others, and retires it if none is left.
func (c *Cluster) empty(m *member) error {
	err := c.moveAll(m.id)
	for last := int64(-1); c.config.KeepsData && c.life.Err() == nil; {
		left := c.placement.Holding(m.id).Copies
		if left == 0 || left == last {
			break
		}
		last, err = left, c.placement.Rewrite(c.life, m.id)
	}
	if left := c.placement.Holding(m.id).Copies; left > 0 {
		return fmt.Errorf("%d objects are left: %w", left, errors.Join(err, c.life.Err()))
	}
	c.sync(m) // which deletes them, for tidiness
	c.log.Info("a data server is empty, and retired", "server", m.id)
	return c.giveUp(m, Retired)
}

var errNoTaker = errors.New("no other data server has room")

// moveAll has each data server with room fetch the next object whenever it is
// ready for one. It passes over what fails, and returns the last such failure.
func (c *Cluster) moveAll(from vfs.ServerID) error {
	takers := slices.DeleteFunc(c.offers(), func(o crfsproto.Offer) bool { return o.Server == vfs.NameServer })
	ready := make(chan vfs.ServerID, movesPerServer*len(takers))
	for i := range cap(ready) {
		ready <- takers[i%len(takers)].Server
	}
	var moves sync.WaitGroup
	var failure atomic.Pointer[error]
	failure.Store(&errNoTaker)
	var right crfsproto.Right
	live := cap(ready)
	for stored, length := range c.placement.On(from) {
		to := vfs.NameServer
		for live > 0 && to == vfs.NameServer {
			if to = <-ready; c.stateOf(to) != Active || c.placement.Holding(to).FreeBytes < int64(length) {
				to, live = vfs.NameServer, live-1
			}
		}
		if to == vfs.NameServer || c.life.Err() != nil || c.stateOf(from) != Retiring {
			break
		}
		if !c.grants.isOpen(right.ID) || right.Count == 0 {
			var err error
			if right, err = c.grants.grant(ownSession); err != nil {
				failure.Store(&err)
				break
			}
		}
		order := crfsproto.Pull{From: c.source(stored, 0, length), ID: right.ID}
		right.ID, right.Count = right.ID+1, right.Count-1
		moves.Go(func() {
			if err := c.move(stored, to, &order); err != nil && !errors.Is(err, persist.ErrChanged) {
				failure.Store(&err)
			}
			ready <- to
		})
	}
	moves.Wait()
	return *failure.Load()
}

// move has a server fetch an object, and then swaps the new copy for the old.
func (c *Cluster) move(old vfs.Copy, to vfs.ServerID, order *crfsproto.Pull) error {
	var receipt crfsproto.Receipt
	if err := c.client.Call(c.life, to, &crfsproto.Call{Proc: crfsproto.ProcPull, Args: order, Results: &receipt}); err != nil {
		return fmt.Errorf("server %d cannot fetch: %w", to, err)
	}
	whole := []vfs.Run{{Length: uint32(order.From.Right.Length), Sum: receipt.Sum}}
	err := c.Redeem(ownSession, whole, []crfsproto.Receipt{receipt}, func(object persist.Object) error { return c.placement.Move(old, object) })
	if err == nil {
		c.movedBytes.Add(uint64(receipt.Length))
	}
	return err
}
