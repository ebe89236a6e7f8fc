package pincache_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/pincache"
)

func TestRangesWithinAPinHit(t *testing.T) {
	f := newFixture(t, pincache.Options{}, math.MaxInt)
	for _, step := range []struct {
		offset, length int
		hit            bool
	}{
		{mib + 100, 10, false},
		{mib, granule, true},
		{mib - 1, 1, false},
		{mib - 1, 2, false}, // no one pin holds both bytes
		{mib - granule, 2 * granule, true},
		{0, 2 * mib, false},
		{mib + mib/2, 4 * kib, true}, // found behind shorter pins that start later
		{2 * mib, 1, false},
	} {
		if hit := f.touch(step.offset, step.length); hit != step.hit {
			t.Errorf("%d bytes at %d: hit is %v", step.length, step.offset, hit)
		}
	}
}

func TestCachedPinGivesNoRights(t *testing.T) {
	f := newFixture(t, pincache.Options{}, math.MaxInt)
	copy(f.memory, "secret")
	windows, got := f.hold(0, 6), fabric.Local{Bytes: make([]byte, 6)}
	must(t, f.peer.Read(f.ctx, got, windows[0].Remote))
	f.Revoke(f.conn, windows)
	if string(got.Bytes) != "secret" || f.Stats().Pins != 1 {
		t.Fatalf("read %q, and left %+v", got.Bytes, f.Stats())
	}
	mustBe(t, f.peer.Read(f.ctx, got, windows[0].Remote), fabric.ErrAccess)
}

func TestEvictsTheOldestIdlePinsInOneBatch(t *testing.T) {
	f := newFixture(t, pincache.Options{}, budget)
	held := f.hold(0, 1)
	defer f.Revoke(f.conn, held)
	for at := granule; at < budget; at += granule {
		f.touch(at, 1)
	}
	f.touch(granule, 1)
	f.touch(budget, 1)
	const batch = budget/8/granule + 1
	if s := f.Stats(); s.Evictions != batch || s.EvictionBatches != 1 || s.PeakBytes != budget {
		t.Fatalf("want %d evictions in one batch, got %+v", batch, s)
	}
	if !f.touch(0, 1) || !f.touch(granule, 1) || !f.touch((2+batch)*granule, 1) || f.touch((1+batch)*granule, 1) {
		t.Error("the wrong pins were evicted")
	}
}

func TestUnmapInvalidates(t *testing.T) {
	f := newFixture(t, pincache.Options{}, math.MaxInt)
	f.touch(0, 1)
	f.touch(mib, 1)
	must(t, f.mapping.Close())
	if s := f.Stats(); f.conn.locked() != 0 || s.Invalidations != 2 {
		t.Fatalf("%d bytes stay locked, with %+v", f.conn.locked(), s)
	}
	f.memory = fabrictest.Memory(t, 4*budget) // most likely at the same address
	if f.touch(0, 1) {
		t.Error("new memory hit a pin of the old")
	}
}

func TestEndOfConnectionInvalidates(t *testing.T) {
	f := newFixture(t, pincache.Options{}, math.MaxInt)
	f.touch(0, 1)
	held := f.hold(mib, 1)
	must(t, f.peer.Close())
	testenv.Await(t, "the idle pin goes", func() bool { return f.conn.locked() == granule })
	f.Revoke(f.conn, held)
	if f.conn.locked() != 0 {
		t.Error("the pin in use outlived its window")
	}
}

func TestRegisterEachIO(t *testing.T) {
	f := newFixture(t, pincache.Options{RegisterEachIO: true}, math.MaxInt)
	f.touch(0, 100)
	if f.touch(0, 100) || f.conn.locked() != 0 || f.conn.peakBytes != 100 {
		t.Errorf("%d bytes locked at most, with %+v", f.conn.peakBytes, f.Stats())
	}
}

