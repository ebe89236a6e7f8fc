package dirfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

var me = vfs.Cred{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func lookup(t *testing.T, fs *FS, names ...string) vfs.Handle {
	t.Helper()
	h := fs.Root()
	for _, name := range names {
		entry, err := fs.Lookup(me, h, name)
		check(t, err)
		h = entry.Handle
	}
	return h
}

func create(t *testing.T, fs *FS, name string) *file {
	t.Helper()
	f, _, err := fs.Create(me, fs.Root(), name, 0o644, vfs.Read|vfs.Write)
	check(t, err)
	t.Cleanup(func() { check(t, f.Close(vfs.Complete)) })
	return f.(*file)
}

// openPlain opens a tree as on a backend without kernel handles.
func openPlain(t *testing.T, dir string) *FS {
	fs := open(t, dir)
	fs.stableHandles = false
	return fs
}

func descriptors(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	return len(entries)
}

func TestHandlesHoldNoDescriptorsAndAreForgotten(t *testing.T) {
	fs := open(t, testenv.TmpfsDir(t))
	before := descriptors(t)
	var handles []vfs.Handle
	for i := range 1000 {
		dir, err := fs.Make(me, fs.Root(), fmt.Sprint(i), vfs.Spec{Mode: unix.S_IFDIR | 0o755})
		check(t, err)
		file, err := fs.Make(me, dir.Handle, "file", vfs.Spec{Mode: unix.S_IFREG | 0o644})
		check(t, err)
		handles = append(handles, dir.Handle, file.Handle)
	}
	if after := descriptors(t); after > before {
		t.Errorf("descriptors grew from %d to %d", before, after)
	}
	for _, h := range handles {
		_, err := fs.GetAttr(me, h)
		check(t, err)
		fs.Forget(h, 1)
	}
	if left := fs.Stats().Handles; left != 1 {
		t.Errorf("%d handles are left, want only the root's", left)
	}
}

func TestHandlesFollowRenamesFromOutside(t *testing.T) {
	dir := testenv.Dir(t)
	check(t, os.MkdirAll(dir+"/a/b", 0o755))
	check(t, os.WriteFile(dir+"/a/b/file", []byte("data"), 0o644))
	fs := openPlain(t, dir)
	h := lookup(t, fs, "a", "b", "file")
	check(t, os.Rename(dir+"/a/b/file", dir+"/a/b/renamed"))
	check(t, os.Rename(dir+"/a", dir+"/c"))
	if attr, err := fs.GetAttr(me, h); err != nil || attr.Size != 4 {
		t.Fatalf("after renames in place: size %d, %v", attr.Size, err)
	}
	check(t, os.Rename(dir+"/c/b/renamed", dir+"/far"))
	if _, err := fs.GetAttr(me, h); !errors.Is(err, unix.ESTALE) {
		t.Fatalf("after a move: %v, want ESTALE", err)
	}
	if lookup(t, fs, "far") != h {
		t.Error("the file has a new handle")
	}
}

func TestRootFindsAFileThatMovedFar(t *testing.T) {
	testenv.Root(t)
	dir := testenv.Dir(t)
	check(t, os.Mkdir(dir+"/sub", 0o755))
	fs := open(t, dir)
	made, err := fs.Make(me, fs.Root(), "file", vfs.Spec{Mode: unix.S_IFREG | 0o644})
	check(t, err)
	check(t, os.Rename(dir+"/file", dir+"/sub/file"))
	_, err = fs.GetAttr(me, made.Handle)
	check(t, err)
}

func TestLinksLeadNowhere(t *testing.T) {
	dir, outside := testenv.Dir(t), testenv.Dir(t)
	check(t, os.WriteFile(outside+"/file", []byte("private"), 0o600))
	check(t, os.Mkdir(dir+"/sub", 0o755))
	check(t, os.WriteFile(dir+"/sub/file", nil, 0o644))
	check(t, os.Symlink(outside+"/file", dir+"/link"))
	fs := open(t, dir)
	handles := []vfs.Handle{lookup(t, fs, "sub", "file"), lookup(t, fs, "link")}
	check(t, os.RemoveAll(dir+"/sub"))
	check(t, os.Symlink(outside, dir+"/sub"))
	for _, h := range handles {
		for _, change := range []vfs.Change{{Fields: vfs.SetMode, Mode: 0o777}, {Fields: vfs.SetSize}} {
			if _, err := fs.SetAttr(me, h, change); err == nil {
				t.Errorf("%+v succeeded", change)
			}
		}
	}
	info, err := os.Stat(outside + "/file")
	check(t, err)
	if info.Mode() != 0o600 || info.Size() != 7 {
		t.Errorf("the file outside now has mode %v and size %d", info.Mode(), info.Size())
	}
}

func TestAdjacentRunsLeaveAsOneWrite(t *testing.T) {
	dir := testenv.Dir(t)
	fs := open(t, dir)
	data := testenv.Bytes(1, 2<<20)
	batch, second := vfs.NewBatch(data[:1<<20], 0), vfs.NewBatch(data[1<<20:], 5<<20)
	batch.Runs, batch.Data = append(batch.Runs, second.Runs...), data
	_, err := create(t, fs, "file").Write(batch)
	check(t, err)
	if stats := fs.Stats(); stats.Runs != 32 || stats.Writes != 2 || stats.WrittenBytes != 2<<20 {
		t.Errorf("got %+v, want 32 runs in 2 writes", stats)
	}
	beneath, err := os.ReadFile(filepath.Join(dir, "file"))
	check(t, err)
	if string(beneath[:1<<20])+string(beneath[5<<20:]) != string(data) {
		t.Error("the file beneath differs")
	}
}

func TestSyncFailureStaysReported(t *testing.T) {
	f := create(t, open(t, testenv.Dir(t)), "file")
	good := f.fd
	f.fd = -1
	first := f.Sync()
	f.fd = good
	if second := f.Sync(); first == nil || !errors.Is(second, first) {
		t.Errorf("syncs gave %v and then %v", first, second)
	}
}

func TestLocksMeetOtherProgramsOfTheBackend(t *testing.T) {
	dir := testenv.Dir(t)
	f := create(t, open(t, dir), "file")
	other, err := os.OpenFile(dir+"/file", os.O_RDWR, 0)
	check(t, err)
	defer func() { check(t, other.Close()) }()
	before := descriptors(t)
	for flock, try := range map[bool]func() error{
		true:  func() error { return unix.Flock(int(other.Fd()), unix.LOCK_EX|unix.LOCK_NB) },
		false: func() error { return unix.FcntlFlock(other.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}) },
	} {
		check(t, f.SetLock(vfs.Lock{Type: vfs.Shared, Flock: flock, Last: vfs.LockToEnd}))
		if err := try(); !errors.Is(err, unix.EAGAIN) {
			t.Errorf("flock=%v: the other program got %v, want EAGAIN", flock, err)
		}
		check(t, f.SetLock(vfs.Lock{Flock: flock, Last: vfs.LockToEnd}))
		check(t, try())
	}
	if after := descriptors(t); after > before {
		t.Errorf("descriptors grew from %d to %d", before, after)
	}
}

