package persist

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// The crash tests use the smallest journal, so that it wraps and metadata snapshots are many.
const (
	crashStoreBytes = 3 << 20
	crashSteps      = 400
)

// crasher cuts the power at every fence of a workload, after every call, and
// between the steps of seals and clones, where it makes other calls too. It needs
// a simulated clock: a record of background compaction would pass for a call's.
type crasher struct {
	*workload
	omit     string // the function whose fences do nothing
	promised []string
	states   int

	mu     sync.Mutex
	tears  *rand.Rand
	images []*sim.Medium
}

func newCrasher(t *testing.T, kind sim.Flavour, seed uint64, omit string) *crasher {
	b := formatBench(t, newSim(t, kind, crashStoreBytes), FormatOptions{JournalBytes: minJournalBytes})
	c := &crasher{workload: newWorkload(b, seed), omit: omit, tears: rand.New(rand.NewPCG(seed, 1))}
	c.promised = []string{c.observe()}
	b.sim().OnFence(func(int) bool {
		c.cut(b.sim(), 2)
		return omit == "" || !strings.Contains(fencer(), omit)
	})
	b.store.stepItems, b.store.betweenSteps = 2, func() {
		if walksATree() {
			c.interrupt()
			c.promised = append(c.promised, c.observe())
			c.cut(b.sim(), 1)
		}
	}
	return c
}

// walksATree tells the steps of a seal or a clone from those of background work.
func walksATree() bool { return bytes.Contains(debug.Stack(), []byte("(*walk).advance")) }

// fencer returns the function of the store that is calling Fence.
func fencer() string {
	callers := make([]uintptr, 16)
	frames := runtime.CallersFrames(callers[:runtime.Callers(3, callers)])
	for {
		if frame, more := frames.Next(); !more || strings.Contains(frame.Function, "/persist.") || strings.Contains(frame.Function, "/journal.") {
			return frame.Function
		}
	}
}

func (c *crasher) cut(m *sim.Medium, times int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for range times {
		c.images = append(c.images, m.Crash(c.tears))
	}
}

func (c *crasher) nextImage() (image *sim.Medium) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.images) - 1; last >= 0 {
		image, c.images = c.images[last], c.images[:last]
	}
	return image
}

// run returns the first promise that a crash broke.
func (c *crasher) run(steps int) error {
	defer func() {
		c.sim().OnFence(nil)
		_ = c.store.Close() // what matters has been checked
		_ = c.medium.Close()
		for image := c.nextImage(); image != nil; image = c.nextImage() {
			_ = image.Close()
		}
	}()
	for step := range steps {
		durable := c.step()
		if err := c.store.audit(); err != nil {
			return fmt.Errorf("after step %d: %w", step, err)
		}
		// A crash within a call leaves it done or not done. After unstable calls
		// it leaves the store as it was after any of them.
		c.promised = append(c.promised, c.observe())
		for image := c.nextImage(); image != nil; image = c.nextImage() {
			if err := c.recover(image); err != nil {
				return fmt.Errorf("crash within step %d: %w", step, err)
			}
		}
		if durable {
			c.promised = c.promised[len(c.promised)-1:]
			if err := c.recover(c.sim().Crash(nil)); err != nil {
				return fmt.Errorf("crash after step %d: %w", step, err)
			}
		}
	}
	return nil
}