func TestGrantWaitsWithoutHoldingAnything(t *testing.T) {
	f := newFixture(t, pincache.Options{}, budget)
	held := f.hold(0, 2*mib)
	windows := append(f.window(4*mib, mib), pincache.Window{}, f.window(8*mib, mib)[0])
	granted := make(chan error)
	go func() { granted <- f.Grant(f.ctx, f.conn, windows) }()
	f.awaitWaits(1)
	if f.conn.locked() != 2*mib {
		t.Errorf("a waiting grant holds pins: %d bytes are locked", f.conn.locked())
	}
	f.Revoke(f.conn, held)
	must(t, <-granted)
	f.Revoke(f.conn, windows)
}

func TestWaitEnds(t *testing.T) {
	f := newFixture(t, pincache.Options{}, budget)
	defer f.Revoke(f.conn, f.hold(0, 3*mib))
	ctx, cancel := context.WithCancel(f.ctx)
	cancelled, disconnected := make(chan error), make(chan error)
	go func() { cancelled <- f.Grant(ctx, f.conn, f.window(4*mib, 1)) }()
	go func() { disconnected <- f.Grant(f.ctx, f.conn, f.window(4*mib, 1)) }()
	f.awaitWaits(2)
	cancel()
	mustBe(t, <-cancelled, context.Canceled)
	must(t, f.peer.Close())
	mustBe(t, <-disconnected, fabric.ErrClosed)
}

func TestLeasesTakeAtMostHalf(t *testing.T) {
	f := newFixture(t, pincache.Options{}, budget)
	lease := f.window(0, budget/2)
	must(t, f.TryGrant(f.conn, lease))
	defer f.Revoke(f.conn, lease)
	mustBe(t, f.TryGrant(f.conn, f.window(budget, 1)), fabric.ErrLimit)
	f.touch(budget, mib)
}

func TestTransfersPassWhileWindowsHoldTheirShare(t *testing.T) {
	f := newFixture(t, pincache.Options{}, budget)
	defer f.Revoke(f.conn, f.hold(0, 3*mib))
	data, mine := testenv.Bytes(1, 2*budget+7), f.memory[budget+3:][:2*budget+7]
	target := make([]byte, len(data))
	remote := f.peer.Open(fabric.Local{Bytes: target}, fabric.RemoteRead|fabric.RemoteWrite)
	copy(mine, data)
	must(t, f.Write(f.ctx, f.conn, remote, mine))
	clear(mine)
	must(t, f.Read(f.ctx, f.conn, mine, remote))
	if !bytes.Equal(target, data) || !bytes.Equal(mine, data) || f.Stats().PeakBytes > budget {
		t.Errorf("wrong bytes, or over budget: %+v", f.Stats())
	}
}

func TestGrantLargerThanTheBudget(t *testing.T) {
	f := newFixture(t, pincache.Options{}, 2*budget)
	f.touch(0, budget+mib)
	mustBe(t, f.Grant(f.ctx, f.conn, f.window(budget, 3*budget)), fabric.ErrLimit)
}

func TestManyCallersUnderALowLimit(t *testing.T) {
	for name, limitBytes := range map[string]int{"Budget": budget, "KernelBelowBudget": budget / 2} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, pincache.Options{}, limitBytes)
			exercise(t, f.Cache, f.conn, pincache.New(pincache.Options{}), f.peer, f.memory, 32, 6)
			if s := f.Stats(); s.Evictions == 0 {
				t.Errorf("the limit was never reached: %+v", s)
			}
		})
	}
}

