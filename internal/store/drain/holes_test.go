package drain

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/crc32c"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// islands is a file of holes, with a few bytes at the start of some blocks.
type islands map[int64]string

func (f islands) ReadAt(into []byte, offset int64) (int, error) {
	clear(into)
	return max(len(into), copy(into, f[offset])), nil
}

func (f islands) NextData(offset int64) int64 {
	for _, start := range slices.Sorted(maps.Keys(f)) {
		if start >= offset {
			return start
		}
	}
	return math.MaxInt64
}

// write makes a copy that holds the file alone.
func (f islands) write(t *testing.T, d *Drain, size int64, resume bool) (*sample, Origin) {
	s := newSample()
	entry, end := s.add("file", syscall.S_IFREG|0o600, nil), int64(0)
	for _, start := range slices.Sorted(maps.Keys(f)) {
		entry.Sum, end = crc32c.Extend(crc32c.ExtendZeros(entry.Sum, start-end), []byte(f[start])), start+int64(len(f[start]))
	}
	entry.Size, entry.Sum = size, crc32c.ExtendZeros(entry.Sum, size-end)
	source := s.source()
	source.Resume, source.Open = resume, func(context.Context, int) (io.ReaderAt, error) { return f, nil }
	check(t, d.Write(t.Context(), s.id, source))
	origin, err := DecodeOrigin(s.entries[1].Origin(s.id).Encode())
	check(t, err)
	return s, origin
}

func TestZerosAreSummedWithoutBeingRead(t *testing.T) {
	for _, count := range []int64{0, 1, 7, blockBytes, 3*blockBytes + 5} {
		if got, want := crc32c.ExtendZeros(vfs.Sum([]byte("x")), count), vfs.Sum(append([]byte("x"), make([]byte, count)...)); got != want {
			t.Errorf("%d zeros give %08x, want %08x", count, got, want)
		}
	}
}

// No step that read the holes of the larger file, or gave each a checksum, would end.
func TestHolesAreNeverRead(t *testing.T) {
	for _, size := range []int64{64*blockBytes + 5, 1<<60 + 5} {
		d, ctx, middle := open(t, testenv.TmpfsDir(t)), t.Context(), size/2&^(blockBytes-1)
		file := islands{blockBytes: "first", middle: "second"}
		s, origin := file.write(t, d, size, true)
		d.readThrough.Purge()
		_, err := d.Confirm(ctx, s.id, 1)
		check(t, err)
		var checked int64
		if check(t, d.Verify(ctx, origin, func(bytes int64) { checked += bytes })); checked != size {
			t.Errorf("verifying reported %d bytes of %d", checked, size)
		}
		for offset, want := range map[int64]string{blockBytes - 1: "\x00first", middle: "second", middle / 2: "\x00", size - 1: "\x00"} {
			got := make([]byte, len(want))
			if check(t, d.ReadAt(ctx, origin, got, offset)); string(got) != want {
				t.Errorf("offset %d holds %q", offset, got)
			}
		}
		for offset, want := range map[int64]int64{5: blockBytes, blockBytes + 9: blockBytes + 9, 2 * blockBytes: middle, middle + blockBytes: size - 5} {
			if got := d.NextData(ctx, origin, offset); got != want {
				t.Errorf("the data after %d is at %d, want %d", offset, got, want)
			}
		}

		copied, err := os.OpenFile(d.FilesOf(s.id)+"/file", os.O_WRONLY, 0)
		check(t, err)
		punch := func(offset int64) error {
			return unix.Fallocate(int(copied.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, blockBytes)
		}
		verify := func() error { return d.Verify(ctx, origin, func(int64) {}) }
		_, err = copied.WriteAt([]byte("x"), 9*blockBytes)
		check(t, err)
		wantError(t, "data in a hole", verify(), ErrDamaged)
		check(t, punch(9*blockBytes))
		check(t, verify())
		check(t, copied.Truncate(size-2*blockBytes))
		wantError(t, "a hole cut off", verify(), ErrDamaged)
		check(t, copied.Truncate(size))
		check(t, punch(middle))
		wantError(t, "a hole in place of data", verify(), ErrDamaged)
		if got := d.NextData(ctx, origin, 2*blockBytes); got != middle {
			t.Errorf("lost data at %d is passed for %d", middle, got)
		}
		check(t, copied.Close())
	}
}

func TestOnlyHugeHolesLeaveTheFirstFormat(t *testing.T) {
	d := open(t, testenv.TmpfsDir(t))
	s, _ := islands{0: "data"}.write(t, d, 2*blockBytes+1, false)
	var want []byte
	for _, block := range [][]byte{append([]byte("data"), zeroBlock[4:]...), zeroBlock[:], {0}} {
		want = binary.BigEndian.AppendUint32(want, vfs.Sum(block))
	}
	sums, err := d.getSmall(t.Context(), s.id.checksumsKey())
	if check(t, err); !bytes.Equal(sums, want) {
		t.Errorf("the checksums are %x, want %x", sums, want)
	}
	huge, _ := islands{0: "data"}.write(t, d, 1<<40, false)
	for id, start := range map[ID]string{s.id: `{"crfs_drain":1,`, huge.id: `{"crfs_drain":2,`} {
		manifest, err := d.getSmall(t.Context(), id.manifestKey())
		if check(t, err); !bytes.HasPrefix(manifest, []byte(start)) {
			t.Errorf("want %s at the start of %s", start, manifest)
		}
	}
}

// pausedReader runs a function before it reads.
type pausedReader struct {
	io.ReaderAt
	first func()
}

func (r pausedReader) ReadAt(into []byte, offset int64) (int, error) {
	r.first()
	return r.ReaderAt.ReadAt(into, offset)
}

func TestAWriteNeitherShutsOutNorSweepsAwayAnother(t *testing.T) {
	d, slow, other := open(t, testenv.TmpfsDir(t)), newSample().file("a", []byte("slow")), newSample().file("a", nil).file("b", nil)
	taken := make(chan struct{}, 1)
	taken <- struct{}{}
	source := slow.source()
	source.Open = func(context.Context, int) (io.ReaderAt, error) {
		return pausedReader{bytes.NewReader(slow.contents[1]), sync.OnceFunc(func() {
			source := other.source()
			source.Resume, source.ExtraSlots = true, taken
			if err := errors.Join(d.Write(t.Context(), other.id, source), d.Delete(t.Context(), other.id)); err != nil {
				t.Error(err)
			}
		})}, nil
	}
	check(t, d.Write(t.Context(), slow.id, source))
}
