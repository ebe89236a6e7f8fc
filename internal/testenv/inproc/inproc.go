// Package inproc runs a real server and store inside a test, on the simulated
// medium, behind listeners at which the test can cause trouble.
package inproc

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/dataserver"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// Quiet is a logger for parts whose complaints a test provokes on purpose.
var Quiet = slog.New(slog.DiscardHandler)

// Options configures a Host. The zero value is 64 MiB of persistent memory.
type Options struct {
	Flavour   sim.Flavour
	SizeBytes int64
	Config    server.Config
	Limits    oncrpc.Limits
	// Wrap, if set, stands between the store and its medium.
	Wrap func(medium.Medium) medium.Medium
	// Member, if set, makes the host a data server. [Cluster.Add] sets it.
	Member *dataserver.Config
}

// Host is a machine that runs a server, which may stop and start again.
type Host struct {
	// Options may be changed while the server is stopped.
	Options Options
	// Each Boot replaces these. A data server has Data in place of Server.
	Medium *sim.Medium
	Store  *persist.Store
	Server *server.Server
	Data   *dataserver.Server

	Resources *oncrpc.Resources
	t         testing.TB

	mu      sync.RWMutex
	up      bool
	service service
	conns   map[*conn]struct{}
	open    sync.WaitGroup
}

type service interface {
	oncrpc.Service
	io.Closer
}

// Start formats a store and serves it until the test ends.
func Start(t testing.TB, options Options) *Host {
	t.Helper()
	h := format(t, options)
	h.Boot()
	return h
}

func format(t testing.TB, options Options) *Host {
	t.Helper()
	options.Config.Logger = cmp.Or(options.Config.Logger, Quiet)
	h := &Host{Options: options, t: t, conns: map[*conn]struct{}{}}
	h.Medium = sim.New(cmp.Or(options.Flavour, sim.Pmem), cmp.Or(options.SizeBytes, 64<<20))
	h.check(persist.Format(h.Medium, persist.FormatOptions{}))
	var err error
	h.Resources, err = oncrpc.NewResources(options.Limits)
	h.check(err)
	t.Cleanup(func() {
		h.Stop()
		h.check(errors.Join(h.Resources.Close(), h.Medium.Close()))
	})
	return h
}

func (h *Host) check(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

// Boot starts the server that Stop or PowerCut ended.
func (h *Host) Boot() {
	h.t.Helper()
	h.check(h.TryBoot(context.Background()))
}

// TryBoot is Boot for a server that may be refused, or may wait for its name server.
func (h *Host) TryBoot(ctx context.Context) (err error) {
	var m medium.Medium = h.Medium
	if h.Options.Wrap != nil {
		m = h.Options.Wrap(m)
	}
	var running service
	if h.Options.Member != nil {
		err = h.bootData(ctx, m)
		running = h.Data
	} else if h.Store, err = persist.Open(m, persist.Options{Log: h.Options.Config.Logger}); err == nil {
		h.Server, err = server.New(h.Store, h.Options.Config)
		running = h.Server
	}
	if err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.up, h.service = true, running
	return nil
}

// Stop shuts the server down in good order.
func (h *Host) Stop() {
	h.t.Helper()
	if h.fallSilent() {
		h.shutDown()
	}
}

// PowerCut stops the server and keeps only what [sim.Medium.Crash] does.
func (h *Host) PowerCut(rng *rand.Rand) {
	h.t.Helper()
	h.fallSilent()
	image := h.Medium.Crash(rng)
	h.shutDown()
	h.check(h.Medium.Close())
	h.Medium = image
}

// fallSilent sees to it that no reply which is not yet on its way ever leaves.
func (h *Host) fallSilent() (wasUp bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	wasUp, h.up = h.up, false
	for c := range h.conns {
		c.cut()
	}
	return wasUp
}

func (h *Host) shutDown() {
	h.t.Helper()
	h.open.Wait()
	h.check(errors.Join(h.service.Close(), h.Store.Close()))
}
