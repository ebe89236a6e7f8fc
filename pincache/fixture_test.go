package pincache_test

import (
	"context"
	"path/filepath"
	"sync"
	"testing"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
	"github.com/crfs/crfs/internal/rpc/fabric/shm"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/pincache"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	// With this budget, a pin is a multiple of granule.
	budget  = 4 * mib
	granule = 64 * kib
)

var must, mustBe = fabrictest.Must, fabrictest.MustBe

var overSHM = fabrictest.Subject{
	New:     func() fabric.Fabric { return shm.New() },
	Address: func(t testing.TB) string { return filepath.Join(testenv.Dir(t), "s") },
}

// lockingConn is the dialling end of a real connection, whose regions count
// against a limit as they do on a device.
type lockingConn struct {
	fabric.Conn
	limitBytes int

	mu                     sync.Mutex
	lockedBytes, peakBytes int
}

type lockedRegion struct {
	fabric.Region
	conn      *lockingConn
	sizeBytes int
}

func (c *lockingConn) Domain() fabric.Domain { return c }
func (c *lockingConn) Traits() fabric.Traits { return fabric.Traits{LocksPages: true} }

func (c *lockingConn) lock(sizeBytes int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if sizeBytes > 0 && c.lockedBytes+sizeBytes > c.limitBytes {
		return false
	}
	c.lockedBytes += sizeBytes
	c.peakBytes = max(c.peakBytes, c.lockedBytes)
	return true
}

func (c *lockingConn) locked() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lockedBytes
}

func (c *lockingConn) Register(ctx context.Context, memory []byte) (fabric.Region, error) {
	if !c.lock(len(memory)) {
		return nil, fabric.ErrLimit
	}
	region, err := c.Conn.Domain().Register(ctx, memory)
	if err != nil {
		c.lock(-len(memory))
		return nil, err
	}
	return lockedRegion{region, c, len(memory)}, nil
}

func (r lockedRegion) Deregister() error {
	r.conn.lock(-r.sizeBytes)
	return r.Region.Deregister()
}

func unwrap(memory fabric.Local) fabric.Local {
	memory.Region = memory.Region.(lockedRegion).Region
	return memory
}

func (c *lockingConn) Grant(memory fabric.Local, rights fabric.Rights, _ fabric.PersistFunc) (fabric.Remote, error) {
	return c.Conn.Grant(unwrap(memory), rights, nil)
}

func (c *lockingConn) Read(ctx context.Context, dst fabric.Local, src fabric.Remote) error {
	return c.Conn.Read(ctx, unwrap(dst), src)
}

func (c *lockingConn) Write(ctx context.Context, dst fabric.Remote, src fabric.Local) error {
	return c.Conn.Write(ctx, dst, unwrap(src))
}

type fixture struct {
	*pincache.Cache
	t       *testing.T
	ctx     context.Context
	conn    *lockingConn
	peer    fabrictest.End
	mapping *offheap.Mapping
	memory  []byte
}

func newFixture(t *testing.T, options pincache.Options, limitBytes int) *fixture {
	dialler, acceptor := overSHM.Listen(t, fabrictest.Roomy).Connect(fabrictest.Roomy)
	mapping, err := offheap.Alloc("test", 4*budget)
	must(t, err)
	options.BudgetBytes = budget
	f := &fixture{
		Cache: pincache.New(options), t: t, ctx: fabrictest.Context(t),
		conn: &lockingConn{Conn: dialler.Conn, limitBytes: limitBytes}, peer: acceptor,
		mapping: mapping, memory: mapping.Bytes(),
	}
	t.Cleanup(func() {
		must(t, f.Close())
		if left := f.Stats(); left.Pins != 0 || left.PinnedBytes != 0 || f.conn.locked() != 0 {
			t.Errorf("%d bytes are locked after Close, with %+v", f.conn.locked(), left)
		}
		_ = mapping.Close() // the test may have closed it
	})
	return f
}

func (f *fixture) window(offset, length int) []pincache.Window {
	return []pincache.Window{{Memory: f.memory[offset:][:length], Rights: fabric.RemoteRead}}
}

func (f *fixture) hold(offset, length int) []pincache.Window {
	f.t.Helper()
	windows := f.window(offset, length)
	must(f.t, f.Grant(f.ctx, f.conn, windows))
	return windows
}

// touch uses a range once, and reports whether it was cached.
func (f *fixture) touch(offset, length int) bool {
	f.t.Helper()
	before := f.Stats().Hits
	f.Revoke(f.conn, f.hold(offset, length))
	return f.Stats().Hits > before
}

func (f *fixture) awaitWaits(count uint64) {
	f.t.Helper()
	testenv.Await(f.t, "callers wait", func() bool { return f.Stats().Waits >= count })
}
