package persist

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// fill appends to a new file until not even two bytes fit, and returns its size.
func (b *bench) fill(path string) (size int64) {
	b.t.Helper()
	f := b.create(path)
	for _, length := range []int{1 << 20, 47_008, 4096, 2} {
		for data := make([]byte, length); ; size += int64(length) {
			if err := write(f, data, size); err != nil {
				refused(b.t, err, syscall.ENOSPC)
				break
			}
		}
	}
	ok(b.t, f.Close(vfs.Complete))
	return size
}

func (b *bench) fillsTo(percent int64) {
	b.t.Helper()
	if free, got := b.store.Stats().FreeBytes, b.fill("filler"); got < free*percent/100 {
		b.t.Fatalf("%d bytes were said to be free, and %d fitted", free, got)
	}
	b.rm("filler")
}

func TestFullStoreCanBeEmptied(t *testing.T) {
	eachFlavour(t, func(t *testing.T, kind sim.Flavour) {
		b := newBench(t, kind, 8<<20)
		empty := b.store.Stats().FreeBytes
		b.put("older", fileData(1))
		b.fill("large")
		b.Export = b.In(Request{Unstable: true})
		names := 0
		for ; ; names++ {
			if _, err := b.Make(root, b.Root(), fmt.Sprint(names), vfs.Spec{Mode: syscall.S_IFREG}); err != nil {
				refused(t, err, syscall.ENOSPC)
				break
			}
		}
		b = b.reopen()
		b.store.snapshotNow()
		b.holds("older", fileData(1))

		// All that it takes to mount the store and tidy it still works.
		session, err := b.store.NewSession(64, nil)
		ok(t, err)
		ok(t, b.SetNote(b.at("large"), "drained", []byte("yes")))
		ok(t, b.Rename(root, b.Root(), "large", b.Root(), "set aside", vfs.Replace))
		f, _, err := b.In(Request{Session: session, OpenID: 1}).Open(root, b.at("set aside"), vfs.Write)
		ok(t, err)
		ok(t, errorOf(f.Truncate(1)))
		ok(t, b.store.EndSession(session, vfs.Complete))
		for name := range names {
			b.rm(fmt.Sprint(name))
		}
		b.rm("set aside")
		b.rm("older")
		equal(t, "free bytes", b.store.Stats().FreeBytes, empty)
		b.fillsTo(95)
		b.sound()
	})
}

func TestRotationStrandsNoSpace(t *testing.T) {
	t.Parallel()
	eachFlavour(t, func(t *testing.T, kind sim.Flavour) {
		b, rng := newBench(t, kind, 8<<20), testenv.Rand(t)
		data := testenv.Bytes(1, int(b.store.Stats().CapacityBytes*3/10))
		log, logged := b.create("log"), []byte{}
		for round := range testenv.Number(t, "CRFS_ROTATIONS", 30) {
			f, length := b.create(fmt.Sprint(round)), 10_000<<rng.IntN(7)
			for offset := 0; offset < len(data); offset += length {
				ok(t, write(f, data[offset:min(len(data), offset+length)], int64(offset)))
				if rng.IntN(8) == 0 && len(logged) < 64<<10 { // long-lived bytes in every zone
					ok(t, write(log, data[:20], int64(len(logged))))
					logged = append(logged, data[:20]...)
				}
			}
			ok(t, f.Close(vfs.Complete))
			if round > 1 {
				b.holds(fmt.Sprint(round-2), data)
				b.rm(fmt.Sprint(round - 2))
			}
			if round%8 == 7 {
				b = b.reopen()
				log = b.file("log")
			}
		}
		b.holds("log", logged)
		b.fillsTo(80)
		b.sound()
	})
}

func TestAWriteWaitsBrieflyForSpaceThatOnlyAReaderKeeps(t *testing.T) {
	for reading, want := range map[time.Duration]error{readerTimeout / 2: nil, time.Hour: syscall.ENOSPC} {
		synctest.Test(t, func(t *testing.T) {
			b, data := newBench(t, sim.Pmem, 8<<20), make([]byte, 1<<20)
			b.put("old", data)
			old, f := b.file("old"), b.create("new")
			b.fill("filler")
			b.beforeFirst(sim.Read, func() { time.Sleep(reading) })
			read := make(chan error)
			go func() { read <- errorOf(old.Read(data, 0)) }()
			synctest.Wait()
			ok(t, errorOf(old.Allocate(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(len(data)))))
			began := time.Now()
			for range 3 {
				if err := write(f, make([]byte, 256<<10), 0); !errors.Is(err, want) {
					t.Errorf("beside a read of %v, the write gave %v, want %v", reading, err, want)
				}
			}
			if waited := time.Since(began); waited > readerTimeout {
				t.Errorf("the writes waited %v on the simulated clock", waited)
			}
			ok(t, <-read)
		})
	}
}

