package link_test

import (
	"bytes"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/pincache"
	"github.com/crfs/crfs/rpcrdma"
)

// everyFabric is what shm and verbs must both do.
var everyFabric = suite{
	"each path carries what it should": testPaths,
	"long calls with payloads":         testLongCallWithPayload,
	"one credit":                       testOneCredit,
	"a fast buffer for every writer":   testForcedFastUnderLoad,
	"an idle client gives back":        testRest,
	"an idle hoarder is closed":        testHoarder,
	"Read-Read needs both ends":        testReadRead,
	"one-sided operations":             testOneSided,
	"a small budget of pinned memory":  testSmallPinBudget,
	"results past their stated bound":  testResultsTooLong,
}

// awake keeps a connection from resting, so that counts are exact.
const awake = time.Hour

func testPaths(t *testing.T, at where) {
	memory := mapped(t, miB)
	r := newRig(t, at, setup{})
	type bytesBy struct{ inline, fast, readChunk, writeChunk uint64 }
	const page, medium, large = 4 * kiB, 20 * kiB, 200 * kiB
	for _, c := range []struct {
		options rpcrdma.DialOptions
		size    int
		want    bytesBy
	}{
		{rpcrdma.DialOptions{}, page, bytesBy{inline: 2 * page}},
		{rpcrdma.DialOptions{}, medium, bytesBy{fast: medium, writeChunk: medium}},
		{rpcrdma.DialOptions{}, large, bytesBy{readChunk: large, writeChunk: large}},
		{rpcrdma.DialOptions{InlineBytes: kiB}, page, bytesBy{fast: page, writeChunk: page}},
		{rpcrdma.DialOptions{FastBytes: page}, medium, bytesBy{readChunk: medium, writeChunk: medium}},
		{rpcrdma.DialOptions{Path: rpcrdma.PathInline}, 7 * kiB, bytesBy{inline: 14 * kiB}},
		{rpcrdma.DialOptions{Path: rpcrdma.PathFast}, 5, bytesBy{fast: 5, inline: 5}},
		{rpcrdma.DialOptions{Path: rpcrdma.PathFast}, 64 * kiB, bytesBy{fast: 64 * kiB, writeChunk: 64 * kiB}},
		{rpcrdma.DialOptions{Path: rpcrdma.PathFast}, large, bytesBy{readChunk: large, writeChunk: large}},
		{rpcrdma.DialOptions{Path: rpcrdma.PathChunk}, 5, bytesBy{readChunk: 5, writeChunk: 5}},
		{rpcrdma.DialOptions{Path: rpcrdma.PathLong}, 5, bytesBy{readChunk: 5, writeChunk: 5}},
	} {
		c.options.RestAfter = awake
		conn, before := r.dial(c.options), r.meter.Traffic()
		roundTrip(bounded(t), t, conn, 0, memory[:c.size], 1, echo.InPlace)
		after := r.meter.Traffic()
		got := bytesBy{
			after.InlineBytes - before.InlineBytes, after.FastBytes - before.FastBytes,
			after.ReadChunkBytes - before.ReadChunkBytes, after.WriteChunkBytes - before.WriteChunkBytes,
		}
		if got != c.want {
			t.Errorf("%+v, %d bytes: got %+v, want %+v", c.options, c.size, got, c.want)
		}
		long := after.LongCalls - before.LongCalls + after.LongReplies - before.LongReplies
		if forced := c.options.Path == rpcrdma.PathLong; forced && long != 4 || !forced && long != 0 {
			t.Errorf("%+v: %d long messages", c.options, long)
		}
		if copied := after.CopiedBytes - before.CopiedBytes; c.want.inline == 0 && copied > 0 {
			t.Errorf("%+v: the client copied %d bytes of registrable memory", c.options, copied)
		}
		if s := r.clientHost.Stats(); s.SHM.Grants+s.Verbs.Grants > 0 {
			t.Errorf("%+v: memory is still open to the server after Do", c.options)
		}
		must(t, conn.Close())
	}
}

