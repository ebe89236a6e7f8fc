package drain

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

// fuzzed is a drain on tmpfs with one copy, whose entry 1 is a file of three blocks.
type fuzzed struct {
	*Drain
	id      ID
	entries []Entry
	data    []byte
}

func newFuzzed(f *testing.F) fuzzed {
	must := func(err error) {
		if err != nil {
			f.Fatal(err)
		}
	}
	d, err := Open(testenv.TmpfsDir(f))
	must(err)
	d.mark, err = d.Claim(f.Context())
	must(err)
	s, data := newSample(), testenv.Bytes(1, 2*blockBytes+100)
	s.id = "copy" // the same in every process that fuzzes
	s.file("large", data).add("dir", syscall.S_IFDIR|0o755, nil)
	s.file("dir/\xff%", []byte("small"))
	must(d.Write(f.Context(), s.id, s.source()))
	entries, err := d.Manifest(f.Context(), s.id)
	must(err)
	return fuzzed{d, s.id, entries, data}
}

// forge stores content with a good checksum, to reach what lies behind that.
func (d fuzzed) forge(t *testing.T, key string, content []byte) {
	overwrite(t, d.Drain, key, fmt.Appendf(nil, `{"crfs_drain":2,"crc32c":%d,"content":%s}`, vfs.Sum(content), content))
}

// use reads a file in each way. Any may fail, but none may give wrong bytes of the large file.
func (d fuzzed) use(t *testing.T, file Origin) {
	d.cache.Purge()
	got := make([]byte, 50)
	for _, offset := range []int64{0, blockBytes - 25, file.Size - 50} {
		if d.ReadAt(t.Context(), file, got, offset) == nil && file.Key == d.entries[1].key(d.id) && !bytes.HasPrefix(d.data[offset:], got) {
			t.Errorf("%+v gave wrong bytes at %d", file, offset)
		}
	}
	_ = d.Verify(t.Context(), file, func(int64) {})
}

func FuzzManifest(f *testing.F) {
	d := newFuzzed(f)
	huge := []Entry{d.entries[0], d.entries[1]}
	huge[1].Size = 1 << 62
	for _, entries := range [][]Entry{d.entries, huge} {
		seed, _ := json.Marshal(entries) // it was read from JSON
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		d.forge(t, d.id.manifestKey(), content)
		entries, _ := d.Manifest(t.Context(), d.id) // none, if it is refused
		for _, entry := range entries {
			if !filepath.IsLocal(string(entry.Path)) {
				t.Errorf("%q leads out of its copy", entry.Path)
			}
			if entry.Type() == syscall.S_IFREG {
				d.use(t, entry.Origin(d.id))
			}
		}
	})
}

func FuzzPlace(f *testing.F) {
	d := newFuzzed(f)
	f.Add([]byte(`{"export":"e","path":"job/%FFstep","ancestors":[{"path":"job","mode":16877}],"order":7,"committed":"2020-01-02T03:04:05Z"}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		d.forge(t, d.id.placeKey(), content)
		place, err := getJSON[Place](t.Context(), d.Drain, d.id.placeKey())
		if err != nil || d.SetPlace(t.Context(), d.id, place) != nil {
			return
		}
		if again, err := d.Place(t.Context(), d.id); err != nil || again.Path != place.Path || again.Export != place.Export || again.Order != place.Order {
			t.Errorf("%+v came back as %+v, %v", place, again, err)
		}
	})
}

// FuzzOrigin covers what a store keeps of an evicted file.
func FuzzOrigin(f *testing.F) {
	d := newFuzzed(f)
	f.Add(d.entries[1].Origin(d.id).Encode())
	f.Fuzz(func(t *testing.T, stored []byte) {
		file, err := DecodeOrigin(stored)
		if err != nil {
			return
		}
		if again, err := DecodeOrigin(file.Encode()); err != nil || again != file {
			t.Errorf("%+v came back as %+v, %v", file, again, err)
		}
		d.use(t, file)
	})
}

// reporter is a mover that gives one answer to every order.
type reporter []byte

func (reporter) Count() int { return 1 }

func (r reporter) Sum(context.Context, Order) ([]byte, bool) { return r, true }

// FuzzChecksums covers a copy's stored checksums, and those that a data server reports.
func FuzzChecksums(f *testing.F) {
	d := newFuzzed(f)
	var listed blockSums
	for offset := 0; offset < len(d.data); offset += blockBytes {
		listed.list(int64(offset), vfs.Sum(d.data[offset:min(offset+blockBytes, len(d.data))]))
	}
	f.Add(listed.stored, true)
	f.Add(listed.stored, false)
	f.Fuzz(func(t *testing.T, stored []byte, isList bool) {
		file, reported := d.entries[1].Origin(d.id), blockSums{stored, true}
		if file.Blocks = (Blocks{Sum: vfs.Sum(stored)}); isList {
			file.Blocks.Listed = reported.count()
		}
		overwrite(t, d.Drain, d.id.checksumsKey(), stored)
		d.use(t, file)
		// Whatever is reported, the file is whole, and is found to be so.
		for _, own := range []blockSums{{listed.stored, true}, blockSums{listed.stored, true}.compact(file.Size)} {
			check(t, d.With(reporter(stored), d.mark, 1).scan(t.Context(), file.Key, file.Size, func(piece scanned) error {
				err := own.checkPiece(file.Key, piece)
				if err == nil && piece.sums.whole(file.Size) != file.Sum {
					t.Errorf("%x passed for the file's checksums", stored)
				}
				return err
			}))
		}
	})
}

// FuzzOrder gives a data server's orders to a drain of the test's own. None may touch a finished copy.
func FuzzOrder(f *testing.F) {
	d := newFuzzed(f)
	key := d.entries[1].key(d.id)
	f.Add(key, "part", int64(len(d.data)), int64(blockBytes), int64(blockBytes))
	f.Add(key, "../"+key, int64(10), int64(0), int64(10))
	f.Fuzz(func(t *testing.T, readKey, upload string, size, offset, length int64) {
		overwrite(t, d.Drain, partsDir+"/part", nil)
		order := Order{Mark: d.mark, Key: readKey, Upload: upload, Size: size, Offset: offset, Length: length}
		if sums, err := d.SumPiece(t.Context(), order); err == nil && len(sums) > MaxSumsBytes {
			t.Errorf("%+v gave %d bytes", order, len(sums))
		}
		_, _ = d.PutPiece(t.Context(), order, bytes.NewReader([]byte("other data")))
		if got, err := os.ReadFile(filepath.Join(d.location, key)); err != nil || !bytes.Equal(got, d.data) {
			t.Fatalf("%+v changed the copy: %v", order, err)
		}
	})
}
