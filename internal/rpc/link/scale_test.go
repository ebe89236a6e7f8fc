package link_test

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/rpcrdma"
)

func TestManyConnectionsOnSHM(t *testing.T) {
	testManyConnections(t, onSHM, testenv.Number(t, "CRFS_CONNECTIONS", 1000))
}

// Every connection has a burst, then nine in ten fall idle and the rest go on.
func testManyConnections(t *testing.T, at where, count int) {
	const share, stagingBytes = 2 * 12 * kiB, 8 * miB
	memory := mapped(t, count*share)
	r := newRig(t, at, setup{
		service: echo.Service{Memory: mapped(t, count*share)},
		limits:  oncrpc.Limits{Connections: count, StagingBytes: stagingBytes, Patience: timeout},
		rdma:    rpcrdma.ListenOptions{SpareReceives: count / 4, FastBuffers: count / 10},
	})
	conns, ctx := make([]oncrpc.Monitored, count), bounded(t)
	for i := range conns {
		conns[i] = r.dial(rpcrdma.DialOptions{Credits: 8, RestAfter: 50 * time.Millisecond})
	}
	burst := func(conns []oncrpc.Monitored) {
		var running sync.WaitGroup
		for i := range 2 * len(conns) {
			at := i * share / 2
			running.Go(func() { roundTrip(ctx, t, conns[i/2], at, memory[at:][:share/2], uint64(i), echo.Staged) })
		}
		running.Wait()
	}
	burst(conns)
	busy := conns[:count/10]
	burst(busy)
	eventually(t, "the idle have given everything back", func() bool {
		s := r.listener.Stats()
		return s.Promised == int64(count) && s.FastBuffersLent == 0
	})
	fastBefore := r.meter.Traffic().FastCalls
	burst(busy)
	if r.meter.Traffic().FastCalls == fastBefore {
		t.Error("the busy connections got no fast buffer")
	}
	s, staged := r.listener.Stats(), r.resources.Stats().StagingPeakBytes
	if s.PeakPromised > s.Receives || s.PeakPromised <= int64(count) || staged > stagingBytes || r.overruns() > 0 {
		t.Errorf("%+v, %d bytes staged, %d overruns", s, staged, r.overruns())
	}
	for i, conn := range conns {
		if err := conn.Err(); err != nil {
			t.Fatalf("connection %d: %v", i, err)
		}
	}
}

// wakeUps grows as goroutines are scheduled: the runtime times one in eight.
func wakeUps() (count uint64) {
	sample := []metrics.Sample{{Name: "/sched/latencies:seconds"}}
	metrics.Read(sample)
	for _, n := range sample[0].Value.Float64Histogram().Counts {
		count += n
	}
	return count
}

func TestIdleLinksNeverWake(t *testing.T) {
	for _, at := range []where{onTCP, onSHM} {
		r := newRig(t, at, setup{})
		for range 8 {
			l := r.connect(link.Options{StallTimeout: 400 * time.Millisecond, DialOptions: link.DialOptions{RDMA: rpcrdma.DialOptions{RestAfter: 5 * time.Millisecond}}}.WithProbeTimeout(timeout))
			roundTrip(bounded(t), t, l, 0, make([]byte, 20*kiB), 1, echo.Staged)
		}
	}
	runtime.GC()
	eventually(t, "nothing runs for a while", func() bool {
		before := wakeUps()
		time.Sleep(500 * time.Millisecond)
		return wakeUps()-before <= 1 // this goroutine's own
	})
}

func BenchmarkWrite(b *testing.B) {
	for name, at := range map[string]where{"tcp": onTCP, "shm": onSHM} {
		for size, sizeBytes := range map[string]int{"4KiB": 4 * kiB, "2MiB": 2 * miB} {
			b.Run(name+"/"+size, func(b *testing.B) {
				call := echo.Write(0, mapped(b, sizeBytes), echo.InPlace)
				l := newRig(b, at, setup{}).connect(link.Options{})
				b.SetBytes(int64(sizeBytes))
				b.ReportAllocs()
				for b.Loop() {
					if _, err := l.Do(b.Context(), call); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
