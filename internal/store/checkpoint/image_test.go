package checkpoint

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"reflect"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/persist"
)

// Notes and origins are opaque to the store, and part of its format all the same.
func TestTheNotesAndOriginsOfFormatOneAreRead(t *testing.T) {
	s := &site{TB: t}
	zipped, err := os.ReadFile("../../../persist/testdata/format1.img.gz")
	s.ok(err)
	unzipper, err := gzip.NewReader(bytes.NewReader(zipped))
	s.ok(err)
	image, err := io.ReadAll(unzipper)
	s.ok(err)
	m := sim.New(sim.Disk, int64(len(image)))
	s.ok(m.WriteAt(image, 0))
	store, err := persist.Open(m, persist.Options{Log: quiet})
	s.ok(err)
	defer func() { s.ok(errors.Join(store.Close(), m.Close())) }()
	s.fs, err = store.Export("")
	s.ok(err)

	cp, _ := find(s.fs, s.at("step"))
	expectStored(t, cp.record, nil, record{
		Sequence: cp.seal.Sequence, Sealed: cp.seal.Time, Damage: "100% \xff", Lost: true, Removing: true,
		Copy: "copy-1", DrainedTo: "/drain", Placed: "job/step", Evicted: true,
		AdoptedOrder: 7, AdoptedTime: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
	})
	origin, _, err := originOf(s.fs, s.at("evicted"))
	expectStored(t, origin, err, drain.Origin{Copy: "copy-1", Key: "data/copy-1/f", Size: 9, Sum: 0x01020304, Blocks: drain.Blocks{Offset: 16, Sum: 0x05060708}})
	p, err := readNote[policy](s.fs, s.fs.Root(), policyNote)
	expectStored(t, p, err, policy{Keep: 3, PruneDrain: true, CommitOn: []byte("done"), CommitOnRename: []byte("step-*"), UID: 7, Groups: []uint32{8, 9}})
	a, err := readNote[adoption](s.fs, s.fs.Root(), adoptionNote)
	expectStored(t, a, err, adoption{From: "/drain", Mark: "mark-1", LastOrder: 7, Scanned: true, Done: true})
	for prefix, want := range map[string]drain.ID{pendingDeleteNote: "copy-2", unplacedNote: "copy-3"} {
		ids, err := notedCopies(s.fs, prefix)
		expectStored(t, ids, err, []drain.ID{want})
	}
}

func expectStored[T any](t *testing.T, got T, err error, want T) {
	t.Helper()
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}
