package persist

import (
	"errors"
	"io/fs"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/vfs"
)

func TestKilledWriterLeavesAMark(t *testing.T) {
	b := newBench(t, sim.Pmem, 16<<20)
	dir := b.mkdir("step")
	b.create("step/a-still-open")
	f := b.create("step/short")
	before, err := f.Write(vfs.NewBatch([]byte("half"), 0))
	ok(t, err)
	ok(t, f.Close(vfs.Killed))
	after, err := b.GetAttr(root, b.at("step/short"))
	ok(t, err)
	equal(t, "attributes", after, before)

	_, err = b.SealUnlessKilled(root, dir, before.Ctime)
	refused(t, err, ErrWriterKilled)
	named, _ := errors.AsType[*fs.PathError](err)
	equal(t, "path", named.Path, "short")

	b = openBench(t, b.sim().Crash(nil), Options{})
	refused(t, errorOf(b.SealUnlessKilled(root, dir, 0)), ErrWriterKilled)
	ok(t, errorOf(b.SealUnlessKilled(root, dir, vfs.Time(time.Now().UnixNano()))))
	ok(t, b.Unseal(root, dir))
	ok(t, errorOf(b.Seal(root, dir)))
	ok(t, b.Unseal(root, dir))

	ok(t, errorOf(b.Clone(root, dir, b.Root(), "copy", false)))
	b = b.reopen()
	ok(t, errorOf(b.SealUnlessKilled(root, b.at("copy"), 0)))

	ok(t, errorOf(b.file("step/short").Truncate(1)))
	refused(t, errorOf(b.SealUnlessKilled(root, dir, 0)), ErrWriterKilled)
	ok(t, errorOf(b.file("step/short").Truncate(0)))
	ok(t, errorOf(b.SealUnlessKilled(root, dir, 0)))
	b.sound()
}

func TestWritesKeepTheirWritersTime(t *testing.T) {
	b := newBench(t, sim.Pmem, 16<<20)
	f := b.create("file")
	other := b.file("file")
	last, err := f.Attr()
	ok(t, err)
	writeAt := func(f File, made vfs.Time) vfs.Time {
		t.Helper()
		attr, err := f.In(Request{Time: made}).Write(vfs.NewBatch([]byte("x"), 0))
		ok(t, err)
		equal(t, "mtime", attr.Mtime, attr.Ctime)
		equal(t, "LastChange grows", LastChange(attr) > LastChange(last), true)
		last = attr
		return attr.Ctime
	}
	newAttrs := last.Ctime
	equal(t, "from a slow clock", writeAt(f, newAttrs-5), newAttrs+1)
	equal(t, "in order", writeAt(f, newAttrs+100), newAttrs+100)
	equal(t, "overtaken", writeAt(f, newAttrs+50), newAttrs+100)
	equal(t, "after another's write", writeAt(other, newAttrs+60), newAttrs+101)
	equal(t, "and back", writeAt(f, newAttrs+70), newAttrs+102)
	wild := writeAt(f, newAttrs+vfs.Time(time.Hour))
	equal(t, "a wild clock is replaced", wild > newAttrs+102 && wild <= vfs.Time(time.Now().UnixNano()), true)

	ahead := wild + maxClockLead
	equal(t, "from a fast clock", writeAt(f, ahead), ahead)
	equal(t, "overtaken, ahead of the store", writeAt(f, ahead-1), ahead)
	equal(t, "with no time", writeAt(f, 0) > ahead, true)
	changed, err := b.SetAttrIf(root, b.at("file"), vfs.Change{Fields: vfs.SetMode}, LastChange(last))
	ok(t, err)
	equal(t, "ctime grows", changed.Ctime > last.Ctime, true)
}
