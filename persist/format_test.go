package persist

import (
	"encoding/binary"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

func readMedium(t testing.TB, m medium.Medium, r Range) []byte {
	t.Helper()
	data := make([]byte, r.Length)
	ok(t, m.ReadAt(data, r.Offset))
	return data
}

func overwrite(t testing.TB, m medium.Medium, data []byte, offset int64) {
	t.Helper()
	ok(t, m.WriteAt(data, offset))
	ok(t, m.Fence())
}

// refusedUntouched has every entry point refuse a medium, and write nothing.
func refusedUntouched(t *testing.T, m *sim.Medium, want error) {
	t.Helper()
	m.Inject(func(op sim.Op, offset, _ int64) error {
		if op == sim.Write {
			t.Errorf("a write at %d", offset)
		}
		return nil
	})
	defer m.Inject(nil)
	refused(t, errorOf(Open(m, Options{})), want)
	refused(t, errorOf(Inspect(m)), want)
	refused(t, errorOf(Check(m, true)), want)
	if want != ErrBlank { //nolint:errorlint // it is the sentinel itself
		refused(t, Format(m, FormatOptions{}), ErrNotBlank)
	}
}

func TestBlankAndForeignMedia(t *testing.T) {
	const size = 16 << 20
	refusedUntouched(t, newSim(t, sim.Disk, size), ErrBlank)
	for _, offset := range []int64{0, 1080, 64 << 10, size / 2, size - 1} {
		m := newSim(t, sim.Disk, size)
		m.Flip(offset)
		refusedUntouched(t, m, ErrForeign)
		formatBench(t, m, FormatOptions{Force: true}).sound()
	}
	tiny := newSim(t, sim.Disk, blockBytes)
	tiny.Flip(0)
	refused(t, errorOf(Open(tiny, Options{})), ErrForeign)
	refused(t, Format(newSim(t, sim.Disk, 1<<20), FormatOptions{}), ErrTooSmall)
}

func TestUnknownFormatIsRefusedUntouched(t *testing.T) {
	for name, change := range map[string]func(sb *superblock) []byte{
		"version": func(sb *superblock) []byte { sb.Version++; return sb.encode() },
		"feature": func(sb *superblock) []byte { sb.Features = 1 << 7; return sb.encode() },
		"version with another checksum": func(sb *superblock) []byte {
			block := sb.encode()
			binary.LittleEndian.PutUint32(block[len(magic):], 9)
			return block
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, sim.Disk, 8<<20)
			ok(t, b.store.Close())
			ok(t, writeSuperblocks(b.medium, change(&b.store.super), 0, 1))
			refusedUntouched(t, b.sim(), ErrUnsupported)
		})
	}
}

func TestForcedFormatLeavesNothingOfTheOldStore(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	b.put("old", []byte("data"))
	handle := b.at("old")
	ok(t, b.store.Close())
	refused(t, Format(b.medium, FormatOptions{}), ErrNotBlank)
	fresh := formatBench(t, b.medium, FormatOptions{Force: true})
	fresh.put("new", nil)
	equal(t, "files", fresh.store.Info().Files, 2)
	refused(t, errorOf(fresh.GetAttr(root, handle)), syscall.ESTALE)
	equal(t, "same secret", fresh.store.Secret() == b.store.Secret(), false)
	fresh.sound()
}

func TestEverySizeHasALayout(t *testing.T) {
	for size := int64(4 << 20); size < 1<<52; size += size/3 + 1 {
		l := defaultLayout(size &^ (blockBytes - 1))
		ok(t, l.check())
		if data := int64(l.zoneCount()) * l.ZoneBytes; size > 64<<20 && data < size/100*97 {
			t.Errorf("a store of %d bytes has only %d for data", size, data)
		}
	}
}

// A mirror's medium may be larger than the store, and of another kind.
func TestStoreMovesBetweenMedia(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	names := []string{"a", "b", "c", "d"}
	for i, kind := range []sim.Flavour{sim.Disk, sim.Pmem, sim.Disk, sim.Pmem} {
		b.put(names[i], testenv.Bytes(uint64(i), 70_001))
		if i == 1 {
			b.store.snapshotNow()
		}
		other := newSim(t, kind, 9<<20)
		for _, r := range b.store.InUse() {
			overwrite(t, other, readMedium(t, b.medium, r), r.Offset)
		}
		b = openBench(t, other, Options{})
		for j := range i + 1 {
			b.holds(names[j], testenv.Bytes(uint64(j), 70_001))
		}
	}
	b.sound()

	short := newSim(t, sim.Disk, 4<<20)
	overwrite(t, short, readMedium(t, b.medium, span(0, 4<<20)), 0)
	refusedUntouched(t, short, ErrDamaged)
}

func TestIdentityOutlivesARestart(t *testing.T) {
	b := newBench(t, sim.Disk, 8<<20)
	b.put("file", []byte("data"))
	handle, before := b.at("file"), b.store.Info()
	again := b.reopen()
	refused(t, errorOf(b.GetAttr(root, handle)), ErrClosed)
	refused(t, errorOf(b.Make(root, b.Root(), "late", vfs.Spec{})), ErrClosed)
	equal(t, "handle", again.at("file"), handle)
	equal(t, "secret", again.store.Secret(), b.store.Secret())
	equal(t, "same verifier", again.store.Verifier() == b.store.Verifier(), false)
	ok(t, again.store.Close())
	info, err := Inspect(b.medium)
	ok(t, err)
	equal(t, "UUID", info.UUID, before.UUID)
	equal(t, "epoch", info.Epoch, before.Epoch+1)
	equal(t, "free bytes", info.FreeBytes, info.CapacityBytes-4)
}
