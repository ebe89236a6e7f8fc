package link_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// everyLink is what a Link must do on each transport.
var everyLink = suite{
	"a call is sent again with its XID":   testResend,
	"random cuts under load":              testRandomCuts,
	"a busy server is not dead":           testBusyServer,
	"the time-out":                        testTimeout,
	"falls back in the middle of a write": testFallback,
}

func TestLinkOnTCP(t *testing.T) { everyLink.run(t, onTCP) }
func TestLinkOnSHM(t *testing.T) { everyLink.run(t, onSHM) }

// linked is a Link whose exchanges are single calls.
type linked struct{ *link.Link }

func (l linked) Do(ctx context.Context, call *oncrpc.Call) (reply oncrpc.Reply, err error) {
	err = l.Run(ctx, func(conn *link.Conn) (err error) {
		reply, err = conn.Do(ctx, call)
		return err
	})
	return reply, err
}

func (r *rig) connect(options link.Options, urls ...link.URL) linked {
	r.t.Helper()
	options.DialOptions = r.dialOptions(options.RDMA)
	if options.Logger == nil {
		options.Logger = quiet
	}
	if options.StallTimeout == 0 {
		options.StallTimeout = timeout
	}
	if len(urls) == 0 {
		urls = []link.URL{r.url()}
	}
	l, err := link.Connect(bounded(r.t), urls, options.WithDialTimeout(timeout))
	must(r.t, err)
	closeAtEnd(r.t, l.Close)
	return linked{l}
}

// peers remembers the latest connection to a server.
type peers struct{ latest atomic.Pointer[oncrpc.Peer] }

func (p *peers) admit(peer oncrpc.Peer) error {
	p.latest.Store(&peer)
	return nil
}

func (p *peers) cut() { p.latest.Load().Disconnect() }

func testResend(t *testing.T, at where) {
	var p peers
	var connects, sends atomic.Int32
	xids := make(chan uint32, 3)
	r := newRig(t, at, setup{service: echo.Service{Admitting: p.admit, Before: func(req *oncrpc.Request) {
		if req.Number != echo.ProcEcho {
			return
		}
		if xids <- req.XID; sends.Add(1) != connects.Load() {
			t.Error("a call ran before OnConnect had")
		}
		if sends.Load() < 3 {
			p.cut()
		}
	}}})
	l := r.connect(link.Options{OnConnect: func(ctx context.Context, conn *link.Conn) error {
		_, err := conn.Do(ctx, null())
		connects.Add(1)
		return err
	}})
	if _, resent, err := l.DoForeign(bounded(t), echo.Echo(nil)); err != nil || !resent {
		t.Fatalf("resent %t, %v", resent, err)
	}
	if a, b, c := <-xids, <-xids, <-xids; a != b || b != c {
		t.Errorf("the XIDs were %d, %d and %d", a, b, c)
	}
	if s := l.Stats(); s.Reconnects != 2 || s.Resends != 2 || !s.Connected || s.URL != r.url().String() {
		t.Errorf("got %+v", s)
	}
	p.cut()
	eventually(t, "an idle link reconnects", func() bool { return connects.Load() == 4 })
}

func testRandomCuts(t *testing.T, at where) {
	var p peers
	var mu sync.Mutex
	random, memory, cutsLeft := testenv.Rand(t), mapped(t, miB), 0
	r := newRig(t, at, setup{service: echo.Service{Admitting: p.admit, Before: func(*oncrpc.Request) {
		mu.Lock()
		defer mu.Unlock()
		if cutsLeft > 0 && random.IntN(25) == 0 {
			cutsLeft--
			p.cut()
		}
	}}})
	// Like a session, this waits out the calls of the connection before.
	l := r.connect(link.Options{OnConnect: func(ctx context.Context, conn *link.Conn) error {
		if _, err := conn.Do(ctx, null()); err != nil {
			return err
		}
		for r.resources.Stats().Connections > 1 {
			time.Sleep(time.Millisecond)
		}
		return nil
	}})
	mu.Lock()
	cutsLeft = 5 // only now, since Connect tries once
	mu.Unlock()
	hammer(t, l, memory, 8, 12)
	if l.Stats().Resends == 0 {
		t.Error("no call was ever cut off")
	}
}