// Two free zones that are apart hold the bytes of this write, but not its runs.
func TestWriteThatAlmostFitsIsRefused(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	zoneBytes, f := int(b.store.zones.ZoneBytes()), b.create("file")
	var spaces []*Space
	for space, err := b.store.Reserve(zoneBytes); err == nil; space, err = b.store.Reserve(zoneBytes) {
		spaces = append(spaces, space)
	}
	b.store.mu.Lock()
	kept := b.store.zones.FreeCount()
	for range kept {
		b.store.zones.TakeZone()
	}
	b.store.mu.Unlock()
	for i := range kept + 2 {
		spaces[2*i].Release()
	}
	batch := vfs.Batch{Data: make([]byte, 5*47_008)}
	for i := range int64(5) {
		batch.Runs = append(batch.Runs, vfs.Run{Offset: i * 47_008, Length: 47_008, Sum: vfs.Sum(batch.Data[:47_008])})
	}
	refused(t, errorOf(f.Write(batch)), syscall.ENOSPC)
	ok(t, errorOf(f.Write(vfs.Batch{Runs: batch.Runs[:4], Data: batch.Data[:4*47_008]})))
	b.holds("file", batch.Data[:4*47_008])
}

// The store is kept on the edge of full, where a write may find room for its
// data and none for its extents. Every call must end, and lose nothing.
func TestLifeOnAFullStore(t *testing.T) {
	t.Parallel()
	eachFlavour(t, func(t *testing.T, kind sim.Flavour) {
		b, rng := newBench(t, kind, 4<<20), testenv.Rand(t)
		empty, data, sizes := b.store.Stats().FreeBytes, testenv.Bytes(1, 4<<20), map[string]int{}
		for range testenv.Number(t, "CRFS_ROTATIONS", 30) * 10 {
			name := fmt.Sprint(rng.IntN(12))
			if _, exists := sizes[name]; !exists {
				if _, err := b.Make(root, b.Root(), name, vfs.Spec{Mode: syscall.S_IFREG}); err != nil {
					refused(t, err, syscall.ENOSPC)
					continue
				}
				sizes[name] = 0
			}
			offset, runBytes := sizes[name], 1<<(8+rng.IntN(9))
			batch := vfs.Batch{Data: data[offset:][:runBytes*(1+rng.IntN(min(200, 256<<10/runBytes)))]}
			for part := range slices.Chunk(batch.Data, runBytes) {
				batch.Runs = append(batch.Runs, vfs.Run{Offset: int64(offset), Length: uint32(runBytes), Sum: vfs.Sum(part)})
				offset += runBytes
			}
			if _, err := b.file(name).Write(batch); err == nil {
				sizes[name] = offset
			} else if refused(t, err, syscall.ENOSPC); rng.IntN(3) == 0 {
				b.holds(name, data[:sizes[name]])
				b.rm(name)
				delete(sizes, name)
			}
		}
		b = b.reopen()
		for name, size := range sizes {
			b.holds(name, data[:size])
			b.rm(name)
		}
		equal(t, "free bytes", b.store.Stats().FreeBytes, empty)
		b.fillsTo(85)
		b.sound()
	})
}

func TestMetadataBudget(t *testing.T) {
	b := newBench(t, sim.Pmem, 32<<20)
	ok(t, b.store.Close())
	b = openBench(t, b.medium, Options{MetadataBytes: 64 << 10})
	before := b.store.Stats().MetadataBytes
	f := b.create("scattered")
	var err error
	for offset := int64(0); err == nil; offset += 2 {
		err = write(f, []byte{1}, offset)
	}
	refused(t, err, syscall.ENOSPC)
	refused(t, errorOf(b.Make(root, b.Root(), "dir", vfs.Spec{Mode: syscall.S_IFDIR})), syscall.ENOSPC)
	if used := b.store.Stats().MetadataBytes; used > 64<<10 || used < 60<<10 {
		t.Fatalf("refused with %d bytes of metadata", used)
	}
	equal(t, "metadata full", b.store.Stats().MetadataFull, true)
	ok(t, f.Close(vfs.Complete))
	b.rm("scattered")
	equal(t, "metadata bytes", b.store.Stats().MetadataBytes, before)
	equal(t, "metadata full", b.store.Stats().MetadataFull, false)
	b.put("file", []byte("data"))
}

