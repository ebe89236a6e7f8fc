package persist

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

const recordBytes = 9000

// interleave fills most of the store with files that share every zone.
func (b *bench) interleave(paths []string, percent int64) [][]byte {
	records := int(b.store.Stats().CapacityBytes*percent/100) / recordBytes / len(paths)
	var data [][]byte
	for i, path := range paths {
		b.put(path, nil)
		data = append(data, testenv.Bytes(uint64(i), records*recordBytes))
	}
	for offset := 0; offset < records*recordBytes; offset += recordBytes {
		for i, path := range paths {
			ok(b.t, write(b.file(path), data[i][offset:][:recordBytes], int64(offset)))
		}
	}
	return data
}

func TestCompactionKeepsClonesShared(t *testing.T) {
	b := newBench(t, sim.Pmem, 16<<20)
	data := b.interleave([]string{"kept", "gone"}, 70)
	for _, name := range []string{"clone1", "clone2", "clone3"} {
		ok(t, errorOf(b.Clone(root, b.at("kept"), b.Root(), name, false)))
	}
	ok(t, write(b.file("clone2"), []byte("changed"), 100))
	b.rm("gone")
	b = b.reopen()
	if fitted, capacity := b.fill("filler"), b.store.Stats().CapacityBytes; fitted < capacity/2 {
		t.Fatalf("%d of %d bytes fitted beside clones of 35%%", fitted, capacity)
	}
	for _, name := range []string{"kept", "clone1", "clone3"} {
		b.holds(name, data[0])
	}
	b.holds("clone2", slices.Concat(data[0][:100], []byte("changed"), data[0][107:]))
	b.sound()
}

func TestCompactionDoesNotHideDamage(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	data := b.interleave([]string{"bad", "gone", "good"}, 80)
	b.sim().Flip(b.address("bad", 50_000))
	b.rm("gone")
	b.fill("filler")
	if b.store.Stats().CompactedBytes == 0 {
		t.Fatal("nothing was compacted")
	}
	b.holds("good", data[2])
	refused(t, errorOf(readAll(b.file("bad"))), vfs.ErrChecksum)
}

func TestReadersAndWritersGoOnThroughCompaction(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	paths := []string{"a", "b", "c", "d"}
	data := b.interleave(paths, 55)
	var group sync.WaitGroup
	for i, path := range paths {
		f, rng := b.file(path), testenv.Rand(t)
		group.Go(func() {
			got := make([]byte, 100_000)
			for round := range 150 {
				offset := rng.IntN(len(data[i]) - len(got))
				patch := testenv.Bytes(uint64(round), 1+rng.IntN(30_000))
				copy(data[i][offset:], patch)
				if err := errors.Join(write(f, patch, int64(offset)), errorOf(f.Read(got, int64(offset)))); err != nil {
					t.Error(err)
					return
				}
				if string(got) != string(data[i][offset:][:len(got)]) {
					t.Errorf("%s: wrong bytes in round %d", path, round)
				}
			}
		})
	}
	group.Wait()
	if b.store.Stats().CompactedBytes == 0 {
		t.Fatal("nothing was compacted")
	}
	b = b.reopen()
	for i, path := range paths {
		b.holds(path, data[i])
	}
}

// halfEmptyZones returns a store in which the file "kept" has half of every zone.
func halfEmptyZones(t *testing.T) (b *bench, kept []byte) {
	b = newBench(t, sim.Pmem, 8<<20)
	kept = b.interleave([]string{"kept", "gone"}, 70)[0]
	b.rm("gone")
	return b.reopen(), kept
}

// zonesGained runs a round of compaction, and meanwhile once it has begun to copy.
func (b *bench) zonesGained(meanwhile func()) int {
	s := b.store
	spare := func() int {
		ok(b.t, s.Sync())
		s.idle()
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.spareZones(essential, 0)
	}
	before := spare()
	b.beforeFirst(sim.Write, meanwhile)
	defer b.sim().Inject(nil)
	ok(b.t, errorOf(s.compact()))
	return spare() - before
}

