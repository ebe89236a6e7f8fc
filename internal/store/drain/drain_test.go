package drain

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func open(t *testing.T, location string) *Drain {
	t.Helper()
	d, err := Open(location)
	check(t, err)
	return d
}

func setEnv(t *testing.T, env ...string) {
	for _, setting := range env {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

// sample is a checkpoint in memory.
type sample struct {
	id       ID
	entries  []Entry
	contents [][]byte
	opened   atomic.Int32
}

func newSample() *sample {
	s := &sample{id: NewID("step/../\xff 1", time.Now())}
	s.add(".", syscall.S_IFDIR|0o755, nil)
	return s
}

func (s *sample) add(path string, mode uint32, content []byte) *Entry {
	s.contents = append(s.contents, content)
	s.entries = append(s.entries, Entry{
		Path: Name(path), Mode: mode, UID: 1001, GID: 2001, Mtime: 1e18, Size: int64(len(content)), Sum: vfs.Sum(content),
	})
	return &s.entries[len(s.entries)-1]
}

func (s *sample) file(path string, content []byte) *sample {
	s.add(path, syscall.S_IFREG|0o640, content)
	return s
}

func (s *sample) source() Source {
	return Source{
		Entries: s.entries, ExtraSlots: make(chan struct{}, 2), Copied: func(int) {},
		Open: func(_ context.Context, index int) (io.ReaderAt, error) {
			s.opened.Add(1)
			return bytes.NewReader(s.contents[index]), nil
		},
		Place: func() (Place, error) { return Place{Path: "job/\xffstep%41", Order: 7}, nil },
	}
}

func overwrite(t *testing.T, d *Drain, key string, content []byte) {
	t.Helper()
	check(t, d.putSmall(t.Context(), key, content))
	d.cache.Purge()
}

func TestTargets(t *testing.T) {
	for target, locate := range map[string]func(*testing.T) func(*testing.T) string{
		"directory": func(*testing.T) func(*testing.T) string {
			return func(t *testing.T) string { return testenv.Dir(t) }
		},
		"s3": func(t *testing.T) func(*testing.T) string {
			s3 := rig.ServeS3(t)
			setEnv(t, s3.Env...)
			return func(t *testing.T) string { return "s3://" + s3.Bucket + "/" + t.Name() }
		},
	} {
		t.Run(target, func(t *testing.T) {
			location := locate(t)
			for name, test := range map[string]func(*testing.T, *Drain){
				"OddNames": testOddNames, "AnyRange": testAnyRange, "Damage": testDamage,
				"Resume": testResume, "WrongBytesAreNotAccepted": testWrongBytes, "AFailedAttemptSparesAWholeCopy": testLateFailure,
			} {
				t.Run(name, func(t *testing.T) {
					d := open(t, location(t))
					_, err := d.Manifest(t.Context(), "any")
					wantError(t, "a blank drain", err, ErrUnmarked)
					_, err = d.Claim(t.Context())
					check(t, err)
					test(t, d)
				})
			}
			if target == "s3" {
				testBehindGateway(t, location)
			}
		})
	}
}

func testOddNames(t *testing.T, d *Drain) {
	s, deep := newSample(), ""
	for _, name := range []string{
		"manifest.json", "manifests", "x", "x.part", "\xff\xfe", "a\nb", `..\..\up`, " ", "tail ", "...", "%2e%2e", "%2F", "a+b c", "q?x=1#y&z",
		"é", "<&>", ".uploads", "a:b;c,d=e@f$*", strings.Repeat("n", vfs.MaxName),
	} {
		s.file(name, []byte("in "+name))
	}
	for range 20 { // longer than any path or key may be
		deep += strings.Repeat("d", 250)
		s.add(deep, syscall.S_IFDIR|0o500, nil)
		deep += "/"
	}
	s.file(deep+"file", []byte("deep")).file("empty", nil)
	s.add("link", syscall.S_IFLNK|0o777, nil).Target = "../../\xff"
	s.add("fifo", syscall.S_IFIFO|0o600, nil).Xattrs = []Xattr{{"user.\xff", []byte{0}}}
	check(t, d.Write(t.Context(), s.id, s.source()))

	entries, err := d.Confirm(t.Context(), s.id, 2)
	check(t, err)
	if !reflect.DeepEqual(entries, s.entries) {
		t.Fatalf("the manifest came back as %+v", entries)
	}
	for i, entry := range entries {
		got := make([]byte, entry.Size)
		if check(t, d.ReadAt(t.Context(), entry.Origin(s.id), got, 0)); !bytes.Equal(got, s.contents[i]) {
			t.Errorf("%q holds %q", entry.Path, got)
		}
	}
	if place, err := d.Place(t.Context(), s.id); err != nil || place.Path != "job/\xffstep%41" {
		t.Errorf("its place is %q, %v", place.Path, err)
	}
	if ids, err := d.Copies(t.Context()); err != nil || !slices.Equal(ids, []ID{s.id}) {
		t.Errorf("the copies are %q, %v", ids, err)
	}
	for range 2 {
		check(t, d.Delete(t.Context(), s.id))
	}
	for _, dir := range []string{s.id.dataDir(), s.id.otherDir(), "places", "manifests", "checksums"} {
		if left, err := d.target.list(t.Context(), dir); err != nil || len(left) > 0 {
			t.Errorf("deleting left %v, %v", left, err)
		}
	}
}

func testAnyRange(t *testing.T, d *Drain) {
	s := newSample().file("one block", testenv.Bytes(1, blockBytes)).file("two", testenv.Bytes(2, 2*blockBytes))
	s.file("in parts", testenv.Bytes(3, singlePartBytes+12345))
	check(t, d.Write(t.Context(), s.id, s.source()))
	random := testenv.Rand(t)
	for i, want := range s.contents[1:] {
		origin, err := DecodeOrigin(s.entries[i+1].Origin(s.id).Encode())
		check(t, err)
		check(t, d.Verify(t.Context(), origin, func(int64) {}))
		for range 12 {
			offset := random.IntN(len(want)) &^ (random.IntN(2) * (blockBytes - 1))
			got := make([]byte, min(len(want)-offset, random.IntN(3*blockBytes)))
			if check(t, d.ReadAt(t.Context(), origin, got, int64(offset))); !bytes.Equal(got, want[offset:][:len(got)]) {
				t.Fatalf("%d bytes at %d of %s differ", len(got), offset, origin.Key)
			}
		}
	}
}

func testDamage(t *testing.T, d *Drain) {
	content := testenv.Bytes(1, 2*blockBytes+10)
	s, ctx := newSample().file("file", content), t.Context()
	check(t, d.Write(ctx, s.id, s.source()))
	origin := s.entries[1].Origin(s.id)
	read := func(offset int64) error { return d.ReadAt(ctx, origin, make([]byte, 5), offset) }
	confirm := func() error { _, err := d.Confirm(ctx, s.id, 2); return err }

	flipped := bytes.Clone(content)
	flipped[blockBytes+100] ^= 1
	overwrite(t, d, origin.Key, flipped)
	check(t, read(0))
	wantError(t, "a flipped bit", read(blockBytes), ErrDamaged)
	wantError(t, "verifying it", d.Verify(ctx, origin, func(int64) {}), ErrDamaged)
	d.readThrough.Add(s.id, time.Now().Add(-trustedFor))
	wantError(t, "confirming it later", confirm(), ErrDamaged)

	overwrite(t, d, origin.Key, content[:blockBytes+1])
	wantError(t, "a cut block", read(blockBytes), ErrDamaged)
	wantError(t, "a block cut off", read(2*blockBytes), ErrDamaged)
	wantError(t, "confirming it", confirm(), ErrDamaged)

	overwrite(t, d, origin.Key, content)
	overwrite(t, d, s.id.checksumsKey(), make([]byte, 12))
	wantError(t, "wrong checksums", read(0), ErrDamaged)
	check(t, d.target.remove(ctx, s.id.checksumsKey()))
	wantError(t, "no checksums", read(0), ErrDamaged)

	manifest, err := d.getSmall(ctx, s.id.manifestKey())
	check(t, err)
	overwrite(t, d, s.id.manifestKey(), bytes.Replace(manifest, []byte(`"file"`), []byte(`"fill"`), 1))
	_, err = d.Manifest(ctx, s.id)
	wantError(t, "a changed manifest", err, ErrDamaged)

	check(t, d.Delete(ctx, s.id))
	wantError(t, "no copy at all", read(0), ErrNoCopy)
	wantError(t, "confirming that", confirm(), ErrNoCopy)
}

func testResume(t *testing.T, d *Drain) {
	s := newSample().file("a", testenv.Bytes(1, blockBytes+1)).file("b", []byte("second")).file("c", []byte("third"))
	source := s.source()
	source.Place = func() (Place, error) { return Place{}, context.Canceled }
	wantError(t, "an attempt cut short", d.Write(t.Context(), s.id, source), context.Canceled)
	if ids, err := d.Copies(t.Context()); err != nil || len(ids) > 0 {
		t.Errorf("half a copy is offered: %q, %v", ids, err)
	}
	overwrite(t, d, s.entries[2].key(s.id), []byte("sec"))
	s.opened.Store(0)
	source = s.source()
	source.Resume = true
	check(t, d.Write(t.Context(), s.id, source))
	if opened := s.opened.Load(); opened != 1 {
		t.Errorf("%d files were sent again, want only the one that was cut", opened)
	}
	for _, entry := range s.entries[1:] {
		check(t, d.Verify(t.Context(), entry.Origin(s.id), func(int64) {}))
	}
}

func testWrongBytes(t *testing.T, d *Drain) {
	s := newSample().file("file", []byte("right"))
	s.contents[1] = []byte("wrong")
	wantError(t, "writing", d.Write(t.Context(), s.id, s.source()), ErrDamaged)
	_, err := d.Manifest(t.Context(), s.id)
	wantError(t, "its manifest", err, ErrNoCopy)
}

// lateReader runs a function and then fails.
type lateReader func()

func (first lateReader) ReadAt([]byte, int64) (int, error) {
	first()
	return 0, context.Canceled
}

// A primary that was paused in the middle of a copy wakes after its successor
// has finished that copy.
func testLateFailure(t *testing.T, d *Drain) {
	s := newSample().file("file", []byte("the only copy"))
	paused := s.source()
	paused.Open = func(context.Context, int) (io.ReaderAt, error) {
		return lateReader(sync.OnceFunc(func() {
			successor := s.source()
			successor.Resume = true
			if err := d.Write(t.Context(), s.id, successor); err != nil {
				t.Error(err)
			}
		})), nil
	}
	for range 2 {
		wantError(t, "the paused attempt", d.Write(t.Context(), s.id, paused), context.Canceled)
		check(t, d.Verify(t.Context(), s.entries[1].Origin(s.id), func(int64) {}))
	}
}

func TestADirectoryHoldsOrdinaryFiles(t *testing.T) {
	testenv.Root(t)
	s := newSample().file("sparse", append(make([]byte, 8*blockBytes), 1))
	s.add("empty", syscall.S_IFDIR|0o750, nil)
	s.add("program", syscall.S_IFREG|0o4755, []byte("text"))
	s.add("link", syscall.S_IFLNK|0o777, nil).Target = "program"
	d := open(t, testenv.Dir(t))
	check(t, d.Write(t.Context(), s.id, s.source()))
	for name, mode := range map[string]uint32{".": 0o700, "sparse": 0o640, "empty": 0o750, "link": 0o755} {
		var st syscall.Stat_t
		check(t, syscall.Stat(d.FilesOf(s.id)+"/"+name, &st))
		if st.Mode&0o7777 != mode || st.Uid != 1001 || st.Gid != 2001 || st.Mtim.Nano() != 1e18 || st.Blocks*512 > blockBytes {
			t.Errorf("%s has the status %+v", name, st)
		}
	}
}

func TestAnAbsentDirectoryIsNeitherMadeNorEmpty(t *testing.T) {
	location := testenv.Dir(t) + "/unmounted"
	d, s := open(t, location), newSample().file("file", []byte("x"))
	_, err := d.Copies(t.Context())
	wantError(t, "listing", err, ErrNoDirectory)
	wantError(t, "writing", d.Write(t.Context(), s.id, s.source()), ErrNoDirectory)
	wantError(t, "reading", d.ReadAt(t.Context(), s.entries[1].Origin(s.id), make([]byte, 1), 0), ErrNoDirectory)
	wantError(t, "deleting", d.Delete(t.Context(), s.id), ErrNoDirectory)
	_, err = os.Stat(location)
	wantError(t, "the directory", err, os.ErrNotExist)
}

func TestNoEntryLeadsOutOfItsCopy(t *testing.T) {
	for _, entry := range []Entry{
		{Path: ".."}, {Path: "../x"}, {Path: "/x"}, {Path: "dir/../x"}, {Path: ""}, {Path: "."}, {Path: "dir"},
		{Path: "link/x"}, {Path: "missing/x"}, {Path: "x", Key: "manifests/other.json"}, {Path: "x", LinkTo: "dir"},
	} {
		s := newSample()
		s.add("dir", syscall.S_IFDIR, nil)
		s.add("link", syscall.S_IFLNK, nil)
		entry.Mode = syscall.S_IFREG
		if checkEntries(s.id, s.entries) != nil || checkEntries(s.id, append(s.entries, entry)) == nil {
			t.Errorf("%+v was not the entry refused", entry)
		}
	}
}

func TestBadLocations(t *testing.T) {
	file := testenv.Dir(t) + "/credentials"
	check(t, os.WriteFile(file, []byte("[default]\naws_access_key_id = a\naws_secret_access_key = b\n"), 0o600))
	for i, c := range []struct{ location, env, complaint string }{
		{"ftp://127.0.0.1/x", "", "s3://bucket/prefix"},
		{"s3://", "", "s3://bucket/prefix"},
		{"s3://bucket/a/../../b", "", "prefix"},
		{"s3://bucket/..", "", "prefix"},
		{"s3://bucket", "AWS_ENDPOINT_URL_S3=127.0.0.1:9", "AWS_ENDPOINT_URL"},
		{"s3://bucket", "AWS_ACCESS_KEY_ID=", "no credentials"},
		{"s3://bucket", "AWS_ACCESS_KEY_ID= AWS_SHARED_CREDENTIALS_FILE=" + file + ".missing", "read credentials"},
		{"s3://bucket/a/", "AWS_ACCESS_KEY_ID= AWS_SHARED_CREDENTIALS_FILE=" + file, "<nil>"},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			setEnv(t, slices.Concat(rig.S3Env(rig.FreePort(t)), []string{"AWS_SHARED_CREDENTIALS_FILE=", "AWS_PROFILE="}, strings.Fields(c.env))...)
			if _, err := Open(c.location); !strings.Contains(fmt.Sprint(err), c.complaint) {
				t.Errorf("%s: got %v, want %q", c.location, err, c.complaint)
			}
		})
	}
}