func TestQuota(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	b.SetQuota(100_000)
	b.put("file", make([]byte, 100_000))
	ok(t, write(b.file("file"), make([]byte, 50_000), 10))
	refused(t, write(b.file("file"), []byte{1}, 100_000), syscall.EDQUOT)
	refused(t, errorOf(b.file("file").Allocate(0, 0, 100_001)), syscall.EDQUOT)
	refused(t, errorOf(b.Clone(root, b.at("file"), b.Root(), "copy", false)), syscall.EDQUOT)
	usage, err := b.StatFS(root)
	ok(t, err)
	equal(t, "usage", [2]uint64{usage.TotalBytes, usage.FreeBytes}, [2]uint64{100_000, 0})

	other := *b
	other.Export, err = b.store.Export("other")
	ok(t, err)
	other.put("file", make([]byte, 200_000))
	b.rm("file")
	b.put("again", make([]byte, 100_000))
}

func TestPreallocationChecksForRoom(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	f, free := b.create("file"), b.store.Stats().FreeBytes
	refused(t, errorOf(f.Allocate(0, 0, free+1)), syscall.ENOSPC)
	attr, err := f.Allocate(0, 0, free)
	ok(t, err)
	equal(t, "size", attr.Size, free)
}

func TestFullHookDecidesBetweenWaitingAndFailing(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	f := b.create("file")
	b.fill("filler")
	session, err := b.store.NewSession(1, nil)
	ok(t, err)
	f = f.In(Request{Session: session, Sequence: 1})
	data := make([]byte, 500_000)

	b.store.SetHooks(Hooks{Full: func(Export, int64, bool) bool { return true }})
	refused(t, write(f, data, 0), vfs.ErrLater)
	b.store.SetHooks(Hooks{Full: func(e Export, wantBytes int64, _ bool) bool {
		equal(t, "bytes wanted", wantBytes, 500_000)
		return e.Unlink(root, e.Root(), "filler") == nil
	}})
	ok(t, write(f, data, 0)) // with the same sequence
	b.store.SetHooks(Hooks{})
	b.fill("filler")
	ok(t, write(f, data, 0)) // a duplicate needs no room
	refused(t, write(f.In(Request{Sequence: 2, Session: session}), data, 0), syscall.ENOSPC)
}

// The zones of the old metadata snapshot are about to be free, unless there is a crash.
func TestCrashInASnapshotLeavesRoomForTheNext(t *testing.T) {
	b := newBench(t, sim.Pmem, 16<<20)
	b.put("seed", nil)
	ok(t, b.SetXattr(root, b.at("seed"), "user.long", make([]byte, 60_000), 0))
	grow := func(name int) error { return errorOf(b.Clone(root, b.at("seed"), b.Root(), fmt.Sprint(name), false)) }
	spare := func() int {
		b.store.mu.Lock()
		defer b.store.mu.Unlock()
		return b.store.spareZones(ordinary, 128<<10)
	}
	const copies = 60
	for name := range copies {
		ok(t, grow(name))
	}
	b.store.snapshotNow()
	for name := range copies {
		b.rm(fmt.Sprint(name))
	}

	reached, resume := b.pause(sim.Write, "metaSnapshotWriter")
	defer resume()
	b.store.mu.Lock()
	b.store.startMetaSnapshot()
	b.store.mu.Unlock()
	<-reached
	f := b.create("filler")
	for offset := int64(0); spare() > 0; offset += minZoneBytes {
		ok(t, write(f, make([]byte, minZoneBytes), offset))
	}
	for name := 0; spare() >= 0; name++ {
		ok(t, grow(name))
	}
	image := b.sim().Crash(nil)
	resume()

	after := openBench(t, image, Options{})
	after.store.snapshotNow()
	after.rm("filler")
	after.sound()
	ok(t, image.Close())
}