func testLongCallWithPayload(t *testing.T, at where) {
	conn := newRig(t, at, setup{}).dial(rpcrdma.DialOptions{Path: rpcrdma.PathLong})
	for _, size := range []int{0, 1, 70*kiB + 1} {
		roundTrip(bounded(t), t, conn, 0, make([]byte, size), 1, echo.Staged)
	}
}

func testOneCredit(t *testing.T, at where) {
	memory := mapped(t, miB)
	for _, c := range []struct{ asked, allowed int }{{1, 0}, {0, 1}} {
		var serving sync.Mutex
		r := newRig(t, at, setup{limits: oncrpc.Limits{CallsPerConnection: c.allowed}, service: echo.Service{Before: func(*oncrpc.Request) {
			if !serving.TryLock() {
				t.Error("two calls were in flight")
				return
			}
			time.Sleep(20 * time.Microsecond)
			serving.Unlock()
		}}})
		hammer(t, r.dial(rpcrdma.DialOptions{Credits: c.asked}), memory, 16, 2)
		if stalls, peak := r.meter.Traffic().CreditStalls, r.listener.Stats().PeakPromised; stalls == 0 || peak != 1 || r.overruns() > 0 {
			t.Errorf("%+v: %d stalls, %d receives promised, %d overruns", c, stalls, peak, r.overruns())
		}
	}
}

func testForcedFastUnderLoad(t *testing.T, at where) {
	memory := mapped(t, miB)
	r := newRig(t, at, setup{rdma: rpcrdma.ListenOptions{FastBuffers: 2}})
	hammer(t, r.dial(rpcrdma.DialOptions{Path: rpcrdma.PathFast, RestAfter: awake}), memory, 16, 4)
	if got := r.meter.Traffic(); got.FastCalls != 16*4 || got.ReadChunkCalls != 0 {
		t.Errorf("%d fast calls and %d read chunks", got.FastCalls, got.ReadChunkCalls)
	}
	// The second client takes the last buffer, and the third must do without.
	for range 2 {
		roundTrip(bounded(t), t, r.dial(rpcrdma.DialOptions{Path: rpcrdma.PathFast, RestAfter: awake}), 0, memory[:9], 1, echo.InPlace)
	}
	if got := r.meter.Traffic().ReadChunkCalls; got != 1 {
		t.Errorf("%d read chunks with the pool empty, want 1", got)
	}
}

func testRest(t *testing.T, at where) {
	memory := mapped(t, miB)
	r := newRig(t, at, setup{})
	conn := r.dial(rpcrdma.DialOptions{RestAfter: time.Millisecond})
	for round := range 10 {
		hammer(t, conn, memory[:256*kiB], 4, 2)
		time.Sleep(time.Duration(round) * 400 * time.Microsecond) // so that some rounds race with the rest
	}
	eventually(t, "only the reserved receive is promised", func() bool {
		s := r.listener.Stats()
		return s.Promised == 1 && s.FastBuffersLent == 0
	})
	if peak, fast := r.listener.Stats().PeakPromised, r.meter.Traffic().FastCalls; peak < 2 || fast == 0 || conn.Err() != nil {
		t.Errorf("at most %d receives promised, %d fast calls, connection %v", peak, fast, conn.Err())
	}
}

func testHoarder(t *testing.T, at where) {
	r := newRig(t, at, setup{rdma: rpcrdma.ListenOptions{SpareReceives: 1}, limits: oncrpc.Limits{Patience: 5 * time.Millisecond}})
	hoarder := r.dial(rpcrdma.DialOptions{RestAfter: awake})
	do(t, hoarder, null())
	busy := r.dial(none)
	eventually(t, "the hoarder is closed", func() bool {
		do(t, busy, null())
		return r.listener.Stats().Recalled > 0
	})
	<-hoarder.Done()
}