func (c *crasher) recover(image *sim.Medium) (err error) {
	defer func() { err = errors.Join(err, image.Close()) }()
	c.states++
	if report, err := Check(image, false); err != nil || len(report.Damage) > 0 {
		return cmp.Or(err, fmt.Errorf("damage: %v", report.Damage))
	}
	if c.states%32 == 0 { // crash during this recovery too
		image.OnFence(func(int) bool { c.cut(image, 1); return true })
	}
	store, err := Open(image, Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	store.SetHooks(c.hooks())
	found, err := describeStore(store, nil)
	if err == nil && !slices.Contains(c.promised, found) {
		err = fmt.Errorf("recovered\n%s\nbut last promised\n%s", found, c.promised[len(c.promised)-1])
	}
	return err
}

func TestCrashAtEveryFence(t *testing.T) {
	t.Parallel()
	want, firstSeed := testenv.Number(t, "CRFS_CRASH_STATES", 10_000), uint64(testenv.Number(t, "CRFS_SEED", 1))
	var seeds, states atomic.Int64
	var mu sync.Mutex
	done := map[string]int{}
	t.Run("workers", func(t *testing.T) {
		for range runtime.GOMAXPROCS(0) {
			t.Run("", func(t *testing.T) {
				t.Parallel()
				for states.Load() < int64(want) && !t.Failed() {
					seed := firstSeed + uint64(seeds.Add(1)) - 1
					t.Run(fmt.Sprint("CRFS_SEED=", seed), func(t *testing.T) {
						synctest.Test(t, func(t *testing.T) {
							c := newCrasher(t, []sim.Flavour{sim.Disk, sim.Pmem}[seed%2], seed, "")
							ok(t, c.run(crashSteps))
							states.Add(int64(c.states))
							mu.Lock()
							defer mu.Unlock()
							for kind, count := range c.done {
								done[kind] += count
							}
							done["snapshot"] += int(c.store.counters.Snapshots)
							done["journal wrap"] += int(c.store.journal.Head() / minJournalBytes)
						})
					})
				}
			})
		}
	})
	t.Logf("%d crash states from %d seeds; calls that succeeded: %v", states.Load(), seeds.Load(), done)
	kinds := []string{"snapshot", "journal wrap", "change between steps", "change deferred"}
	for _, c := range calls {
		kinds = append(kinds, c.kind)
	}
	for _, kind := range kinds {
		if done[kind] == 0 && want >= 10_000 {
			t.Errorf("no workload had a %s", kind)
		}
	}
}

func TestCrashTestMissesNoFence(t *testing.T) {
	t.Parallel()
	for purpose, function := range map[string]string{
		"data before its record":          "Export.publish",
		"unstable data before its record": "(*Journal).writePending",
		"record before the answer":        "(*Journal).writeFrame",
		"moved data before its record":    "(*Store).evacuate",
		"snapshot before the superblock":  "(*Store).writeMetaSnapshot",
		"one superblock before the other": "writeSuperblocks",
	} {
		t.Run(purpose, func(t *testing.T) {
			kind := sim.Disk
			if function == "Export.publish" { // on a disk the journal fences the data
				kind = sim.Pmem
			}
			synctest.Test(t, func(t *testing.T) {
				for seed := range uint64(8) {
					if err := newCrasher(t, kind, seed, function).run(crashSteps); err != nil {
						t.Logf("caught with seed %d: %.100s", seed, err)
						return
					}
				}
				t.Errorf("no crash lost anything without the fence in %s", function)
			})
		})
	}
}

// New bytes and their record share a fence, so a crash can keep either without the other.
func TestAWriteToADiskTakesOneFence(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, sim.Disk, 8<<20)
		file, data, rng := b.create("f"), testenv.Bytes(1, 12_000), testenv.Rand(t)
		write := func(first, end int) (fences int) {
			before := b.sim().Fences()
			_, err := file.Write(vfs.NewBatch(data[first:end], int64(first)))
			ok(t, err)
			return b.sim().Fences() - before
		}
		write(0, 4000)
		var images []*sim.Medium
		b.sim().OnFence(func(int) bool {
			for range 100 {
				images = append(images, b.sim().Crash(rng))
			}
			return true
		})
		appending := write(4000, len(data))
		b.sim().OnFence(nil)
		if overwriting := write(0, 100); appending != 1 || overwriting != 2 {
			t.Errorf("new bytes took %d fences, and an overwrite %d", appending, overwriting)
		}

		keptRecordOnly := 0
		for _, image := range images {
			last, err := LastRecord(image)
			ok(t, err)
			r, err := recoverStore(image, nil)
			ok(t, err)
			if r.journal.Last() < last {
				keptRecordOnly++
			}
			after := openBench(t, image, Options{})
			entry, err := after.resolve("f")
			ok(t, err)
			if size := entry.Attr.Size; size != 4000 && size != int64(len(data)) {
				t.Fatalf("the file has %d bytes", size)
			}
			after.holds("f", data[:entry.Attr.Size])
			after.reopen().sound()
		}
		if keptRecordOnly == 0 {
			t.Error("no crash kept the record without its data")
		}
	})
}