// exercise has workers move their parts of memory out through windows, which
// the peer reads, and back by transfers.
func exercise(t *testing.T, cache *pincache.Cache, conn fabric.Conn, peerCache *pincache.Cache, peer fabric.Conn, memory []byte, workers, rounds int) {
	share, far := len(memory)/workers, fabrictest.Memory(t, len(memory))
	group, ctx := errgroup.WithContext(fabrictest.Context(t))
	for w := range workers {
		mine, theirs := memory[w*share:][:share], far[w*share:][:share]
		group.Go(func() error {
			for round := range rounds {
				data := testenv.Bytes(uint64(w*rounds+round), 4*kib)
				copy(mine[share/2-2*kib:], data)
				out := []pincache.Window{{Memory: mine[:share/2], Rights: fabric.RemoteRead}, {Memory: mine[share/2:], Rights: fabric.RemoteRead}}
				back := []pincache.Window{{Memory: theirs, Rights: fabric.RemoteRead}}
				if err := cache.Grant(ctx, conn, out); err != nil {
					return err
				}
				err := errors.Join(peerCache.Read(ctx, peer, theirs[:share/2], out[0].Remote), peerCache.Read(ctx, peer, theirs[share/2:], out[1].Remote))
				cache.Revoke(conn, out)
				clear(mine[share/2-2*kib:][:len(data)])
				if err == nil {
					err = peerCache.Grant(ctx, peer, back)
				}
				if err == nil {
					err = cache.Read(ctx, conn, mine, back[0].Remote)
					peerCache.Revoke(peer, back)
				}
				if err != nil || !bytes.HasPrefix(mine[share/2-2*kib:], data) {
					return errors.Join(fmt.Errorf("worker %d lost its bytes", w), err)
				}
			}
			return nil
		})
	}
	must(t, errors.Join(group.Wait(), peerCache.Close()))
}

func TestOnlyOwnMappingsAreUsable(t *testing.T) {
	dialler, acceptor := overSHM.Listen(t, fabrictest.Roomy).Connect(fabrictest.Roomy)
	cache, heap := pincache.New(pincache.Options{}), make([]byte, 100)
	adopted := offheap.Adopt(make([]byte, 100))
	defer func() { must(t, errors.Join(adopted.Close(), cache.Close())) }()
	for _, memory := range [][]byte{heap, adopted.Bytes()} {
		if pincache.Usable(dialler, memory) || !pincache.Usable(acceptor, memory) {
			t.Error("only the accepting end of shm takes any memory")
		}
		windows := []pincache.Window{{Memory: fabrictest.Memory(t, 100)}, {Memory: memory}}
		mustBe(t, cache.Grant(t.Context(), dialler, windows), fabric.ErrUnregistrable)
	}
}

func TestMoreMappingsThanTheServerTakes(t *testing.T) {
	dialler, _ := overSHM.Listen(t, fabrictest.Roomy).Connect(fabrictest.Roomy)
	cache := pincache.New(pincache.Options{})
	for range 300 {
		windows := []pincache.Window{{Memory: fabrictest.Memory(t, 100), Rights: fabric.RemoteRead}}
		must(t, cache.Grant(t.Context(), dialler, windows))
		cache.Revoke(dialler, windows)
	}
	must(t, cache.Close())
}

func TestHitAllocatesNothing(t *testing.T) {
	dialler, acceptor := overSHM.Listen(t, fabrictest.Roomy).Connect(fabrictest.Roomy)
	cache, into := pincache.New(pincache.Options{}), make([]byte, 100)
	windows := []pincache.Window{{Memory: fabrictest.Memory(t, 100), Rights: fabric.RemoteRead}}
	allocations := testing.AllocsPerRun(100, func() {
		must(t, cache.Grant(t.Context(), dialler.Conn, windows))
		must(t, cache.Read(t.Context(), acceptor.Conn, into, windows[0].Remote))
		cache.Revoke(dialler.Conn, windows)
	})
	if allocations != 0 {
		t.Errorf("%v allocations for a grant, a read and a revocation", allocations)
	}
	must(t, cache.Close())
}

func TestCloseReportsPinsInUse(t *testing.T) {
	f := newFixture(t, pincache.Options{}, math.MaxInt)
	held := f.hold(0, 1)
	if f.Close() == nil || f.conn.locked() != granule {
		t.Error("Close must report a pin in use, and leave it registered")
	}
	f.Revoke(f.conn, held)
}