func TestCompactionMovesWhatChangesLeaveOfAnExtent(t *testing.T) {
	calm, _ := halfEmptyZones(t)
	b, kept := halfEmptyZones(t)
	f := b.file("kept")
	gained := b.zonesGained(func() {
		for offset := 0; offset < len(kept); offset += recordBytes / 3 {
			ok(t, errorOf(f.Allocate(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(offset), 1)))
			kept[offset] = 0
		}
	})
	if want := calm.zonesGained(func() {}); gained < want || want < 10 {
		t.Errorf("gained %d zones, and %d when nothing changed", gained, want)
	}
	b.holds("kept", kept)
	b = b.reopen()
	b.holds("kept", kept)
	b.sound()
}

func TestCompactionDoesNotSpendItsZonesOnWhatACloneKeeps(t *testing.T) {
	b, kept := halfEmptyZones(t)
	if gained := b.zonesGained(func() { ok(t, errorOf(b.Clone(root, b.at("kept"), b.Root(), "clone", false))) }); gained < -1 {
		t.Errorf("lost %d zones, when one was being moved", -gained)
	}
	if fitted, capacity := b.fill("filler"), b.store.Stats().CapacityBytes; fitted < capacity/2 {
		t.Errorf("%d of %d bytes fitted beside a clone of 35%%", fitted, capacity)
	}
	b.holds("kept", kept)
	b.holds("clone", kept)
	b.sound()
}

func TestCompactionDoesNotSpendItsZonesOnExtentsForManyClones(t *testing.T) {
	b, data := newBench(t, sim.Pmem, 32<<20), make([]byte, 64<<10)
	for _, name := range []string{"cloned", "gaps", "kept", "gone"} {
		b.put(name, nil)
	}
	for i := range int64(16) {
		ok(t, write(b.file("cloned"), data[:50_000], 2*i*50_000))
		ok(t, write(b.file("cloned"), data[:50_000], (2*i+1)*50_000))
		ok(t, write(b.file("gaps"), data[:32<<10], i*32<<10))
	}
	for i := range 1000 {
		ok(t, errorOf(b.In(Request{Unstable: true}).Clone(root, b.at("cloned"), b.Root(), fmt.Sprint(i), false)))
	}
	kept, gone, filler := b.file("kept"), b.file("gone"), b.create("last")
	for at := int64(0); write(kept, data, at) == nil && write(gone, data, at) == nil; {
		at += int64(len(data))
	}
	b.rm("gaps")
	for at := int64(0); write(filler, data, at) == nil; {
		at += int64(len(data))
	}
	b.rm("gone")
	b.fillsTo(80)
}

func TestCompactionGoesOnOnceReadersLetGoOfItsZones(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, data := newBench(t, sim.Pmem, 8<<20), make([]byte, 16<<10)
		b.put("gone", nil)
		kept, filler := b.create("kept"), b.create("filler")
		files := append(slices.Repeat([]File{kept}, 7), b.file("gone"))
		for i := 0; write(files[i%len(files)], data, int64(i*len(data))) == nil; {
			i++
		}
		b.rm("gone")
		b.beforeFirst(sim.Write, func() {
			located, err := kept.Locate(0, 512<<10, 1<<20) // as many zones as are kept back
			ok(t, err)
			time.AfterFunc(readerTimeout/4, located.Release)
		})
		var fitted int64
		for write(filler, data, fitted) == nil {
			fitted += int64(len(data))
		}
		if fitted < 640<<10 {
			t.Errorf("%d bytes fitted where an eighth of the store was freed", fitted)
		}
	})
}

func TestAZoneThatThinsWhileItIsWeighedIsNotCalledDense(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	b.interleave([]string{"kept", "gone"}, 70)
	ok(t, errorOf(b.Clone(root, b.at("kept"), b.Root(), "clone", false))) // so that full zones are weighed
	b.rm("clone")
	victims, err := b.store.chooseVictims()
	ok(t, err)
	b.store.findRefs(victims)
	b.rm("gone")
	worthy, _ := b.store.filterVictims(victims)
	for _, v := range worthy {
		b.store.releaseVictim(v)
	}
	b.store.busy.Done()
	b.fillsTo(90)
}

func TestCompactionDoesNotSpendItsZonesOnWhatDamageKeeps(t *testing.T) {
	b, kept := halfEmptyZones(t)
	for offset := 0; offset < len(kept); offset += 3 * recordBytes {
		b.sim().Flip(b.address("kept", int64(offset)))
	}
	if gained := b.zonesGained(func() {}); gained < 0 {
		t.Errorf("lost %d zones", -gained)
	}
}
