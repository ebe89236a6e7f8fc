package persist

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// address returns where a byte of a file is stored.
func (b *bench) address(path string, offset int64) int64 {
	n := b.file(path).open.inode
	b.store.mu.Lock()
	defer b.store.mu.Unlock()
	at, _ := n.extents.Floor(offset)
	return at.Value.used().Offset + offset - at.Key
}

func damagedPaths(report Report) (paths []string) {
	for _, d := range report.Damage {
		if d.Path != "" {
			paths = append(paths, d.Path)
		}
	}
	return paths
}

// repair checks, repairs and reopens a closed store.
func (b *bench) repair() (*bench, Report) {
	b.t.Helper()
	found, err := Check(b.medium, false)
	ok(b.t, err)
	report, err := Check(b.medium, true)
	ok(b.t, err)
	if found.Repaired || !report.Repaired || !slices.Equal(found.Damage, report.Damage) {
		b.t.Fatalf("the check found %+v and the repair %+v", found, report)
	}
	b.sound()
	return openBench(b.t, b.medium, Options{}), report
}

func TestDamagedSuperblockFallsBackToItsTwin(t *testing.T) {
	for _, offset := range superblockOffsets {
		for _, within := range []int64{0, 8, 200} { // the magic, the version, the padding
			b := newBench(t, sim.Disk, 8<<20)
			b.put("file", []byte("data"))
			b.store.snapshotNow()
			ok(t, b.store.Close())
			b.sim().Flip(offset + within)
			report, err := Check(b.medium, false)
			ok(t, err)
			equal(t, "notes", len(report.Notes), 1)

			b = openBench(t, b.medium, Options{})
			b.holds("file", []byte("data"))
			ok(t, b.store.Close())
			b.sim().Flip(superblockOffsets[0] + superblockOffsets[1] - offset + 200)
			b.reopen().holds("file", []byte("data")) // so the first was restored
		}
	}
	b := newBench(t, sim.Disk, 8<<20)
	ok(t, b.store.Close())
	b.sim().Flip(superblockOffsets[0] + 200)
	b.sim().Flip(superblockOffsets[1] + 200)
	refusedUntouched(t, b.sim(), ErrDamaged)
}

func fileData(i int) []byte { return testenv.Bytes(uint64(i), 3000+i) }

// Whichever record is lost, the store says so, and after a repair no file that
// is still in its place has other bytes than were written.
func TestJournalDamageIsNeverTakenForItsEnd(t *testing.T) {
	const files = 6
	b := newBench(t, sim.Disk, 8<<20)
	session, err := b.store.NewSession(1, nil)
	ok(t, err)
	b.Export = b.In(Request{Session: session})
	first := b.store.journal.Head()
	b.mkdir("dir")
	for i := range files {
		f := b.create(fmt.Sprint("dir/", i))
		ok(t, write(f, fileData(i)[:1000], 0))
		ok(t, write(f, fileData(i)[1000:], 1000))
		ok(t, f.Close(vfs.Complete))
	}
	b.store.quiesce()
	unmarked, end := b.sim().Crash(nil), b.store.journal.Head()
	defer func() { ok(t, unmarked.Close()) }()
	ok(t, b.store.super.ring(unmarked).WriteMark(0))
	ok(t, unmarked.Fence())
	ok(t, b.store.journal.SyncMark())

	for position := first; position < end; position += blockBytes {
		if position < end-blockBytes { // later frames give it away, with no help from the mark
			image := unmarked.Crash(nil)
			image.Flip(journalStart + position + 40)
			refused(t, errorOf(Open(image, Options{})), ErrDamaged)
			ok(t, image.Close())
		}
		image := b.sim().Crash(nil)
		image.Flip(journalStart + position + 40)
		refused(t, errorOf(Open(image, Options{})), ErrDamaged)
		after, report := (&bench{t: t, medium: image, store: b.store}).repair()
		dir := "dir/"
		if position == first {
			dir = "lost+found/#"
		}
		whole := 0
		for i := range files {
			path := fmt.Sprint(dir, i+3*int(bit(position == first)))
			if _, err := after.resolve(path); err == nil {
				after.holds(path, fileData(i))
				whole++
			}
		}
		if whole < files-1 {
			t.Fatalf("damage at %d left %d files whole: %v", position, whole, report.Damage)
		}
		after.put("new", []byte("data"))
		after.sound()
		ok(t, image.Close())
	}
}