// The call outlasts StallTimeout many times over, and with one credit no probe
// can pass it on its own connection.
func testBusyServer(t *testing.T, at where) {
	for _, callsAllowed := range []int{0, 1} {
		g := newGate(t, echo.ProcEcho)
		var probes atomic.Int32
		r := newRig(t, at, setup{limits: oncrpc.Limits{CallsPerConnection: callsAllowed}, service: echo.Service{Before: func(req *oncrpc.Request) {
			if req.Procedure != echo.Procedure(echo.ProcEcho) && probes.Add(1) == 3 {
				g.open()
			}
			g.hold(req)
		}}})
		l := r.connect(link.Options{StallTimeout: time.Second}.WithProbeTimeout(timeout))
		do(t, l, echo.Echo(nil))
		if s := l.Stats(); s.Stalls+s.Reconnects > 0 {
			t.Errorf("with %d calls allowed: %d stalls, %d reconnects", callsAllowed, s.Stalls, s.Reconnects)
		}
	}
}

func testTimeout(t *testing.T, at where) {
	const timeout = 150 * time.Millisecond
	r := newRig(t, at, setup{})
	l := r.connect(link.Options{Timeout: timeout})
	do(t, l, null())
	began := time.Now()
	must(t, r.listener.Close())
	for range 3 {
		_, err := l.Do(bounded(t), null())
		if !errors.Is(err, vfs.ErrUnreachable) || vfs.Errno(err) != syscall.EIO || time.Since(began) < timeout {
			t.Fatalf("after %v: %v", time.Since(began), err)
		}
	}
	r.listen(r.url())
	eventually(t, "the link recovers", func() bool {
		_, err := l.Do(bounded(t), null())
		return err == nil
	})
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) has(text string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Contains(b.text.String(), text)
}

func testFallback(t *testing.T, at where) {
	var log logBuffer
	g, memory := newGate(t, echo.ProcWrite), mapped(t, miB)
	first, second := newRig(t, at, setup{service: echo.Service{Before: g.hold}}), newRig(t, onTCP, setup{})
	l := first.connect(link.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))}, first.url(), second.url())
	var running sync.WaitGroup
	running.Go(func() { roundTrip(bounded(t), t, l, 0, memory, 1, echo.InPlace) })
	g.awaitArrivals(t, 1)
	go func() { _ = first.listener.Close() }() // it waits for the gate, and the rig checks its error
	running.Wait()
	eventually(t, "the fallback is logged", func() bool { return log.has("fell back") })
	if got := l.Stats().URL; got != second.url().String() {
		t.Errorf("the link is on %s", got)
	}
}

func TestSilentNetworkFallsToTheNextURL(t *testing.T) {
	r := newRig(t, onTCP, setup{})
	network := newProxy(t, r.url())
	l := r.connect(link.Options{StallTimeout: 400 * time.Millisecond}, network.url, r.url())
	do(t, l, null())
	network.silentUpTo.Store(math.MaxInt64)
	roundTrip(bounded(t), t, l, 0, make([]byte, miB), 1, echo.InPlace)
	if s := l.Stats(); s.Stalls == 0 || s.URL != r.url().String() {
		t.Errorf("%d stalls, and the link is on %s", s.Stalls, s.URL)
	}
}

func TestSilentConnectionToLiveServerIsReplaced(t *testing.T) {
	r := newRig(t, onTCP, setup{})
	network := newProxy(t, r.url())
	l := r.connect(link.Options{StallTimeout: 200 * time.Millisecond}.WithProbeTimeout(timeout), network.url)
	do(t, l, null())
	network.silentUpTo.Store(network.accepted.Load())
	do(t, l, null())
	if s := l.Stats(); s.Stalls == 0 {
		t.Errorf("got %+v", s)
	}
}

