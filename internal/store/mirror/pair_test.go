package mirror

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

const (
	// The data straddles two windows.
	testBytes = windowBytes + 8<<20
	unitBytes = 4096
)

var (
	testRoots = medium.Range{Offset: medium.LabelBytes, Length: 64 * unitBytes}
	testData  = medium.Range{Offset: windowBytes - 1<<20, Length: 4 << 20}
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// setup is a way for writes to travel.
type setup struct {
	name    string
	scheme  string
	flavour sim.Flavour
	// wrap changes what the mirror's medium says of itself.
	wrap func(*medium.Info)
	used func(Stats) bool
	// timeout is short if it is zero, since the pause before a redial follows from it.
	timeout time.Duration
}

// patient is for a test that needs no second connection, and would fail on one.
func (s setup) patient() setup {
	s.timeout = time.Minute
	return s
}

var setups = []setup{
	{"tcp to disk", link.TCP, sim.Disk, nil, func(s Stats) bool { return s.CarriedBytes > 0 && s.PlacedBytes == 0 }, 0},
	{"tcp to pmem", link.TCP, sim.Pmem, nil, func(s Stats) bool { return s.CarriedBytes > 0 && s.PlacedBytes == 0 }, 0},
	{"native flush", link.SHM, sim.Pmem, nil, func(s Stats) bool { return s.NativeFlushes > 0 && s.CarriedBytes == 0 }, 0},
	{"flush by request", link.SHM, sim.Pmem, func(i *medium.Info) { i.Persistent = false },
		func(s Stats) bool { return s.PlacedBytes > 0 && s.NativeFlushes == 0 }, 0},
}

func eachSetup(t *testing.T, test func(*testing.T, setup)) {
	for _, s := range setups {
		t.Run(s.name, func(t *testing.T) { t.Parallel(); test(t, s) })
	}
}

type described struct {
	*sim.Medium
	info medium.Info
}

func (d described) Info() medium.Info { return d.info }

// host is a server whose medium and copy can be replaced, as by a restart.
type host struct {
	t     *testing.T
	setup setup
	url   link.URL
	peer  atomic.Pointer[host]
	cut   atomic.Bool // it can dial nobody
	old   atomic.Bool // it answers new connections as the first release does

	key string // from its next boot

	mu     sync.Mutex
	medium *sim.Medium
	copy   *Copy
	conns  []oncrpc.Conn
}

func newHost(t *testing.T, s setup) *host {
	h := &host{t: t, setup: s, url: link.URL{Scheme: link.TCP, Host: "127.0.0.1"}}
	if s.scheme == link.SHM {
		h.url = link.URL{Scheme: link.SHM, Socket: filepath.Join(testenv.Dir(t), "sock")}
	}
	h.boot(sim.New(s.flavour, testBytes))
	listener, err := link.Listen(h.url, h, link.ListenOptions{Logger: slog.New(slog.DiscardHandler)})
	check(t, err)
	t.Cleanup(func() { check(t, errors.Join(listener.Close(), h.medium.Close())) })
	h.url = listener.URL()
	return h
}

// newPair returns the host of a primary's copy, and a blank one.
func newPair(t *testing.T, s setup) (first, second *host) {
	first, second = newHost(t, s), newHost(t, s)
	first.peer.Store(second)
	second.peer.Store(first)
	first.found()
	return first, second
}

func (h *host) found() {
	h.copy.Unfollow()
	check(h.t, h.copy.Relabel(func(l *Label) { l.Role, l.Pair, l.Epoch, l.SizeBytes = Leading, NewID(), 1, testBytes }))
}

func (h *host) boot(m *sim.Medium) {
	info := m.Info()
	if h.setup.wrap != nil {
		h.setup.wrap(&info)
	}
	timeout := cmp.Or(h.setup.timeout, 3*time.Second)
	c, err := NewCopy(described{m, info}, Options{Dial: h.dial, Key: []byte(h.key), Timeout: timeout, Logger: slog.New(slog.DiscardHandler)})
	check(h.t, err)
	if c.Label().Role != Leading {
		c.Follow()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.medium, h.copy = m, c
}

// powerCycle restarts the host on what a crash leaves.
func (h *host) powerCycle(image func(*sim.Medium) *sim.Medium) {
	old := h.medium
	h.copy.Unfollow()
	h.boot(image(old))
	check(h.t, old.Close())
}

func (h *host) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.old.Load() {
		return firstRelease{h.copy.Handler(peer)}, nil
	}
	return h.copy.Handler(peer), nil
}

func (h *host) dial(ctx context.Context) (oncrpc.Conn, error) {
	conn, err := link.Dial(ctx, h.peer.Load().url, link.DialOptions{})
	if err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.cut.Load() {
		return nil, errors.Join(errors.New("the cable is out"), conn.Close())
	}
	h.conns = append(h.conns, conn)
	return conn, nil
}

// unplug ends the host's connections, and lets it make no more until cut is cleared.
func (h *host) unplug() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cut.Store(true)
	for _, conn := range h.conns {
		_ = conn.Close() // it may have ended already
	}
	h.conns = nil
}

func (h *host) lead(arbiter Arbiter) *Primary {
	p, err := h.copy.Lead(LeadOptions{Roots: []medium.Range{testRoots}, LastRecord: func(medium.Medium) (uint64, error) { return 0, nil }, Arbiter: arbiter})
	check(h.t, err)
	h.t.Cleanup(func() { check(h.t, p.Close()) })
	return p
}

// contents is a store that has no checksums to scrub by.
type contents func() []medium.Range

func (c contents) InUse() []medium.Range { return c() }
func (contents) Scrub(context.Context)   {}

// serve is lead, for a store that opens.
func (h *host) serve(arbiter Arbiter) *Primary {
	p := h.lead(arbiter)
	check(h.t, p.Opened(contents(func() []medium.Range { return []medium.Range{testRoots, testData} })))
	return p
}

func awaitState(t *testing.T, p *Primary, want State) {
	t.Helper()
	rig.Eventually(t, "the mirror is "+string(want), func() bool { return p.State() == want })
}

func read(t testing.TB, m medium.Medium, r medium.Range) []byte {
	b := make([]byte, r.Length)
	if err := m.ReadAt(b, r.Offset); err != nil {
		t.Error(err)
	}
	return b
}

// requireTwins compares what is durable on the two hosts.
func requireTwins(t *testing.T, a, b *host) {
	t.Helper()
	first, second := a.medium.Crash(nil), b.medium.Crash(nil)
	for _, r := range []medium.Range{testRoots, testData} {
		if !bytes.Equal(read(t, first, r), read(t, second, r)) {
			t.Errorf("the copies differ in %+v", r)
		}
	}
	check(t, errors.Join(first.Close(), second.Close()))
}

// background runs a call that is expected to wait.
func background(call func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return done
}

func requireWaiting(t *testing.T, done <-chan error) {
	t.Helper()
	select {
	case err := <-done:
		t.Fatalf("the call did not wait, and returned %v", err)
	case <-time.After(200 * time.Millisecond):
	}
}

func commit(m medium.Medium, data []byte, offset int64) error {
	if err := m.WriteAt(data, offset); err != nil {
		return err
	}
	return m.Fence()
}
