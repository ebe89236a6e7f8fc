package engine

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/mount/dirfs"
	"github.com/crfs/crfs/internal/vfs"
)

// tornFile returns an open file whose second half has been lost.
func (h *harness) tornFile(path string) *File {
	f := h.create(path)
	h.must(f.WriteAt([]byte("safe"), 0))
	h.must(f.Sync())
	h.spy.failAll("write", syscall.ENOSPC)
	h.must(f.WriteAt([]byte("lost"), 4))
	h.eventually("the write fails in the background", func() bool { return h.Stats().WriteFailures > 0 })
	h.spy.on(nil)
	return f
}

func (h *harness) rename(from, to string) error {
	return h.Rename(h.t.Context(), me, h.resolve(filepath.Dir(from)).Handle, filepath.Base(from),
		h.resolve(filepath.Dir(to)).Handle, filepath.Base(to), vfs.Replace)
}

func TestFailureStaysReported(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.tornFile("f")
	for range 2 {
		h.wantErr("write", f.WriteAt([]byte("more"), 8), syscall.ENOSPC)
		h.wantErr("sync", f.Sync(), syscall.ENOSPC)
		h.wantErr("flush", f.Flush(), syscall.ENOSPC)
		h.wantErr("flush of everything", h.Flush(), syscall.ENOSPC)
	}
	h.wantRead(f, 0, 4, []byte("safe"))
	if _, err := f.ReadAt(make([]byte, 8), 0); vfs.Errno(err) != syscall.EIO {
		t.Errorf("a read of the lost bytes gave %v", err)
	}
	h.wantErr("close", f.Close(), syscall.ENOSPC)
	if h.spy.lastOutcome() != vfs.Incomplete {
		t.Error("the source was told that the file is whole")
	}
	h.must(h.Flush())
	h.wantStored("f", []byte("safe"))
}

func TestFailureReachesEveryWriterButNotLaterOnes(t *testing.T) {
	h := newHarness(t, Config{})
	first := h.create("f")
	second := h.open("f", vfs.Write)
	h.spy.failAll("write", syscall.EDQUOT)
	h.must(second.WriteAt([]byte("lost"), 0))
	h.wantErr("close of the other open", first.Close(), syscall.EDQUOT)
	h.spy.on(nil)

	later, reader := h.open("f", vfs.Write), h.open("f", vfs.Read)
	h.wantErr("a reader's fsync", reader.Sync(), syscall.EDQUOT)
	h.must(reader.Close())
	_, err := later.Truncate(0)
	h.must(err)
	h.must(later.WriteAt([]byte("again"), 0))
	h.must(later.Close())

	// The kernel may release a file long after close(2).
	h.wantErr("close of the writer", second.Close(), syscall.EDQUOT)
	if h.spy.lastOutcome() != vfs.Complete {
		t.Error("a late close tore the file that was written afresh")
	}
	h.must(h.rename("f", "g"))
	h.wantStored("g", []byte("again"))
}

func TestFailedSyncIsNotRetried(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.create("f")
	h.must(f.WriteAt([]byte("data"), 0))
	h.spy.failAll("sync", syscall.EIO)
	h.wantErr("sync", f.Sync(), syscall.EIO)
	h.spy.on(nil)
	h.wantErr("a second sync", f.Sync(), syscall.EIO)
	h.wantErr("rename", h.rename("f", "g"), syscall.EIO)
	h.wantErr("close", f.Close(), syscall.EIO)
}

func TestChunksBehindAFailureAreNotSent(t *testing.T) {
	h := newHarness(t, Config{Workers: 1})
	gate := make(chan struct{})
	h.spy.on(func(e event) error {
		if isWrite(e) {
			<-gate
			return vfs.ErrUnreachable
		}
		return nil
	})
	f := h.create("f")
	h.must(f.WriteAt(filled('x', 2*miB), 0))
	close(gate)
	h.wantErr("close", f.Close(), vfs.ErrUnreachable)
	if got := h.spy.count("write"); got != 1 {
		t.Errorf("%d chunks each waited for a server that is gone", got)
	}
}