func testReadRead(t *testing.T, at where) {
	memory := mapped(t, miB)
	for _, c := range []struct{ server, client bool }{{true, true}, {true, false}, {false, true}} {
		r := newRig(t, at, setup{rdma: rpcrdma.ListenOptions{ReadRead: c.server}})
		conn := r.dial(rpcrdma.DialOptions{ReadRead: c.client})
		hammer(t, conn, memory[:256*kiB], 4, 4)
		roundTrip(bounded(t), t, conn, 0, make([]byte, 50*kiB+1), 1, echo.InPlace)
		if pulled := r.meter.Traffic().WriteChunkCalls == 0; pulled != (c.server && c.client) || r.overruns() > 0 {
			t.Errorf("%+v: the client pulled: %t; %d overruns", c, pulled, r.overruns())
		}
	}
}

func testOneSided(t *testing.T, at where) {
	const offset, size = 4 * kiB, miB + 100
	memory := mapped(t, size)
	r := newRig(t, at, setup{})
	conn, ctx := r.dial(none), bounded(t)
	direct := conn.(oncrpc.OneSided)
	remote := echo.Exposed(do(t, conn, echo.Expose(offset, size)))
	for seed, buffer := range [][]byte{memory, make([]byte, size)} {
		want := testenv.Bytes(uint64(seed), size)
		copy(buffer, want)
		must(t, direct.Put(ctx, remote, buffer))
		clear(buffer)
		must(t, direct.Get(ctx, buffer, remote))
		stored := make([]byte, size)
		do(t, conn, echo.Read(offset, stored, echo.InPlace))
		if !bytes.Equal(buffer, want) || !bytes.Equal(stored, want) {
			t.Errorf("Get is right: %t; the server's memory is right: %t", bytes.Equal(buffer, want), bytes.Equal(stored, want))
		}
	}
	do(t, conn, echo.Call(echo.ProcRevoke, nil))
	if err := direct.Get(ctx, memory[:8], remote); !errors.Is(err, oncrpc.ErrDisconnected) {
		t.Errorf("a revoked key gave %v", err)
	}
	<-conn.Done()
}

func TestFlushPersistsItsRange(t *testing.T) {
	persisted := make(chan [2]int, 2)
	conn := newRig(t, onSHM, setup{service: echo.Service{Persist: func(offset, length int) error {
		persisted <- [2]int{offset, length}
		return nil
	}}}).dial(none)
	direct, remote := conn.(oncrpc.OneSided), echo.Exposed(do(t, conn, echo.Expose(4*kiB, 8*kiB)))
	must(t, direct.FlushVisible(t.Context(), remote))
	must(t, direct.FlushDurable(t.Context(), remote.Slice(100, 200)))
	if got := <-persisted; got != [2]int{100, 200} || len(persisted) > 0 {
		t.Errorf("persisted %v, and %d more ranges", got, len(persisted))
	}
}

func testSmallPinBudget(t *testing.T, at where) {
	const budget = 2 * miB
	memory := mapped(t, 4*miB)
	r := newRig(t, at, setup{pins: pincache.Options{BudgetBytes: budget}})
	hammer(t, r.dial(none), memory, 8, 4)
	if client, server := r.clientHost.Stats().Pins.PeakBytes, r.serverHost.Stats().Pins.PeakBytes; max(client, server) > budget {
		t.Errorf("the client pinned %d bytes and the server %d", client, server)
	}
}

func testResultsTooLong(t *testing.T, at where) {
	conn := newRig(t, at, setup{}).dial(none)
	for _, bound := range []int{0, 10 * kiB} {
		call := echo.Echo(make([]byte, 20*kiB))
		call.MaxResults = bound
		if _, err := conn.Do(bounded(t), call); !errors.Is(err, oncrpc.ErrBadReply) {
			t.Errorf("with a bound of %d: %v", bound, err)
		}
	}
	do(t, conn, null())
}
