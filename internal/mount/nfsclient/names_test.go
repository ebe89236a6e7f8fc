package nfsclient

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/vfs"
)

func TestChangesComeOutRightWhenTheServerForgetsItsReply(t *testing.T) {
	f := newFiler(t)
	fs := f.mount()
	top := fs.Root()
	add := func(name string, spec vfs.Spec) func() error {
		return func() error { _, err := fs.Make(root, top, name, spec); return err }
	}
	link := func(from, to string) func() error {
		return func() error {
			entry, err := fs.Lookup(root, top, from)
			must(t, err)
			_, err = fs.Link(root, entry.Handle, top, to)
			return err
		}
	}
	for i, step := range []struct {
		procedure uint32
		do        func() error
		want      syscall.Errno
	}{
		{nfs3.ProcCreate, add("file", vfs.Spec{Mode: syscall.S_IFREG | 0o644}), 0},
		{nfs3.ProcCreate, add("file", vfs.Spec{Mode: syscall.S_IFREG | 0o644}), syscall.EEXIST},
		{nfs3.ProcMkdir, add("dir", vfs.Spec{Mode: syscall.S_IFDIR | 0o755}), 0},
		{nfs3.ProcMkdir, add("file", vfs.Spec{Mode: syscall.S_IFDIR | 0o755}), syscall.EEXIST},
		{nfs3.ProcSymlink, add("link", vfs.Spec{Mode: syscall.S_IFLNK, Target: "a"}), 0},
		{nfs3.ProcSymlink, add("link", vfs.Spec{Mode: syscall.S_IFLNK, Target: "b"}), syscall.EEXIST},
		{nfs3.ProcMknod, add("fifo", vfs.Spec{Mode: syscall.S_IFIFO}), 0},
		{nfs3.ProcLink, link("file", "twin"), 0},
		{nfs3.ProcLink, link("fifo", "twin"), syscall.EEXIST},
		{nfs3.ProcRename, func() error { return fs.Rename(root, top, "fifo", top, "twin", vfs.Replace) }, 0},
		{nfs3.ProcLookup, func() error { return fs.Rename(root, top, "fifo", top, "twin", vfs.Replace) }, syscall.ENOENT},
		{nfs3.ProcRemove, func() error { return fs.Unlink(root, top, "twin") }, 0},
		{nfs3.ProcLookup, func() error { return fs.Unlink(root, top, "twin") }, syscall.ENOENT},
		{nfs3.ProcRmdir, func() error { return fs.Rmdir(root, top, "dir") }, 0},
	} {
		fs = f.mount() // one link would grow slower to redial with each crash
		crashed := f.crashAfter(step.procedure)
		equal(t, fmt.Sprint("step ", i), vfs.Errno(step.do()), step.want)
		equal(t, "the server crashed", crashed.Load(), true)
	}
	equal(t, "names", fmt.Sprint(names(t, fs, top)), "[file link]")
}

func TestAnOpenFileOutlivesItsNameItsDirectoryAndTheServer(t *testing.T) {
	f := newFiler(t)
	fs, other := f.mount(), f.mount()
	dir := mkdir(t, fs, "dir")
	first, h := create(t, fs, dir, "file", "kept")
	second, _, err := fs.Open(root, h, vfs.Read)
	must(t, err)

	f.crashAfter(nfs3.ProcRename)
	must(t, fs.Unlink(root, dir, "file"))
	equal(t, "names here", len(names(t, fs, dir)), 0)
	equal(t, "hidden as others hide", strings.HasPrefix(fmt.Sprint(names(t, other, dir)), "[.nfs"), true)
	must(t, fs.Rmdir(root, fs.Root(), "dir"))
	must(t, first.Close(vfs.Complete))
	equal(t, "contents", contents(t, second), "kept")
	equal(t, "hidden files", fs.Stats().HiddenFiles, 1)
	must(t, second.Close(vfs.Complete))
	equal(t, "names left on the server", fmt.Sprint(names(t, other, other.Root())), "[]")
}

func TestReplacingAnOpenFileNeverLeavesItsNameEmpty(t *testing.T) {
	f := newFiler(t)
	fs, other := f.mount(), f.mount()
	old, _ := create(t, fs, fs.Root(), "latest", "old")
	create(t, fs, fs.Root(), "next", "new")
	f.on(nfs3.ProcRename, func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		serve(req)
		if _, err := other.Lookup(root, other.Root(), "latest"); err != nil {
			t.Errorf("after a RENAME: %v", err)
		}
	})
	must(t, fs.Rename(root, fs.Root(), "next", fs.Root(), "latest", vfs.Replace))
	equal(t, "contents", contents(t, old), "old")
	must(t, old.Close(vfs.Complete))
	equal(t, "names", fmt.Sprint(names(t, other, other.Root())), "[latest]")
}

func TestARefusedRenameLeavesNoHiddenName(t *testing.T) {
	f := newFiler(t)
	fs, other := f.mount(), f.mount()
	create(t, fs, fs.Root(), "open", "kept")
	mkdir(t, fs, "dir")
	equal(t, "a directory over a file", vfs.Errno(fs.Rename(root, fs.Root(), "dir", fs.Root(), "open", vfs.Replace)), syscall.ENOTDIR)
	stranger := vfs.Cred{UID: 1000, GID: 1000}
	_, err := fs.Make(stranger, fs.Root(), "mine", vfs.Spec{Mode: syscall.S_IFREG})
	must(t, err)
	equal(t, "in a sticky directory", vfs.Errno(fs.Rename(stranger, fs.Root(), "mine", fs.Root(), "open", vfs.Replace)), syscall.EPERM)
	equal(t, "names", fmt.Sprint(names(t, other, other.Root())), "[open dir mine]")
}
