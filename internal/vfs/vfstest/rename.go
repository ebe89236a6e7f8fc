package vfstest

import (
	"syscall"

	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

var renameCases = []contractCase{
	{"RenameKeepsHandles", 0, testRenameKeepsHandles},
	{"RenameReplaces", 0, testRenameReplaces},
	{"RenameOntoItself", 0, testRenameOntoItself},
	{"RenameRefusals", 0, testRenameRefusals},
	{"RenameIsAtomic", 0, testRenameIsAtomic},
	{"RenameNoReplace", RenameNoReplace, testRenameNoReplace},
	{"RenameExchange", RenameExchange, testRenameExchange},
}

func testRenameKeepsHandles(t *tree) {
	from, to := t.mkdir(t.top, "from", 0o755), t.mkdir(t.top, "to", 0o755)
	dir := t.mkdir(from, "dir", 0o755)
	file := t.put(dir, "file", "contents")
	t.ok(t.rename(dir, "file", dir, "renamed"))
	t.ok(t.rename(from, "dir", to, "moved"))
	equal(t, "contents", t.get(file), "contents")
	equal(t, "handle", t.lookup(t.lookup(to, "moved"), "renamed"), file)
	equal(t, "new parent", t.lookup(dir, ".."), to)
	equal(t, "links of the parents", [2]uint32{t.attr(from).Nlink, t.attr(to).Nlink}, [2]uint32{2, 3})
	t.wantNames(from)
	t.wantNames(dir, "renamed")
}

func testRenameReplaces(t *tree) {
	old, fresh := t.put(t.top, "name", "old"), t.put(t.top, "temporary", "new")
	t.ok(t.rename(t.top, "temporary", t.top, "name"))
	equal(t, "handle", t.lookup(t.top, "name"), fresh)
	t.refused("the replaced file", errOf(t.fs.GetAttr(t.who, old)), syscall.ESTALE)

	t.ok(errOf(t.fs.Link(t.who, fresh, t.top, "twin")))
	t.symlink(t.top, "link", "anywhere")
	t.ok(t.rename(t.top, "link", t.top, "name"))
	equal(t, "links of a file that lost one name", t.attr(fresh).Nlink, 1)

	dir, empty := t.mkdir(t.top, "dir", 0o755), t.mkdir(t.top, "empty", 0o755)
	t.ok(t.rename(t.top, "dir", t.top, "empty"))
	equal(t, "directory handle", t.lookup(t.top, "empty"), dir)
	t.refused("the replaced directory", errOf(t.fs.GetAttr(t.who, empty)), syscall.ESTALE)
	equal(t, "links of the parent", t.attr(t.top).Nlink, 3)
	t.wantNames(t.top, "name", "twin", "empty")
}

func testRenameOntoItself(t *tree) {
	file := t.put(t.top, "a", "kept")
	t.ok(errOf(t.fs.Link(t.who, file, t.top, "b")))
	t.touch(t.mkdir(t.top, "dir", 0o755), "inner", 0o644)
	t.ok(t.rename(t.top, "a", t.top, "a"))
	t.ok(t.rename(t.top, "a", t.top, "b"))
	t.ok(t.rename(t.top, "dir", t.top, "dir"))
	t.wantNames(t.top, "a", "b", "dir")
	equal(t, "links", t.attr(file).Nlink, 2)
}

func testRenameRefusals(t *tree) {
	t.touch(t.top, "file", 0o644)
	t.mkdir(t.top, "empty", 0o755)
	full := t.mkdir(t.top, "full", 0o755)
	deep := t.mkdir(full, "deep", 0o755)
	t.refused("a missing source", t.rename(t.top, "missing", t.top, "file"), syscall.ENOENT)
	t.refused("file over directory", t.rename(t.top, "file", t.top, "empty"), syscall.EISDIR)
	t.refused("directory over file", t.rename(t.top, "empty", t.top, "file"), syscall.ENOTDIR)
	t.refused("over a full directory", t.rename(t.top, "empty", t.top, "full"), syscall.ENOTEMPTY)
	t.refused("over its parent", t.rename(full, "deep", t.top, "full"), syscall.ENOTEMPTY)
	t.refused("into itself", t.rename(t.top, "full", full, "x"), syscall.EINVAL)
	t.refused("into its descendant", t.rename(t.top, "full", deep, "x"), syscall.EINVAL)
	for _, dots := range []string{".", ".."} {
		t.refused("from "+dots, t.rename(deep, dots, t.top, "x"), syscall.EBUSY, syscall.EINVAL)
		t.refused("to "+dots, t.rename(t.top, "empty", deep, dots), syscall.EBUSY, syscall.EINVAL, syscall.EEXIST)
	}
	t.refused("an unknown mode", t.fs.Rename(t.who, t.top, "file", t.top, "x", 3), syscall.EINVAL, syscall.EOPNOTSUPP)
	t.wantNames(t.top, "file", "empty", "full")
	t.wantNames(full, "deep")
}

func testRenameIsAtomic(t *tree) {
	t.touch(t.top, "name", 0o644)
	stop, stopped := make(chan struct{}), make(chan struct{})
	defer func() { close(stop); <-stopped }()
	go func() {
		defer close(stopped)
		for !chans.Closed(stop) {
			// A source may find the old file and then be too late for its attributes.
			if err := t.tryLookup(t.top, "name"); err != nil && vfs.Errno(err) != syscall.ESTALE {
				t.Errorf("look-up during a rename: %v", err)
				return
			}
		}
	}()
	for range 20 {
		t.touch(t.top, "next", 0o644)
		t.ok(t.rename(t.top, "next", t.top, "name"))
	}
}

func testRenameNoReplace(t *tree) {
	a, b := t.touch(t.top, "a", 0o644), t.touch(t.top, "b", 0o644)
	t.refused("onto a name in use", t.fs.Rename(t.who, t.top, "a", t.top, "b", vfs.NoReplace), syscall.EEXIST)
	t.ok(t.fs.Rename(t.who, t.top, "a", t.top, "c", vfs.NoReplace))
	equal(t, "handles", [2]vfs.Handle{t.lookup(t.top, "c"), t.lookup(t.top, "b")}, [2]vfs.Handle{a, b})
}

func testRenameExchange(t *tree) {
	exchange := func(fromDir vfs.Handle, from string, toDir vfs.Handle, to string) error {
		return t.fs.Rename(t.who, fromDir, from, toDir, to, vfs.Exchange)
	}
	left, right := t.mkdir(t.top, "left", 0o755), t.mkdir(t.top, "right", 0o755)
	dir, file := t.mkdir(left, "a", 0o755), t.put(right, "b", "contents")
	t.touch(dir, "inner", 0o644)
	t.refused("with a missing name", exchange(left, "a", right, "missing"), syscall.ENOENT)
	t.refused("with its child", exchange(t.top, "left", left, "a"), syscall.EINVAL)
	t.refused("with its parent", exchange(left, "a", t.top, "left"), syscall.EINVAL)
	t.ok(exchange(right, "b", left, "a"))
	equal(t, "contents", t.get(file), "contents")
	equal(t, "new parent", t.lookup(dir, ".."), right)
	equal(t, "handles", [2]vfs.Handle{t.lookup(left, "a"), t.lookup(right, "b")}, [2]vfs.Handle{file, dir})
	equal(t, "links of the parents", [2]uint32{t.attr(left).Nlink, t.attr(right).Nlink}, [2]uint32{2, 3})
}