func TestRenameAndLinkMakeDurableFirst(t *testing.T) {
	for name, publish := range map[string]func(h *harness, f *File) error{
		"rename":           func(h *harness, _ *File) error { return h.rename("a/b/f", "f") },
		"rename directory": func(h *harness, _ *File) error { return h.rename("a", "z") },
		"exchange": func(h *harness, _ *File) error {
			return h.Rename(h.t.Context(), me, h.Root(), "old", h.Root(), "a", vfs.Exchange)
		},
		"link": func(h *harness, f *File) error {
			_, err := h.Link(h.t.Context(), me, f.Handle(), h.Root(), "f")
			return err
		},
	} {
		prepare := func(t *testing.T) *harness {
			h := newHarness(t, Config{})
			h.store("old", []byte("old"))
			h.store("a/b/other", nil)
			return h
		}
		untouched := func(h *harness) {
			h.wantStored("old", []byte("old"))
			h.stored("a/b/f")
			_, err := os.Lstat(filepath.Join(h.dir, "f"))
			h.wantErr("the new name", err, os.ErrNotExist)
		}
		t.Run(name, func(t *testing.T) {
			h := prepare(t)
			f := h.create("a/b/f")
			release := h.spy.hold(func(e event) bool { return e.op == "sync" })
			h.must(f.WriteAt([]byte("new"), 0))
			finish := h.blocked(name, func() error { return publish(h, f) })
			h.eventually("the file is being synced", func() bool { return h.spy.count("sync") > 0 })
			untouched(h)
			h.wantStored("a/b/f", []byte("new"))
			release()
			h.must(finish())
		})
		t.Run(name+" of a torn file", func(t *testing.T) {
			h := prepare(t)
			f := h.tornFile("a/b/f")
			h.wantErr("while it is open", publish(h, f), syscall.ENOSPC)
			h.wantErr("close", f.Close(), syscall.ENOSPC)
			h.wantErr("after its close", publish(h, f), syscall.ENOSPC)
			untouched(h)
		})
	}
}

func TestTearHindersNothingElse(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("good/deep/f", nil)
	h.store("bad/other", nil)
	h.wantErr("close", h.tornFile("bad/f").Close(), syscall.ENOSPC)
	h.must(h.rename("good", "better"))
	h.must(h.rename("bad/other", "other"))
	h.must(h.Unlink(me, h.resolve("bad").Handle, "f"))
	h.must(h.rename("bad", "mended"))
	if !h.lostWrites.empty() {
		t.Error("a removed file is still remembered")
	}
}

func TestRefusedWriteTearsAnEmptiedFileAgain(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.tornFile("f")
	_, err := f.Truncate(0)
	h.must(err)
	h.wantErr("write", f.WriteAt([]byte("again"), 0), syscall.ENOSPC)
	h.wantErr("rename", h.rename("f", "g"), syscall.ENOSPC)
	h.wantErr("close", f.Close(), syscall.ENOSPC)
}

// A directory forgets a file that nobody refers to, and then gives it a new handle.
func TestTearOutlivesTheLastReference(t *testing.T) {
	h := newHarness(t, Config{})
	tree := h.spy.FS.(*dirfs.FS)
	handles := tree.Stats().Handles
	h.store("good", []byte("good"))
	f := h.tornFile("tmp")
	h.wantErr("close", f.Close(), syscall.ENOSPC)
	h.Forget(f.Handle(), 1)
	h.wantErr("rename", h.rename("tmp", "good"), syscall.ENOSPC)
	h.wantStored("good", []byte("good"))

	h.must(h.Unlink(me, h.Root(), "tmp"))
	if left := tree.Stats().Handles - handles; left != 0 {
		t.Errorf("%d handles are left", left)
	}
}