func TestErasedEndOfTheJournalIsDamage(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	b.put("kept", []byte("data"))
	b.put("suspect", []byte("the last file written may have had more"))
	from := b.store.journal.Head()
	b.put("lost", []byte("data"))
	ok(t, b.store.Close())
	overwrite(t, b.medium, make([]byte, b.store.journal.Head()-from), journalStart+from)
	refused(t, errorOf(Open(b.medium, Options{})), ErrDamaged)
	after, report := b.repair()
	equal(t, "damaged", fmt.Sprint(damagedPaths(report)), "[/suspect]")
	after.holds("kept", []byte("data"))
}

func TestFlippedDataIsRefusedNamedAndSetAside(t *testing.T) {
	eachFlavour(t, func(t *testing.T, kind sim.Flavour) {
		b := newBench(t, kind, 8<<20)
		data := testenv.Bytes(1, 200_000)
		for _, dir := range []string{"older", "newer"} {
			b.mkdir(dir)
			b.put(dir+"/a", data)
			b.put(dir+"/b", data)
			ok(t, errorOf(b.Seal(root, b.at(dir))))
		}
		handle := b.at("newer/a")
		ok(t, errorOf(b.Link(root, handle, b.Root(), "link")))
		b.sim().Flip(b.address("newer/a", 70_000))

		f := b.file("newer/a")
		for _, r := range []Range{span(0, 200_000), span(70_000, 1), span(131_000, 10)} {
			_, err := f.Read(make([]byte, r.Length), r.Offset)
			equal(t, "errno", vfs.Errno(err), syscall.EIO)
		}
		ok(t, errorOf(f.Read(make([]byte, 65_536), 0)))
		equal(t, "checksum errors", b.store.Stats().ChecksumErrors, 3)

		ok(t, b.store.Close())
		after, report := b.repair()
		equal(t, "damaged", fmt.Sprint(damagedPaths(report)), "[/link /newer/a]")
		refused(t, errorOf(after.resolve("newer/a")), syscall.ENOENT)
		refused(t, errorOf(after.GetAttr(root, handle)), syscall.ESTALE)
		after.holds("newer/b", data)
		after.holds("older/a", data)
		clear(data[65_536:131_072])
		after.holds(fmt.Sprintf("lost+found/#%d-a", f.open.inode.ino), data)
		if seals := after.Seals(); len(seals) != 1 || seals[0].Dir != after.at("older") {
			t.Fatalf("seals after the repair: %v", seals)
		}
	})
}

func TestDamagedSnapshotLosesOnlyItsBlock(t *testing.T) {
	t.Parallel()
	const files = 6000
	b := formatBench(t, newSim(t, sim.Pmem, 32<<20), FormatOptions{})
	b.Export = b.In(Request{Unstable: true})
	b.mkdir("dir")
	for i := range files {
		b.put(fmt.Sprint("dir/", i), fmt.Append(nil, i))
	}
	ok(t, errorOf(b.Seal(root, b.at("dir"))))
	b.store.snapshotNow()
	ok(t, b.store.Close())
	if len(b.store.metaSnapshotZones) < 4 {
		t.Fatalf("the snapshot has only %d zones", len(b.store.metaSnapshotZones))
	}
	for i, zone := range b.store.metaSnapshotZones {
		image := b.sim().Crash(nil)
		image.Flip(zone.Offset + 100)
		refused(t, errorOf(Open(image, Options{})), ErrDamaged)
		after, _ := (&bench{t: t, medium: image, store: b.store}).repair()
		equal(t, "seals", len(after.Seals()), 0)
		if info := after.store.Info(); info.Extents < files/2 {
			t.Fatalf("damage to block %d left %d files", i, info.Extents)
		}
		for i := 0; i < files; i += 7 {
			if _, err := after.resolve(fmt.Sprint("dir/", i)); err == nil {
				after.holds(fmt.Sprint("dir/", i), fmt.Append(nil, i))
			}
		}
		after.sound()
		ok(t, image.Close())
	}
}

func TestRepairCopesWithAnyDamage(t *testing.T) {
	t.Parallel()
	rng := testenv.Rand(t)
	for seed := range uint64(testenv.Number(t, "CRFS_DAMAGE_ROUNDS", 4)) {
		b := formatBench(t, newSim(t, sim.Pmem, crashStoreBytes), FormatOptions{JournalBytes: minJournalBytes})
		w := newWorkload(b, seed)
		for range 400 {
			w.step()
		}
		ok(t, b.store.Close())
		for range 25 {
			image := b.sim().Crash(nil)
			for range 1 + rng.IntN(30) {
				used := b.store.InUse()
				image.Flip(used[rng.IntN(len(used))].Offset + blockBytes*rng.Int64N(3) + 200)
				image.Flip(journalStart + rng.Int64N(minJournalBytes))
			}
			_, err := Check(image, true)
			ok(t, err)
			(&bench{t: t, medium: image, store: b.store}).sound()
			after := openBench(t, image, Options{})
			after.store.SetHooks(Hooks{ReadEvicted: func(_, _ []byte, _ int64) error { return nil }})
			ok(t, errorOf(describeStore(after.store, nil)))
			after.sound()
			ok(t, image.Close())
		}
	}
}