func TestOnConnectChoosesTheServer(t *testing.T) {
	standby, primary := newRig(t, onTCP, setup{}), newRig(t, onTCP, setup{})
	errGone := errors.New("another store")
	l := primary.connect(link.Options{OnConnect: func(_ context.Context, conn *link.Conn) error {
		if conn.URL == standby.url() {
			return errors.New("a standby")
		}
		return nil
	}}, standby.url(), primary.url())
	if got := l.Current().URL; got != primary.url() {
		t.Errorf("the link is on %s", got)
	}
	refuse := func(context.Context, *link.Conn) error { return errGone }
	if _, err := link.Connect(bounded(t), []link.URL{standby.url()}, link.Options{OnConnect: refuse}); !errors.Is(err, errGone) || errors.Is(err, vfs.ErrUnreachable) {
		t.Errorf("a server that answered gave %v", err)
	}
}

func TestRunRepeatsAWholeExchange(t *testing.T) {
	var p peers
	r := newRig(t, onSHM, setup{service: echo.Service{Admitting: p.admit}})
	l, ctx, attempts := r.connect(link.Options{}), bounded(t), 0
	want, got := testenv.Bytes(1, 100*kiB), make([]byte, 100*kiB)
	must(t, l.Run(ctx, func(conn *link.Conn) error {
		reply, err := conn.Do(ctx, echo.Expose(0, len(want)))
		if attempts++; attempts == 1 {
			p.cut()
		}
		if err == nil {
			err = conn.OneSided().Put(ctx, echo.Exposed(reply), want)
		}
		if err == nil {
			err = conn.OneSided().FlushVisible(ctx, echo.Exposed(reply))
		}
		return err
	}))
	if do(t, l, echo.Read(0, got, echo.InPlace)); attempts != 2 || !bytes.Equal(got, want) {
		t.Errorf("%d attempts; the bytes arrived: %t", attempts, bytes.Equal(got, want))
	}
	if newRig(t, onTCP, setup{}).connect(link.Options{}).Current().OneSided() != nil {
		t.Error("TCP offers one-sided operations")
	}
}

func TestAbandonedCallFailsNoOther(t *testing.T) {
	g := newGate(t, echo.ProcEcho)
	l := newRig(t, onSHM, setup{service: echo.Service{Before: g.hold}}).connect(link.Options{})
	ctx, giveUp := context.WithCancel(t.Context())
	abandoned, other := start(ctx, l, echo.Echo(nil)), start(bounded(t), l, echo.Echo(nil))
	g.awaitArrivals(t, 2)
	giveUp()
	if err := <-abandoned; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	g.open()
	must(t, <-other)
}

func TestCloseFailsCallsInFlight(t *testing.T) {
	g := newGate(t, echo.ProcEcho)
	l := newRig(t, onTCP, setup{service: echo.Service{Before: g.hold}}).connect(link.Options{})
	blocked := start(bounded(t), l, echo.Echo(nil))
	g.awaitArrivals(t, 1)
	must(t, l.Close())
	if err := <-blocked; !errors.Is(err, link.ErrClosed) {
		t.Errorf("got %v", err)
	}
}

func TestFailuresNameCauseAndRemedy(t *testing.T) {
	check := func(err error, want ...string) {
		t.Helper()
		for _, text := range want {
			if err == nil || !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), "\n") {
				t.Errorf("got %v, want one line with %q", err, text)
			}
		}
	}
	tcp, shm := newRig(t, onTCP, setup{}), newRig(t, onSHM, setup{})
	for _, r := range []*rig{tcp, shm} {
		_, err := link.Listen(r.url(), r.service, r.options)
		check(err, r.url().String(), "in use", "choose another")
		must(t, r.listener.Close())
	}
	_, err := link.Connect(bounded(t), []link.URL{shm.url(), tcp.url()}, link.Options{})
	check(err, shm.url().String(), tcp.url().String(), "connection refused", "crfsd serve --listen")
	if !errors.Is(err, vfs.ErrUnreachable) {
		t.Errorf("%v is not ErrUnreachable", err)
	}

	missing := onSHM(t)
	missing.Socket += "/below/s"
	_, err = link.Listen(missing, shm.service, shm.options)
	check(err, "no such file", "create")
}