func TestTearIsFoundBehindAnOlderOneWithItsInodeNumber(t *testing.T) {
	h := newHarness(t, Config{})
	h.store("dir/other", nil)
	f := h.tornFile("dir/f")
	h.lostWrites.add(lostWrite{cause: syscall.EDQUOT, handle: "long gone", ino: h.resolve("dir/f").Attr.Ino, writer: me})
	h.wantErr("rename", h.rename("dir", "done"), syscall.ENOSPC)
	h.wantErr("close", f.Close(), syscall.ENOSPC)
}

func TestTearDoesNotHinderAnotherUser(t *testing.T) {
	h := newSharedHarness(t)
	alice, bob := vfs.Cred{UID: 1001, GID: 1001}, vfs.Cred{UID: 1002, GID: 1002}
	private := func(who vfs.Cred, name string) vfs.Handle {
		entry, err := h.Make(who, h.Root(), name, vfs.Spec{Mode: syscall.S_IFDIR | 0o700})
		h.must(err)
		return entry.Handle
	}
	f, _, err := h.Create(alice, private(alice, "alice"), "f", 0o600, vfs.Write)
	h.must(err)
	h.spy.failAll("write", syscall.EDQUOT)
	h.must(f.WriteAt([]byte("lost"), 0))
	h.wantErr("close", f.Close(), syscall.EDQUOT)

	private(bob, "bob")
	h.must(h.Rename(h.t.Context(), bob, h.Root(), "bob", h.Root(), "done", vfs.Replace))
	h.wantErr("rename of what only the writer can list", h.Rename(h.t.Context(), bob, h.Root(), "alice", h.Root(), "a", vfs.Replace), syscall.EDQUOT)
}

// failThrough fails one kind of call through one open, as a lost session does.
func (h *harness) failThrough(f *File, op string, err error) {
	h.spy.on(func(e event) error {
		if e.op == op && e.file == f.source {
			return err
		}
		return nil
	})
}

func TestWritesOfALostOpenDoNotLandThroughANewerOne(t *testing.T) {
	h := newHarness(t, Config{})
	lost := h.create("f")
	h.failThrough(lost, "write", vfs.ErrSessionLost)
	fresh := h.open("f", vfs.Write)
	h.must(fresh.WriteAt([]byte("fresh"), 0))
	h.must(lost.WriteAt([]byte("stale"), 0))
	h.wantErr("close", lost.Close(), vfs.ErrSessionLost)
	_ = fresh.Close() // it fails unless its chunk left alone
	if string(h.stored("f")) == "stale" {
		t.Error("the lost open's write landed")
	}
}

// Linux tells of a failed write-back only the descriptors that were open by then.
func TestSyncOfANewerOpenDoesNotVouchForAnOlderOne(t *testing.T) {
	h := newHarness(t, Config{})
	older := h.create("f")
	h.must(older.WriteAt([]byte("data"), 0))
	h.failThrough(older, "sync", syscall.EIO)
	h.must(h.open("f", vfs.Write).Close())
	h.wantErr("rename", h.rename("f", "g"), syscall.EIO)
	h.wantErr("close", older.Close(), syscall.EIO)
}

func TestWriteDuringAFailingSyncIsNotDroppedSilently(t *testing.T) {
	h := newHarness(t, Config{})
	first := h.create("f")
	second := h.open("f", vfs.Write)
	h.spy.on(func(e event) error {
		if e.op != "sync" || e.file != first.source {
			return nil
		}
		return errors.Join(first.WriteAt([]byte("one "), 0), second.WriteAt([]byte("two"), 4), syscall.EIO)
	})
	h.wantErr("sync", first.Sync(), syscall.EIO)
	h.wantErr("close of the other open", second.Close(), syscall.EIO)
	h.wantErr("close", first.Close(), syscall.EIO)
}

func TestCloseOfTheEngineReportsALossToAClosedConnection(t *testing.T) {
	h := newHarness(t, Config{})
	h.spy.failAll("write", fmt.Errorf("%w: %w", vfs.ErrUnreachable, os.ErrClosed))
	h.must(h.create("f").WriteAt([]byte("lost"), 0))
	h.wantErr("close", h.Close(), vfs.ErrUnreachable)
}