func TestMediumFailureIsFinal(t *testing.T) {
	for _, failing := range []sim.Op{sim.Write, sim.Fence} {
		for nth := 1; nth <= 2; nth++ { // the data's, then the record's
			b := newBench(t, sim.Disk, 8<<20)
			b.put("safe", []byte("data"))
			f, count := b.create("file"), 0
			if nth == 2 { // only an overwrite has a fence for each
				ok(t, write(f, []byte("w"), 0))
			}
			ok(t, b.store.journal.SyncMark())
			b.sim().Inject(func(op sim.Op, _, _ int64) error {
				if count += int(bit(op == failing)); op == failing && count == nth {
					return syscall.ENOSPC
				}
				return nil
			})
			for _, err := range []error{
				write(f, []byte("x"), 0), write(f, []byte("x"), 0), f.Sync(), b.store.Err(), b.Unlink(root, b.Root(), "safe"),
			} {
				equal(t, "errno", vfs.Errno(err), syscall.EIO)
			}
			b.holds("safe", []byte("data"))
			_, _, err := b.Open(root, b.at("safe"), vfs.Read)
			ok(t, err)
			refused(t, b.store.Close(), syscall.EIO)
			after := openBench(t, b.sim().Crash(testenv.Rand(t)), Options{})
			after.holds("safe", []byte("data"))
			after.sound()
			ok(t, after.medium.Close())
		}
	}
}

func TestMemoryFaultIsAnError(t *testing.T) {
	m := newDevice(t, testenv.TmpfsDir(t), 8<<20)
	b := formatBench(t, m, FormatOptions{})
	b.put("file", fileData(0))
	f := b.file("file")
	space, err := b.store.Reserve(100)
	ok(t, err)
	defer space.Release()
	ok(t, os.Truncate(m.Info().Path, b.store.zones.Bounds(0).Offset))
	equal(t, "read", vfs.Errno(errorOf(readAll(f))), syscall.EIO)
	equal(t, "commit", vfs.Errno(errorOf(f.Commit(space, 0, []vfs.Run{{Length: 100}}, false))), syscall.EIO)
	equal(t, "write", vfs.Errno(write(f, []byte("x"), 0)), syscall.EIO)
}

// mirrored is a medium with a second copy.
type mirrored struct {
	*sim.Medium
	other *sim.Medium
}

func (m *mirrored) Repair(offset, length int64, valid func([]byte) bool) error {
	units := m.Info().Units(offset, length)
	data := make([]byte, units.Length)
	if err := m.other.ReadAt(data, units.Offset); err != nil || !valid(data[offset-units.Offset:][:length]) {
		return errors.New("it is bad too")
	}
	return errors.Join(m.WriteAt(data, units.Offset), m.Fence())
}

var _ medium.Repairer = (*mirrored)(nil)

func TestBadRunIsRepairedFromTheOtherCopy(t *testing.T) {
	m := &mirrored{Medium: newSim(t, sim.Disk, 8<<20)}
	b := formatBench(t, m, FormatOptions{})
	data := testenv.Bytes(1, 200_000)
	b.put("one", data)
	b.put("both", data)
	m.Flip(b.address("both", 5))
	m.other = m.Crash(nil)
	defer func() { ok(t, m.other.Close()) }()
	m.Flip(b.address("one", 100_000))
	b.holds("one", data)
	if _, err := readAll(b.file("both")); !errors.Is(err, syscall.EIO) || !strings.Contains(err.Error(), "bad too") {
		t.Fatalf("read of a run that is bad in both copies: %v", err)
	}
	b.rm("both")
	b.sound()
}

func TestNoWriteTouchesAnAcknowledgedSector(t *testing.T) {
	b := newBench(t, sim.Disk, 8<<20)
	f := b.create("log")
	var want []byte
	for i := range 40 {
		from, line := b.store.journal.Head(), bytes.Repeat([]byte{byte(i)}, 100)
		ok(t, write(f, line, int64(len(want))))
		b.sim().Protect(b.address("log", int64(len(want))), 100)
		b.sim().Protect(journalStart+from, b.store.journal.Head()-from)
		if want = append(want, line...); i == 20 {
			b = b.reopen()
			f = b.file("log")
		}
	}
	b.holds("log", want)
}