// A killed process leaves a record that can be read but is not durable. The next
// one answers for it, so must first make it durable. The clock is simulated, so
// that no tick moves the mark past that record.
func TestPowerCutAfterAKill(t *testing.T) {
	t.Parallel()
	eachFlavour(t, func(t *testing.T, kind sim.Flavour) {
		synctest.Test(t, func(t *testing.T) {
			b := newBench(t, kind, 8<<20)
			b.sim().OnFence(func(int) bool { return !strings.Contains(fencer(), "journal") })
			b.mkdir("unfenced")
			b.store.quiesce()

			var images []*sim.Medium
			rng := testenv.Rand(t)
			b.sim().OnFence(func(int) bool {
				for range 50 {
					images = append(images, b.sim().Crash(rng))
				}
				return true
			})
			again := openBench(t, b.medium, Options{})
			ok(t, again.store.Close())
			b.sim().OnFence(nil)
			for i, image := range images {
				after := openBench(t, image, Options{})
				if _, err := after.resolve("unfenced"); err != nil && i >= 50 {
					t.Fatalf("crash %d: %v", i, err)
				}
				after.sound()
				ok(t, image.Close())
			}
		})
	})
}

// Writers, metadata snapshots and compaction run at once here, as the seeded workloads' do not.
func TestCrashUnderConcurrentWriters(t *testing.T) {
	eachFlavour(t, func(t *testing.T, kind sim.Flavour) {
		const writers, rounds, recordBytes, records = 4, 150, 20_000, 16
		b := formatBench(t, newSim(t, kind, 4<<20), FormatOptions{JournalBytes: minJournalBytes})
		record := func(writer, round int) []byte { return testenv.Bytes(uint64(writer*rounds+round), recordBytes) }
		var acknowledged [writers]atomic.Int64
		var group sync.WaitGroup
		type crash struct {
			image *sim.Medium
			acked [writers]int
		}
		crashes := make(chan crash, rounds)
		for writer := range writers { // all before the first crash
			b.create(fmt.Sprint(writer))
		}
		for writer := range writers {
			f := b.file(fmt.Sprint(writer))
			group.Go(func() {
				rng := rand.New(rand.NewPCG(uint64(writer), 0))
				for round := range rounds {
					if err := write(f, record(writer, round), int64(round%records*recordBytes)); err != nil {
						t.Error(err)
						return
					}
					if acknowledged[writer].Add(1); round%30 == 29 {
						var c crash
						for i := range c.acked {
							c.acked[i] = int(acknowledged[i].Load())
						}
						c.image = b.sim().Crash(rng)
						crashes <- c
					}
				}
			})
		}
		group.Wait()
		close(crashes)
		for c := range crashes {
			after := openBench(t, c.image, Options{})
			for writer, acked := range c.acked {
				data, err := readAll(after.file(fmt.Sprint(writer)))
				ok(t, err)
				for round := max(0, acked-records); round < acked; round++ {
					got, found := vfs.Sum(data[round%records*recordBytes:][:recordBytes]), false
					for later := round; later < rounds && !found; later += records {
						found = got == vfs.Sum(record(writer, later))
					}
					if !found {
						t.Fatalf("writer %d lost round %d", writer, round)
					}
				}
			}
			after.sound()
			ok(t, c.image.Close())
		}
	})
}

func TestCrashWhileFormatting(t *testing.T) {
	b := newBench(t, sim.Disk, 4<<20)
	b.put("old", []byte("data"))
	ok(t, b.store.Close())
	rng := testenv.Rand(t)
	b.sim().OnFence(func(int) bool {
		for range 20 {
			image := b.sim().Crash(rng)
			if info, err := Inspect(image); err == nil && info.UUID != b.store.Info().UUID && info.Files > 0 {
				t.Errorf("the new store has %d files of the old", info.Files)
			}
			ok(t, Format(image, FormatOptions{Force: true}))
			ok(t, image.Close())
		}
		return true
	})
	ok(t, Format(b.medium, FormatOptions{Force: true}))
}
