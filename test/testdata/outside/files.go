package main

import (
	"context"
	"io/fs"
	"os"
	"syscall"
	"testing/fstest"
	"time"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/persist"
)

func files(h *host, writer, reader *client.Client) {
	fails(errorOf(persist.OpenMedium(h.path, 0)), persist.ErrInUse)

	check(writer.MkdirAll("a/b", 0o755))
	check(writer.WriteFile("a/b/file", []byte("contents"), 0o644))
	check(writer.Symlink("b/file", "a/soft"))
	check(writer.Link("a/b/file", "hard"))
	check(fstest.TestFS(reader.FS(), "a/b/file", "a/soft", "hard"))
	equal(must(reader.Readlink("a/soft")), "b/file")
	equal(must(reader.Lstat("a/soft")).Mode().Type(), fs.ModeSymlink)

	then := time.Unix(1e9, 5)
	check(writer.Truncate("hard", 7))
	check(writer.Chmod("hard", 0o600))
	check(writer.Chown("hard", -1, os.Getegid()))
	check(writer.Chtimes("hard", then, then))
	info := must(reader.Stat("a/soft"))
	equal(info.Mode(), 0o600)
	equal(info.ModTime(), then)
	equal(string(must(reader.ReadFile("a/soft"))), "content")

	check(writer.SetXattr("hard", "user.step", []byte("7"), 0))
	equal(must(reader.ListXattr("hard")), []string{"user.step"})
	equal(must(reader.GetXattr("hard", "user.step")), []byte("7"))
	check(writer.RemoveXattr("hard", "user.step"))
	fails(errorOf(reader.GetXattr("hard", "user.step")), syscall.ENODATA)

	var usage client.Usage = must(reader.StatFS())
	equal(0 < usage.FreeBytes && usage.FreeBytes <= usage.TotalBytes, true)
	check(writer.RemoveAll("a"))
	fails(errorOf(reader.Stat("a")), fs.ErrNotExist)
}

func locks(_ *host, one, other *client.Client) {
	first, second := must(one.Create("f")), must(other.Create("f"))
	check(first.Lock(ctx, client.Exclusive))
	equal(must(second.TryLock(client.Shared)), false)
	brief, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
	defer cancel()
	fails(second.Lock(brief, client.Shared), context.DeadlineExceeded)
	check(first.Unlock())
	check(second.Lock(ctx, client.Shared))

	check(first.LockRange(ctx, client.Exclusive, 0, 10))
	equal(must(second.TryLockRange(client.Exclusive, 9, 1)), false)
	check(first.UnlockRange(9, 1))
	equal(must(second.TryLockRange(client.Exclusive, 9, 0)), true)
	check(first.Close())
	check(second.Close())
}
