package link_test

import (
	"bytes"
	"context"
	"log/slog"
	"path/filepath"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/pincache"
	"github.com/crfs/crfs/rpcrdma"
)

const (
	kiB = 1 << 10
	miB = 1 << 20
	// timeout is long enough for any step on an overloaded machine.
	timeout = time.Minute
)

var quiet = slog.New(slog.DiscardHandler)

// where returns a URL for a new listener.
type where func(t testing.TB) link.URL

func onTCP(testing.TB) link.URL { return link.URL{Scheme: link.TCP, Host: "127.0.0.1"} }

func onSHM(t testing.TB) link.URL {
	return link.URL{Scheme: link.SHM, Socket: filepath.Join(testenv.Dir(t), "s")}
}

// setup is how a rig differs from the default.
type setup struct {
	service echo.Service
	limits  oncrpc.Limits
	rdma    rpcrdma.ListenOptions
	pins    pincache.Options
}

// rig is an echo server, and what its clients share. When its test ends,
// nothing may be left lent, granted or registered at either end.
type rig struct {
	t                      testing.TB
	service                *echo.Service
	resources              *oncrpc.Resources
	serverHost, clientHost *link.Host
	options                link.ListenOptions
	listener               *link.Listener
	meter                  oncrpc.Meter
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func closeAtEnd(t testing.TB, closeIt func() error) {
	t.Cleanup(func() {
		if err := closeIt(); err != nil {
			t.Error(err)
		}
	})
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) || t.Failed() {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*timeout)
	t.Cleanup(cancel)
	return ctx
}

// mapped returns memory that can be registered.
func mapped(t testing.TB, sizeBytes int) []byte {
	mapping, err := offheap.Alloc("test", sizeBytes)
	must(t, err)
	closeAtEnd(t, mapping.Close)
	return mapping.Bytes()
}

func newHost(t testing.TB, pins pincache.Options) *link.Host {
	host, err := link.NewHost(pins)
	must(t, err)
	t.Cleanup(func() {
		if err := host.Close(); err != nil {
			t.Error(err)
		}
		eventually(t, "nothing is left open", func() bool {
			s := host.Stats()
			return s.SHM.Conns+s.SHM.Grants+s.SHM.Regions+s.Verbs.Conns+s.Verbs.Grants+s.Verbs.Regions == 0
		})
	})
	return host
}

func newRig(t testing.TB, at where, s setup) *rig {
	r := &rig{t: t, service: &s.service}
	if r.service.Memory == nil {
		r.service.Memory = mapped(t, 8*miB)
	}
	if s.limits.Connections == 0 {
		s.limits.Connections = 16
	}
	var err error
	r.resources, err = oncrpc.NewResources(s.limits)
	must(t, err)
	closeAtEnd(t, r.resources.Close)
	r.serverHost, r.clientHost = newHost(t, s.pins), newHost(t, s.pins)
	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug}))
	r.options = link.ListenOptions{Resources: r.resources, RDMA: s.rdma, Host: r.serverHost, Logger: log}
	r.listen(at(t))
	closeAtEnd(t, func() error { return r.listener.Close() })
	return r
}

func (r *rig) listen(u link.URL) {
	var err error
	r.listener, err = link.Listen(u, r.service, r.options)
	must(r.t, err)
}

func (r *rig) url() link.URL { return r.listener.URL() }

func (r *rig) dialOptions(rdma rpcrdma.DialOptions) link.DialOptions {
	return link.DialOptions{RDMA: rdma, Host: r.clientHost, Meter: &r.meter}
}

func (r *rig) dial(rdma rpcrdma.DialOptions) oncrpc.Monitored {
	r.t.Helper()
	conn, err := link.Dial(bounded(r.t), r.url(), r.dialOptions(rdma))
	must(r.t, err)
	closeAtEnd(r.t, conn.Close)
	return conn
}

func (r *rig) overruns() uint64 {
	server, client := r.serverHost.Stats(), r.clientHost.Stats()
	return server.SHM.Overruns + server.Verbs.Overruns + client.SHM.Overruns + client.Verbs.Overruns
}

// caller is a connection or a Link.
type caller interface {
	Do(ctx context.Context, call *oncrpc.Call) (oncrpc.Reply, error)
}

// roundTrip writes seeded bytes from buffer, reads them back into it and
// compares. It may run on any goroutine.
func roundTrip(ctx context.Context, t testing.TB, c caller, offset int, buffer []byte, seed uint64, how echo.How) {
	t.Helper()
	want := testenv.Bytes(seed, len(buffer))
	copy(buffer, want)
	if _, err := c.Do(ctx, echo.Write(offset, buffer, how)); err != nil {
		t.Errorf("write %d bytes: %v", len(want), err)
		return
	}
	clear(buffer)
	reply, err := c.Do(ctx, echo.Read(offset, buffer, how))
	if err != nil || reply.PayloadBytes != len(want) || !bytes.Equal(buffer, want) {
		t.Errorf("read %d bytes: got %d, equal %t, error %v", len(want), reply.PayloadBytes, bytes.Equal(buffer, want), err)
	}
}

// gate holds the calls of one procedure at the server until it is opened.
type gate struct {
	number  uint32
	arrived chan struct{}
	opened  context.Context
	open    context.CancelFunc
}

func newGate(t testing.TB, number uint32) *gate {
	g := &gate{number: number, arrived: make(chan struct{}, 4096)}
	g.opened, g.open = context.WithCancel(t.Context())
	return g
}

func (g *gate) hold(req *oncrpc.Request) {
	if req.Procedure == echo.Procedure(g.number) && g.opened.Err() == nil {
		g.arrived <- struct{}{}
		<-g.opened.Done()
	}
}

func (g *gate) awaitArrivals(t testing.TB, count int) {
	t.Helper()
	for i := range count {
		select {
		case <-g.arrived:
		case <-time.After(timeout):
			t.Fatalf("only %d of %d calls reached the server", i, count)
		}
	}
}

// start makes a call in the background.
func start(ctx context.Context, c caller, call *oncrpc.Call) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := c.Do(ctx, call)
		done <- err
	}()
	return done
}

func do(t testing.TB, c caller, call *oncrpc.Call) oncrpc.Reply {
	t.Helper()
	reply, err := c.Do(bounded(t), call)
	must(t, err)
	return reply
}

func null() *oncrpc.Call { return echo.Call(echo.ProcNull, nil) }