// spoil makes reads of a block fail until it is written, as a bad sector does.
func spoil(m *sim.Medium, offset int64) {
	var healed atomic.Bool
	m.Inject(func(op sim.Op, at, length int64) error {
		switch {
		case healed.Load() || medium.Overlap(span(at, length), span(offset, blockBytes)).Length == 0:
		case op == sim.Read:
			return syscall.EIO
		default:
			healed.Store(true)
		}
		return nil
	})
}

func TestUnreadableJournalBlockIsRepaired(t *testing.T) {
	for _, c := range []struct {
		name     string
		fromHead int64 // in blocks
		damaged  string
	}{{"unused", 20, "[]"}, {"next frame", 0, "[/last]"}, {"last frame", -1, "[/last]"}} {
		t.Run(c.name, func(t *testing.T) {
			b := newBench(t, sim.Disk, 8<<20)
			b.put("first", fileData(0))
			b.put("last", fileData(1))
			b.mkdir("dir")
			ok(t, write(b.file("last"), fileData(2), 0))
			ok(t, write(b.file("last"), fileData(3), 0))
			ok(t, b.store.Close())
			spoil(b.sim(), journalStart+b.store.journal.Head()+c.fromHead*blockBytes)
			refused(t, errorOf(Open(b.medium, Options{})), ErrDamaged)
			after, report := b.repair()
			equal(t, "damaged", fmt.Sprint(damagedPaths(report)), c.damaged)
			after.holds("first", fileData(0))
		})
	}
}

// loseFrame closes the store, damages the frame at a position, and repairs it.
func (b *bench) loseFrame(position int64) (*bench, Report) {
	b.t.Helper()
	ok(b.t, b.store.Close())
	b.sim().Flip(journalStart + position + 40)
	return b.repair()
}

func TestCopyOfADamagedFileIsNamedToo(t *testing.T) {
	b := newBench(t, sim.Disk, 8<<20)
	b.put("file", fileData(0))
	lost := b.store.journal.Head()
	ok(t, write(b.file("file"), fileData(1), 0))
	ok(t, errorOf(b.Clone(root, b.at("file"), b.Root(), "copy", false)))
	_, report := b.loseFrame(lost)
	equal(t, "damaged", fmt.Sprint(damagedPaths(report)), "[/copy /file]")
}

func TestRecallThatLostARecordIsNamed(t *testing.T) {
	b := newBench(t, sim.Disk, 8<<20)
	data := testenv.Bytes(1, 1<<20) // two steps of a recall
	b.put("file", data)
	file, err := b.resolve("file")
	ok(t, err)
	ok(t, b.Evict(file.Handle, file.Attr.Version, []byte("drain")))
	b.mkdir("other")
	b.store.SetHooks(Hooks{ReadEvicted: func(_, into []byte, offset int64) error {
		copy(into, data[offset:])
		return b.store.Sync() // so that each step has a frame of its own
	}})
	lost := b.store.journal.Head()
	ok(t, b.Recall(file.Handle))
	_, report := b.loseFrame(lost)
	equal(t, "damaged", fmt.Sprint(damagedPaths(report)), "[/file]")
}

func TestCrashInARepairLosesNothingMore(t *testing.T) {
	eachFlavour(t, func(t *testing.T, kind sim.Flavour) {
		b := newBench(t, kind, 4<<20)
		b.put("kept", fileData(0))
		b.store.snapshotNow()
		b.put("suspect", fileData(1))
		lost := b.store.journal.Head()
		ok(t, write(b.file("suspect"), fileData(2), 0))
		b.put("later", fileData(3))
		ok(t, b.store.Close())
		b.sim().Flip(journalStart + lost + 40)

		rng := testenv.Rand(t)
		b.sim().OnFence(func(int) bool {
			for range 5 {
				image := b.sim().Crash(rng)
				ok(t, errorOf(Check(image, true)))
				after := openBench(t, image, Options{})
				after.holds("kept", fileData(0))
				after.holds("later", fileData(3))
				after.holds("lost+found/#3-suspect", fileData(1))
				after.sound()
				ok(t, image.Close())
			}
			return true
		})
		report, err := Check(b.medium, true)
		ok(t, err)
		equal(t, "repaired", report.Repaired, true)
	})
}
