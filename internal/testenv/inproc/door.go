package inproc

import (
	"errors"
	"path/filepath"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/testenv"
)

// Door is a listener of a Host. Its URL stays the same through restarts.
type Door struct {
	URL link.URL

	host      *Host
	shut      bool // guarded by the host's lock, as is disguise
	disguise  func(*oncrpc.Peer)
	intercept atomic.Pointer[Interceptor]
}

// Interceptor stands in the way of each call. It passes one on with serve, and
// may first wait, replace its Exchange or cut its connection.
type Interceptor func(req *oncrpc.Request, serve, cut func())

// Door opens a listener, for link.TCP or link.SHM, until the test ends.
func (h *Host) Door(scheme string) *Door {
	h.t.Helper()
	u := link.URL{Scheme: scheme, Host: "127.0.0.1"}
	if scheme == link.SHM {
		u = link.URL{Scheme: scheme, Socket: filepath.Join(testenv.Dir(h.t), "crfs.sock")}
	}
	d := &Door{host: h}
	listener, err := link.Listen(u, d, link.ListenOptions{Resources: h.Resources, Logger: Quiet})
	h.check(err)
	h.t.Cleanup(func() { h.check(listener.Close()) })
	d.URL = listener.URL()
	return d
}

// Disguise changes what the server is told of each later peer.
func (d *Door) Disguise(change func(*oncrpc.Peer)) {
	d.host.mu.Lock()
	defer d.host.mu.Unlock()
	d.disguise = change
}

// Intercept sets the Interceptor. Nil lets calls pass.
func (d *Door) Intercept(intercept Interceptor) { d.intercept.Store(&intercept) }

// Shut ends the door's connections, and refuses others until Open.
func (d *Door) Shut() {
	d.host.mu.Lock()
	defer d.host.mu.Unlock()
	d.shut = true
	for c := range d.host.conns {
		if c.door == d {
			c.cut()
		}
	}
}

// Open undoes Shut.
func (d *Door) Open() {
	d.host.mu.Lock()
	defer d.host.mu.Unlock()
	d.shut = false
}

// Admit implements [oncrpc.Service].
func (d *Door) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	h := d.host
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.up || d.shut {
		return nil, errors.New("the server is away")
	}
	if d.disguise != nil {
		d.disguise(&peer)
	}
	handler, err := h.service.Admit(peer)
	if err != nil {
		return nil, err
	}
	c := &conn{Handler: handler, door: d, disconnect: peer.Disconnect}
	h.conns[c] = struct{}{}
	h.open.Add(1)
	return c, nil
}

type conn struct {
	oncrpc.Handler
	door       *Door
	disconnect func()
	ended      atomic.Bool
}

func (c *conn) cut() {
	c.ended.Store(true)
	c.disconnect()
}

func (c *conn) Serve(req *oncrpc.Request) {
	passed := *req
	passed.Exchange = exchange{req.Exchange, c}
	if intercept := c.door.intercept.Load(); intercept != nil && *intercept != nil {
		(*intercept)(&passed, func() { c.Handler.Serve(&passed) }, c.cut)
	} else {
		c.Handler.Serve(&passed)
	}
}

func (c *conn) Close() {
	c.Handler.Close()
	h := c.door.host
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.conns, c)
	h.open.Done()
}

// exchange drops the replies of a connection from the moment that it is cut.
type exchange struct {
	oncrpc.Exchange
	conn *conn
}

func (x exchange) Reply(results, payload []byte) error {
	if x.conn.ended.Load() {
		return oncrpc.ErrDisconnected
	}
	return x.Exchange.Reply(results, payload)
}
