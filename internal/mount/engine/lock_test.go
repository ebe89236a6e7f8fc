package engine

import (
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/vfs"
)

func wholeFile(kind vfs.LockType, owner uint64) vfs.Lock {
	return vfs.Lock{Type: kind, Owner: owner, Last: vfs.LockToEnd}
}

func TestUnlockWaitsForWrites(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.create("f")
	h.must(f.SetLock(wholeFile(vfs.Exclusive, 1)))
	release := h.spy.hold(isWrite)
	h.must(f.WriteAt([]byte("under the lock"), 0))
	finish := h.blocked("unlock", func() error { return f.SetLock(wholeFile(vfs.Unlocked, 1)) })
	if held, err := f.TestLock(wholeFile(vfs.Shared, 2)); err != nil || held.Type != vfs.Exclusive {
		t.Errorf("the lock went before its writes: %+v, %v", held, err)
	}
	release()
	h.must(finish())
	h.wantStored("f", []byte("under the lock"))
}

func TestWaitingForALock(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.create("f")
	h.must(f.SetLock(wholeFile(vfs.Exclusive, 1)))
	h.wantErr("a try", f.SetLock(wholeFile(vfs.Shared, 2)), syscall.EAGAIN)

	cancel := make(chan struct{})
	interrupted := h.blocked("a wait", func() error { return f.AwaitLock(wholeFile(vfs.Shared, 2), cancel) })
	patient := h.blocked("a wait", func() error { return f.AwaitLock(wholeFile(vfs.Shared, 3), nil) })
	close(cancel)
	h.wantErr("an interrupted wait", interrupted(), syscall.EINTR)
	h.must(f.SetLock(wholeFile(vfs.Unlocked, 1)))
	h.must(patient())
}

func TestWhichCloseDropsWhichLock(t *testing.T) {
	h := newHarness(t, Config{})
	locker := h.create("f")
	other := h.open("f", vfs.Read|vfs.Write)
	flock := func(owner uint64) vfs.Lock {
		lock := wholeFile(vfs.Exclusive, owner)
		lock.Flock = true
		return lock
	}
	h.must(locker.SetLock(wholeFile(vfs.Exclusive, 1)))
	h.must(locker.SetLock(flock(1)))

	h.must(other.DropPOSIXLocks(2))
	h.wantErr("after a stranger's close", other.SetLock(wholeFile(vfs.Exclusive, 2)), syscall.EAGAIN)
	h.must(other.DropPOSIXLocks(1))
	h.must(other.SetLock(wholeFile(vfs.Exclusive, 2)))

	h.wantErr("flock while the open lasts", other.SetLock(flock(2)), syscall.EAGAIN)
	h.must(locker.Close())
	h.must(other.SetLock(flock(2)))
	h.wantErr("a lock through another open", other.SetLock(wholeFile(vfs.Shared, 3)), syscall.EAGAIN)
}

func TestAppendUnderALockFindsTheTrueEnd(t *testing.T) {
	h := newHarness(t, Config{})
	f := h.create("log")
	_, err := f.Append([]byte("mine "))
	h.must(err)
	h.must(f.Sync())
	h.store("log", []byte("mine theirs "))
	h.must(f.SetLock(wholeFile(vfs.Exclusive, 1)))
	_, err = f.Append([]byte("mine"))
	h.must(err)
	h.must(f.Close())
	h.wantStored("log", []byte("mine theirs mine"))
}
