package dirfs

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

var _ vfs.Locker = (*file)(nil)

// lockOwner gets an open file description of its own, since the backend's OFD
// and flock(2) locks belong to descriptions.
type lockOwner struct {
	owner uint64
	flock bool
}

var (
	fcntlTypes = [...]int16{vfs.Unlocked: unix.F_UNLCK, vfs.Shared: unix.F_RDLCK, vfs.Exclusive: unix.F_WRLCK}
	flockTypes = [...]int{vfs.Unlocked: unix.LOCK_UN, vfs.Shared: unix.LOCK_SH, vfs.Exclusive: unix.LOCK_EX}
)

func (f *file) SetLock(lock vfs.Lock) error {
	return f.withLockFD(lock, true, func(fd int) (err error) {
		if lock.Flock {
			err = unix.Flock(fd, flockTypes[lock.Type]|unix.LOCK_NB)
		} else if err = unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, byteRange(lock)); errors.Is(err, unix.EACCES) {
			err = unix.EAGAIN
		}
		return err
	})
}

func (f *file) TestLock(lock vfs.Lock) (vfs.Lock, error) {
	if lock.Flock {
		return vfs.Lock{}, unix.EOPNOTSUPP // Linux has no such question
	}
	found := byteRange(lock)
	err := f.withLockFD(lock, false, func(fd int) error {
		return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, found)
	})
	if err != nil || found.Type == unix.F_UNLCK {
		return vfs.Lock{}, err
	}
	conflict := vfs.Lock{Type: vfs.Shared, PID: uint32(max(found.Pid, 0)), First: found.Start, Last: vfs.LockToEnd}
	if found.Type == unix.F_WRLCK {
		conflict.Type = vfs.Exclusive
	}
	if found.Len > 0 {
		conflict.Last = found.Start + found.Len - 1
	}
	return conflict, nil
}

func byteRange(lock vfs.Lock) *unix.Flock_t {
	span := &unix.Flock_t{Start: lock.First}
	if int(lock.Type) < len(fcntlTypes) {
		span.Type = fcntlTypes[lock.Type]
	}
	if lock.Last != vfs.LockToEnd {
		span.Len = lock.Last - lock.First + 1
	}
	return span
}

// withLockFD runs call on the owner's description, which it opens on first use
// and keeps while it may hold a lock. sets says that call applies the lock.
func (f *file) withLockFD(lock vfs.Lock, sets bool, call func(fd int) error) error {
	if lock.Type > vfs.Exclusive || !lock.Flock && (lock.First < 0 || lock.Last < lock.First) {
		return unix.EINVAL
	}
	f.closing.RLock()
	defer f.closing.RUnlock()
	if f.fd < 0 {
		return unix.EBADF
	}
	n, owner := f.node, lockOwner{lock.Owner, lock.Flock}
	n.mu.Lock()
	defer n.mu.Unlock()
	fd, known := n.lockFDs[owner]
	if !known && lock.Type == vfs.Unlocked {
		return nil
	}
	if !known {
		var err error
		if fd, err = f.openForLocks(); err != nil {
			return err
		}
		if n.lockFDs == nil {
			n.lockFDs = map[lockOwner]int{}
		}
		n.lockFDs[owner] = fd
	}
	err := call(fd)
	keep := known
	if sets && err == nil {
		whole := lock.Flock || lock.First == 0 && lock.Last == vfs.LockToEnd
		keep = lock.Type != vfs.Unlocked || !whole
	}
	if !keep {
		release(fd)
		delete(n.lockFDs, owner)
	}
	return err
}

// openForLocks prefers both rights, as the owner may go on to take either type
// of lock through another open.
func (f *file) openForLocks() (fd int, err error) {
	for _, flags := range []int{unix.O_RDWR, openFlags(f.access)} {
		err = f.fs.asEither(f.who, func() (err error) {
			fd, err = reopen(f.fd, flags)
			return err
		})
		if err == nil {
			break
		}
	}
	return fd, err
}