func TestOpenNamesABadPath(t *testing.T) {
	for path, want := range map[string]error{testenv.Dir(t) + "/missing": unix.ENOENT, os.DevNull: unix.ENOTDIR} {
		if _, err := Open(path); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", path, err, want)
		}
	}
}

func TestAskingAboutLocksKeepsNoDescriptor(t *testing.T) {
	f := create(t, open(t, testenv.TmpfsDir(t)), "f")
	before := descriptors(t)
	for owner := range uint64(50) {
		_, err := f.TestLock(vfs.Lock{Type: vfs.Exclusive, Owner: owner, Last: vfs.LockToEnd})
		check(t, err)
	}
	if after := descriptors(t); after > before {
		t.Errorf("descriptors grew from %d to %d", before, after)
	}
}

func TestClosedTreeLeavesTheNextOwnerOfItsDescriptorAlone(t *testing.T) {
	fs, err := Open(testenv.TmpfsDir(t))
	check(t, err)
	check(t, fs.Close())
	other := testenv.TmpfsDir(t)
	open(t, other)
	check(t, os.WriteFile(filepath.Join(other, "f"), nil, 0o644))
	if err := fs.Unlink(me, fs.Root(), "f"); !errors.Is(err, unix.EBADF) {
		t.Errorf("unlink gave %v", err)
	}
	if _, err := fs.StatFS(me); !errors.Is(err, unix.EBADF) {
		t.Errorf("statfs gave %v", err)
	}
}
