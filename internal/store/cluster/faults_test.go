package cluster_test

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

func objectsOn(h *host) int64 { return h.store.Stats().Extents }

// startsUntouched returns why a host does not start, and fails if its store is written to.
func (w *world) startsUntouched(h *host) error {
	w.stop(h)
	h.medium.Inject(func(op sim.Op, _, _ int64) error {
		if op != sim.Read {
			w.t.Errorf("a %s on a store that was to be refused", op)
		}
		return nil
	})
	defer h.medium.Inject(nil)
	return w.start(h)
}

func TestAnOlderNameServerCausesNoDeletionHoweverLongItRuns(t *testing.T) {
	inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
		w.put("old")
		backup := w.name.medium.Crash(nil)
		w.put("new")
		latest := w.swap(w.name, backup)
		for range 2 { // its records soon outnumber those of the store that it replaced
			ok(t, w.start(w.name))
			for size := range int64(100) {
				ok(t, second(w.file("small").Truncate(size)))
			}
			pass(time.Minute)
			if w.expect(1, cluster.Away); objectsOn(data[0]) != 2 || data[0].data.Health() == nil {
				t.Fatalf("the data server has %d objects of 2, and its health is %v", objectsOn(data[0]), data[0].data.Health())
			}
			refused(t, "a start under the older name server", w.startsUntouched(data[0]), syscall.ESTALE)

			older := w.swap(w.name, latest)
			ok(t, errors.Join(w.start(w.name), w.start(data[0])))
			pass(time.Second)
			w.holds("new")
			latest = w.swap(w.name, older)
		}
		ok(t, latest.Close())
	})
}

func TestAnOlderNameServerThatIsAcceptedReusesNoID(t *testing.T) {
	inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
		w.put("old")
		backup := w.name.medium.Crash(nil)
		for range 3 {
			ok(t, w.start(w.name))
			pass(time.Second)
		}
		w.put("new")
		forgotten := w.source("new").Right.ID
		ok(t, w.swap(w.name, backup).Close())
		data[0].acceptOlder = true
		ok(t, errors.Join(w.start(w.name), w.start(data[0])))
		pass(3 * time.Second)
		if w.holds("old"); objectsOn(data[0]) != 1 {
			t.Errorf("the data server has %d objects, of which one is known", objectsOn(data[0]))
		}
		if w.put("newer"); w.source("newer").Right.ID <= forgotten {
			t.Errorf("the ID %x was granted after %x was deleted", w.source("newer").Right.ID, forgotten)
		}
	})
}

func TestABlankNameServerCausesNoDeletion(t *testing.T) {
	inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
		w.put("f")
		own := w.swap(w.name, w.blank())
		ok(t, w.start(w.name))
		newcomer := w.add() // which gets the same number
		pass(time.Minute)
		if objectsOn(data[0]) != 1 || data[0].data.Health() == nil {
			t.Fatalf("the data server has %d objects, and its health is %v", objectsOn(data[0]), data[0].data.Health())
		}
		refused(t, "joining another cluster", w.startsUntouched(data[0]), syscall.EXDEV)
		w.discard(newcomer)
		ok(t, errors.Join(w.swap(w.name, own).Close(), w.start(w.name), w.start(data[0])))
		pass(time.Second)
		w.holds("f")
	})
}

// expectLost checks that a file can be neither read nor committed.
func (w *world) expectLost(name string) {
	w.t.Helper()
	fs := w.name.fs
	refused(w.t, "a sealed copy", second(fs.Clone(root, fs.Root(), fs.Root(), "snapshot", true)), persist.ErrTorn)
	refused(w.t, "a read", second(w.read(w.file(name), make([]byte, 10), large)), syscall.EIO)
}

func TestADataServerWithAnOldStoreIsRecognised(t *testing.T) {
	inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
		w.put("old")
		backup := data[0].medium.Crash(nil)
		w.put("new")
		latest := w.swap(data[0], backup)
		ok(t, w.start(data[0]))
		pass(time.Second)
		if problem := w.server(1).Problem; !strings.Contains(problem, "without 1 of its objects") || w.damaged.Load() != 1 {
			t.Errorf("the problem is %q, and %d files are damaged", problem, w.damaged.Load())
		}
		w.holds("old")
		w.expectLost("new")

		ok(t, errors.Join(w.swap(data[0], latest).Close(), w.start(data[0])))
		pass(time.Second)
		if w.holds("new"); w.server(1).Problem != "" {
			t.Errorf("with the right store the problem is %q", w.server(1).Problem)
		}
	})
}

func TestAReceiptFromBeforeADataServersRestartIsNotTrusted(t *testing.T) {
	inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
		backup := data[0].medium.Crash(nil)
		ok(t, w.write(w.file("f"), chunk, sync.OnceFunc(func() {
			ok(t, errors.Join(w.swap(data[0], backup).Close(), w.start(data[0])))
			pass(time.Second)
		})))
		w.holds("f")
	})
}

// afterEachFence runs check on the name server as a power cut at each fence of act leaves it, and as act does.
func (w *world) afterEachFence(act, check func()) {
	var images []*sim.Medium
	m := w.name.medium
	m.OnFence(func(int) bool { images = append(images, m.Crash(nil)); return true })
	act()
	m.OnFence(nil)
	check()
	for _, image := range images {
		ok(w.t, errors.Join(w.swap(w.name, image).Close(), w.start(w.name)))
		synctest.Wait()
		check()
	}
}

