package verbs

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// grants is what a connection has opened to its peer.
type grants struct {
	mu      sync.Mutex
	open    map[uint32]grant // by key
	windows []C.shim_mw      // all that the connection has made
	unbound []window         // the longest unused first, so that a key is slow to recur
}

type grant struct {
	window window  // zero if the grant is a registration alone
	exact  *region // nil if the window is over a cached region
}

type window struct {
	mw  C.shim_mw
	key uint32
}

func (c *conn) accessFor(rights fabric.Rights) (access C.uint) {
	if rights&fabric.RemoteRead != 0 {
		access |= C.SHIM_REMOTE_READ
	}
	if rights&fabric.RemoteWrite != 0 {
		access |= C.SHIM_REMOTE_WRITE
	}
	if rights&fabric.RemoteWrite != 0 && c.nativeFlush {
		access |= C.SHIM_FLUSH_VISIBLE
	}
	if rights&fabric.RemotePersist != 0 && c.nativeFlush {
		access |= C.SHIM_FLUSH_PERSISTENT
	}
	return access
}

func (c *conn) Grant(memory fabric.Local, rights fabric.Rights, _ fabric.PersistFunc) (fabric.Remote, error) {
	if err := fabric.CheckGrant(memory.Bytes); err != nil {
		return fabric.Remote{}, err
	}
	remote := fabric.Remote{Addr: uint64(offheap.Address(memory.Bytes)), Length: uint32(len(memory.Bytes))}
	access := c.accessFor(rights)
	key, g, beneath, err := c.prepareGrant(memory, access)
	if err != nil {
		return fabric.Remote{}, err
	}
	remote.Key = key
	if g.window.mw == 0 {
		return remote, nil
	}
	bind := C.struct_shim_work{opcode: C.SHIM_BIND_WINDOW, window: g.window.mw, region: beneath.mr, remote: remoteSpan(remote), access: access}
	if err := c.run(context.Background(), bind, nil); err != nil {
		c.AwaitFinish()
		return fabric.Remote{}, err
	}
	return remote, nil
}

// prepareGrant records a grant that lacks only the binding of its window, if it
// has one, and returns the region to bind that to.
func (c *conn) prepareGrant(memory fabric.Local, access C.uint) (key uint32, g grant, beneath *region, err error) {
	if err := c.Enter(); err != nil {
		return 0, g, nil, err
	}
	defer c.Leave()
	switch d := c.engine.domain; {
	case d.method == byRegistration:
		g.exact, err = d.register(memory.Bytes, C.SHIM_LOCAL_WRITE|access)
	case d.method == byExactWindow || access&C.SHIM_FLUSH_PERSISTENT != 0:
		// Only a registration has the device check that memory is persistent.
		g.exact, err = d.register(memory.Bytes, C.SHIM_LOCAL_WRITE|C.SHIM_BIND|access&C.SHIM_FLUSH_PERSISTENT)
		beneath = g.exact
	default:
		beneath, err = d.regionOf(memory)
	}
	if err != nil {
		return 0, g, nil, err
	}
	c.grants.mu.Lock()
	defer c.grants.mu.Unlock()
	if beneath == nil {
		key = uint32(g.exact.rkey)
	} else if g.window, err = c.takeWindow(); err != nil {
		return 0, g, nil, errors.Join(err, g.deregister())
	} else {
		key = g.window.key
	}
	c.grants.open[key] = g
	c.counters.Grants.Add(1)
	return key, g, beneath, nil
}

// takeWindow returns an unbound window with its next key. The lock is held.
func (c *conn) takeWindow() (w window, err error) {
	if len(c.grants.unbound) > 0 {
		w = c.grants.unbound[0]
		c.grants.unbound = slices.Delete(c.grants.unbound, 0, 1)
	} else {
		var mw C.shim_mw
		var key C.uint32_t
		if err := checkPinning("create a memory window", C.shim_create_window(c.engine.domain.pd, &mw, &key)); err != nil {
			return w, err
		}
		w, c.grants.windows = window{mw, uint32(key)}, append(c.grants.windows, mw)
	}
	w.key = w.key&^0xff | (w.key+1)&0xff // the device owns the upper bits
	return w, nil
}

func (g grant) deregister() error {
	if g.exact == nil {
		return nil
	}
	return g.exact.Deregister()
}

func (c *conn) Revoke(key uint32) {
	if err := c.revoke(key); err != nil {
		_ = c.Close()
	}
}

func (c *conn) revoke(key uint32) error {
	c.grants.mu.Lock()
	g := c.grants.open[key]
	c.grants.mu.Unlock()
	if g.window.mw != 0 {
		invalidate := C.struct_shim_work{opcode: C.SHIM_INVALIDATE, remote: remoteSpan(fabric.Remote{Key: key})}
		if err := c.run(context.Background(), invalidate, nil); err != nil {
			return err
		}
	}
	if err := c.Enter(); err != nil {
		return err
	}
	defer c.Leave()
	// The entry goes first: once deregistered, its key may be given out again.
	c.grants.mu.Lock()
	if _, open := c.grants.open[key]; open {
		delete(c.grants.open, key)
		c.counters.Grants.Add(-1)
		if g.window.mw != 0 {
			c.grants.unbound = append(c.grants.unbound, g.window)
		}
	}
	c.grants.mu.Unlock()
	if err := g.deregister(); err != nil {
		return c.End(err)
	}
	return nil
}

// destroyWindows and dropGrants are called once no operation runs.
func (c *conn) destroyWindows() (err error) {
	for _, mw := range c.grants.windows {
		err = errors.Join(err, check("destroy a memory window", C.shim_destroy_window(mw)))
	}
	return err
}

func (c *conn) dropGrants() (err error) {
	for _, g := range c.grants.open {
		err = errors.Join(err, g.deregister())
		c.counters.Grants.Add(-1)
	}
	return err
}
