//go:build compat

package compat

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

const (
	largeBytes = 5<<20 + 17 // more than a chunk
	holeBytes  = 3<<20 + 5
)

var stamp = time.Unix(1_700_000_000, 123_456_789)

func putFile(t *testing.T, path string, data []byte) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, data, 0o644))
}

func expectFile(t *testing.T, path string, want []byte) {
	t.Helper()
	got, err := os.ReadFile(path)
	check(t, err)
	if !bytes.Equal(got, want) {
		t.Fatalf("%s holds %d bytes that are not the %d written", path, len(got), len(want))
	}
}

func expectEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func appendTo(t *testing.T, path, text string) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	check(t, err)
	_, err = file.WriteString(text)
	check(t, errors.Join(err, file.Close()))
}

// putTree makes one of each kind of file, by each kind of change.
func putTree(t *testing.T, dir string, seed uint64) {
	t.Helper()
	putFile(t, dir+"/large", testenv.Bytes(seed, largeBytes))
	putFile(t, dir+"/removed", []byte("removed"))
	putFile(t, dir+"/new", []byte("small, and cut here"))
	putFile(t, dir+"/sub/sparse", nil)
	check(t, errors.Join(
		os.Remove(dir+"/removed"),
		os.Truncate(dir+"/new", int64(len("small"))),
		os.Rename(dir+"/new", dir+"/small"),
		os.Link(dir+"/small", dir+"/sub/hard"),
		os.Symlink("../small", dir+"/sub/soft"),
		unix.Setxattr(dir+"/small", "user.note", []byte("noted"), 0),
		os.Chmod(dir+"/small", 0o640),
		os.Chtimes(dir+"/small", stamp, stamp),
		os.Truncate(dir+"/sub/sparse", holeBytes),
	))
	appendTo(t, dir+"/sub/sparse", "end")
}

func expectTree(t *testing.T, dir string, seed uint64) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	check(t, err)
	expectEqual(t, "the entries of "+dir, fmt.Sprint(entries), "[- large - small d sub/]")
	expectFile(t, dir+"/large", testenv.Bytes(seed, largeBytes))
	expectFile(t, dir+"/sub/sparse", append(make([]byte, holeBytes), "end"...))
	expectFile(t, dir+"/sub/soft", []byte("small"))

	note := make([]byte, 64)
	length, noteErr := unix.Getxattr(dir+"/small", "user.note", note)
	small, smallErr := os.Stat(dir + "/small")
	hard, hardErr := os.Stat(dir + "/sub/hard")
	target, softErr := os.Readlink(dir + "/sub/soft")
	check(t, errors.Join(noteErr, smallErr, hardErr, softErr))
	expectEqual(t, "the xattr", string(note[:length]), "noted")
	expectEqual(t, "the mode", small.Mode(), 0o640)
	expectEqual(t, "the mtime", small.ModTime().UnixNano(), stamp.UnixNano())
	expectEqual(t, "the hard link is the same file", os.SameFile(small, hard), true)
	expectEqual(t, "the symbolic link", target, "../small")
}

const holderVariable = "_CRFS_HOLD"

// holder is a job with a locked file and an unlinked one open. It is a process
// of its own: a server that the test starts would inherit the test's files, and
// wait for itself as its exec closed them.
type holder struct {
	*rig.Process
	t *testing.T
}

func hold(t *testing.T, path string) holder {
	t.Helper()
	self, err := os.Executable()
	check(t, err)
	h := holder{rig.Launch{Env: []string{holderVariable + "=1"}}.Start(t, self, path), t}
	rig.Eventually(t, "the job holds its locks", func() bool { return h.Log() != "" })
	expectEqual(t, "the job says", h.Log(), "held\n")
	return h
}

// finish has the job write to its files again, and end.
func (h holder) finish() {
	h.t.Helper()
	h.Signal(unix.SIGUSR1)
	if result := h.Wait(); result.Code != 0 {
		h.t.Fatalf("the job failed: %+v", result)
	}
}

const heldText = "before after"

func holdUntilSignalled(path string) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGUSR1)
	locked, lockedErr := os.Create(path)
	unlinked, unlinkedErr := os.Create(path + ".unlinked")
	if err := errors.Join(lockedErr, unlinkedErr, os.Remove(path+".unlinked")); err != nil {
		return err
	}
	both := io.MultiWriter(locked, unlinked)
	before, after, _ := strings.Cut(heldText, " ")
	flockErr := unix.Flock(int(locked.Fd()), unix.LOCK_EX)
	rangeErr := unix.FcntlFlock(locked.Fd(), unix.F_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK, Start: 10, Len: 20})
	_, err := io.WriteString(both, before)
	// The locked file's bytes stay buffered.
	if err := errors.Join(flockErr, rangeErr, err, unlinked.Sync()); err != nil {
		return err
	}
	fmt.Println("held")
	<-signals
	_, writeErr := io.WriteString(both, " "+after)
	syncErr := unlinked.Sync()
	text, err := io.ReadAll(io.NewSectionReader(unlinked, 0, 100))
	if err == nil && string(text) != heldText {
		err = fmt.Errorf("the unlinked file holds %q", text)
	}
	return errors.Join(writeErr, syncErr, err, locked.Close(), unlinked.Close())
}

// expectHeld requires that a holder's locks, and no others, are met at path.
func expectHeld(t *testing.T, path string) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	check(t, err)
	defer func() { check(t, file.Close()) }()
	// This also sits out a grace period, in which every lock is refused.
	check(t, unix.FcntlFlock(file.Fd(), unix.F_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK, Len: 10}))
	lock := unix.Flock_t{Type: unix.F_RDLCK}
	check(t, unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock))
	expectEqual(t, "the type, start and length of the lock", [3]int64{int64(lock.Type), lock.Start, lock.Len}, [3]int64{unix.F_WRLCK, 10, 20})
	expectEqual[error](t, "a second flock", unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EAGAIN)
}

// expectReleased requires that a holder's locks go, and that its writes stay.
func expectReleased(t *testing.T, path string) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	check(t, err)
	defer func() { check(t, file.Close()) }()
	rig.Eventually(t, "the locks are free", func() bool {
		return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil &&
			unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}) == nil
	})
	expectFile(t, path, []byte(heldText))
}

// damage changes the place in a store that holds these bytes of a file.
func damage(t *testing.T, store string, stored []byte) {
	t.Helper()
	image, err := os.ReadFile(store)
	check(t, err)
	expectEqual(t, "copies of the bytes to damage", bytes.Count(image, stored), 1)
	file, err := os.OpenFile(store, os.O_WRONLY, 0)
	check(t, err)
	_, err = file.WriteAt([]byte{^stored[0]}, int64(bytes.Index(image, stored)))
	check(t, errors.Join(err, file.Close()))
}