func TestFilesOfAServerThatIsGivenUpAreMarkedWhereverThePowerIsCut(t *testing.T) {
	inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
		w.put("f")
		w.stop(data[0])
		pass(time.Second)
		retired := 0
		w.afterEachFence(func() { ok(t, w.name.cluster.Retire(1, true)) }, func() {
			if w.server(1).State == cluster.Retired {
				w.expectLost("f")
				retired++
			}
		})
		if retired < 2 {
			t.Error("no cut came between the retirement and the marks")
		}
	})
}

func TestADataServerWithABlankStoreIsRecognised(t *testing.T) {
	for name, cutShort := range map[string]bool{"at once": false, "after the name server's restart": true} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
				w.put("f")
				own := w.swap(data[0], w.blank())
				if cutShort { // as soon as the new server is on record
					data[0].medium.OnFence(func(n int) bool { w.stop(w.name); return true })
				}
				ok(t, w.start(data[0]))
				if data[0].medium.OnFence(nil); cutShort {
					ok(t, w.start(w.name))
				}
				pass(3 * time.Second)
				w.expect(1, cluster.Replaced)
				w.expect(2, cluster.Active)
				w.expectLost("f")

				ok(t, errors.Join(w.swap(data[0], own).Close(), w.start(data[0])))
				pass(3 * time.Second)
				w.expect(2, cluster.Away)
				w.holds("f")
			})
		})
	}
}

func TestDataServersThatTradeAddressesAreNotReplaced(t *testing.T) {
	inWorld(t, 2, func(t *testing.T, w *world, data []*host) {
		w.stop(data[0])
		w.stop(data[1])
		pass(time.Second)
		data[1].address = data[0].address
		ok(t, w.start(data[1]))
		pass(time.Minute)
		w.expect(1, cluster.Away)
		w.expect(2, cluster.Active)
	})
}

func TestARelayedWriteOutlivesTheRetirementOfItsServer(t *testing.T) {
	inWorld(t, 2, func(t *testing.T, w *world, _ []*host) {
		session, err := w.name.store.NewSession(1, nil)
		ok(t, err)
		for sequence := range uint64(8) {
			if sequence == 1 { // the relay still has the server on offer
				ok(t, w.name.cluster.Retire(w.source("f").Server, false))
			}
			ok(t, second(w.file("f").In(persist.Request{Session: session, Sequence: sequence + 1}).Write(chunk)))
		}
		if w.holds("f"); w.name.cluster.Stats().Relay.RedirectedWrites == 0 {
			t.Error("no write went to the retiring server")
		}
	})
}

func TestAReadFollowsAnObjectThatMoves(t *testing.T) {
	for name, read := range map[string]func(*world, persist.File, []byte, int64) (int, error){
		"at a mount": (*world).read,
		"relayed":    func(_ *world, f persist.File, into []byte, offset int64) (int, error) { return f.Read(into, offset) },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
				w.put("f")
				w.add()
				var met atomic.Bool
				w.tamper.Store(new(func(req *oncrpc.Request) {
					if req.Number == uint32(crfsproto.ProcRead) && !met.Swap(true) && w.name.cluster.Retire(1, false) == nil {
						time.Sleep(2 * time.Second)
					}
				}))
				got := make([]byte, len(chunk.Data))
				ok(t, second(read(w, w.file("f"), got, large)))
				if string(got) != string(chunk.Data) || objectsOn(data[0]) != 0 || w.damaged.Load() != 0 {
					t.Errorf("%d objects stayed and %d files are damaged, or the bytes are wrong", objectsOn(data[0]), w.damaged.Load())
				}
			})
		})
	}
}

func TestADataServerWhoseDiskHangsHoldsNoCallForLong(t *testing.T) {
	for name, call := range map[string]func(*world, persist.File) error{
		"read":          func(w *world, f persist.File) error { return second(w.read(f, make([]byte, 10), large)) },
		"write":         func(w *world, f persist.File) error { return w.write(f, chunk, nil) },
		"relayed read":  func(_ *world, f persist.File) error { return second(f.Read(make([]byte, 10), large)) },
		"relayed write": func(_ *world, f persist.File) error { return second(f.Write(chunk)) },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, 1, func(t *testing.T, w *world, data []*host) {
				w.put("f")
				pass(time.Minute)
				file, mended := w.file("f"), make(chan struct{})
				mend := sync.OnceFunc(func() { close(mended) })
				defer mend()
				defer time.AfterFunc(time.Hour, mend).Stop()
				data[0].medium.Inject(func(sim.Op, int64, int64) error { <-mended; return nil })
				for _, limit := range []time.Duration{20 * time.Second, time.Millisecond, time.Millisecond} {
					began := time.Now()
					if err := call(w, file); !vfs.IsAway(err) || time.Since(began) > limit {
						t.Fatalf("the call gave %v after %v; want it deferred within %v", err, time.Since(began), limit)
					}
					pass(time.Minute)
				}
				if problem := w.server(1).Problem; !strings.Contains(problem, "store does not answer") {
					t.Errorf("the server's problem is %q", problem)
				}
				mend()
				pass(time.Minute)
				ok(t, call(w, file))
				if w.holds("f"); w.damaged.Load() > 0 {
					t.Error("the file was called damaged")
				}
			})
		})
	}
}

func TestAVerySlowDataServerIsStillRead(t *testing.T) {
	inWorld(t, 1, func(t *testing.T, w *world, _ []*host) {
		w.put("f")
		w.tamper.Store(new(func(req *oncrpc.Request) {
			if req.Number == uint32(crfsproto.ProcRead) {
				time.Sleep(30 * time.Second)
			}
		}))
		for try := 0; ; try++ {
			if _, err := w.file("f").Read(make([]byte, 10), large); err == nil {
				break
			} else if !vfs.IsAway(err) || try == 3 {
				t.Fatalf("try %d: %v", try, err)
			}
			pass(time.Second)
		}
	})
}
