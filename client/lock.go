package client

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"

	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/internal/vfs/locks"
)

// LockMode says whether others may hold a lock at the same time.
type LockMode uint8

// The modes of a lock.
const (
	Shared    = LockMode(vfs.Shared)
	Exclusive = LockMode(vfs.Exclusive)
)

// Lock takes an advisory lock on the whole file, and waits until it is free or
// ctx ends. The lock belongs to this File, and Close drops it. Its holder sees
// all that earlier holders wrote.
//
// It is an flock(2) lock, so it does not conflict with a lock on a range, and a
// change of mode that fails or is cancelled may lose the old lock.
func (f *File) Lock(ctx context.Context, mode LockMode) error {
	return f.lock(ctx, wholeFile(vfs.LockType(mode)), true)
}

// TryLock is Lock, but returns false at once if another holder is in the way.
func (f *File) TryLock(mode LockMode) (bool, error) {
	return granted(f.lock(context.Background(), wholeFile(vfs.LockType(mode)), false))
}

// Unlock drops the lock on the whole file. It does so even if it reports that
// data written under the lock was lost.
func (f *File) Unlock() error { return f.unlock(wholeFile(vfs.Unlocked)) }

// LockRange is Lock for length bytes from offset, or with a length of 0 for all
// that follow. It is the open file description lock of fcntl(2): Shared needs
// a File that reads, and Exclusive one that writes. If it fails or is cancelled,
// the File gains nothing and keeps the ranges that it had.
func (f *File) LockRange(ctx context.Context, mode LockMode, offset, length int64) error {
	return f.lock(ctx, byteRange(vfs.LockType(mode), offset, length), true)
}

// TryLockRange is LockRange, but returns false at once if another holder is in the way.
func (f *File) TryLockRange(mode LockMode, offset, length int64) (bool, error) {
	return granted(f.lock(context.Background(), byteRange(vfs.LockType(mode), offset, length), false))
}

// UnlockRange is Unlock for a range, which need not match one that was locked.
func (f *File) UnlockRange(offset, length int64) error {
	return f.unlock(byteRange(vfs.Unlocked, offset, length))
}

func wholeFile(strength vfs.LockType) vfs.Lock {
	return vfs.Lock{Type: strength, Flock: true, Last: vfs.LockToEnd}
}

// byteRange leaves Last below First if the length is negative or too great.
func byteRange(strength vfs.LockType, offset, length int64) vfs.Lock {
	lock := vfs.Lock{Type: strength, First: offset, Last: offset + length - 1}
	if length == 0 {
		lock.Last = vfs.LockToEnd
	} else if length < 0 {
		lock.Last = -1
	}
	return lock
}

func granted(err error) (bool, error) {
	if vfs.Errno(err) == syscall.EAGAIN {
		return false, nil
	}
	return err == nil, err
}

// lockOwner is a File as a holder of locks. Most files never are one.
type lockOwner struct {
	once sync.Once
	id   uint64
	// turn holds a token through each try, and through the undoing of one that
	// was cancelled, which would otherwise drop a later lock. It guards ranges.
	turn   chan struct{}
	ranges *locks.Table[struct{}] // those that the caller knows it holds
}

func (o *lockOwner) takeTurn(ctx context.Context) error {
	o.once.Do(func() {
		o.id, o.turn = rand.Uint64(), make(chan struct{}, 1)
		o.ranges = locks.New[struct{}](locks.Limits{Total: math.MaxInt, PerClient: math.MaxInt})
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	select {
	case o.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (o *lockOwner) endTurn() { <-o.turn }

func (o *lockOwner) record(lock vfs.Lock) error {
	if lock.Flock {
		return nil
	}
	return o.ranges.Set(struct{}{}, 0, lock)
}

// undo returns the calls that give back what a lock has added to the record.
func (o *lockOwner) undo(lock vfs.Lock) (calls []vfs.Lock) {
	weaken := func(to vfs.LockType, first, last int64) {
		if to < lock.Type && first <= last {
			calls = append(calls, vfs.Lock{Type: to, Flock: lock.Flock, Owner: o.id, First: first, Last: last})
		}
	}
	var held []vfs.Lock
	if !lock.Flock {
		held = o.ranges.HeldOn(struct{}{}, 0)
		slices.SortFunc(held, func(a, b vfs.Lock) int { return cmp.Compare(a.First, b.First) })
	}
	next := lock.First
	for _, old := range held {
		weaken(vfs.Unlocked, next, min(old.First-1, lock.Last))
		weaken(old.Type, max(old.First, next), min(old.Last, lock.Last))
		if old.Last >= lock.Last {
			return calls
		}
		next = max(next, old.Last+1)
	}
	weaken(vfs.Unlocked, next, lock.Last)
	return calls
}

func (f *File) lock(ctx context.Context, lock vfs.Lock, wait bool) error {
	switch {
	case lock.Type != vfs.Shared && lock.Type != vfs.Exclusive, lock.First < 0, lock.Last < lock.First:
		return pathError("lock", f.name, syscall.EINVAL)
	case lock.Flock:
	case lock.Type == vfs.Shared && !f.file.Readable(), lock.Type == vfs.Exclusive && !f.file.Writable():
		return pathError("lock", f.name, syscall.EBADF)
	}
	var err error
	if !locks.Retry(ctx.Done(), func() bool {
		err = f.askForLock(ctx, lock)
		return !wait || vfs.Errno(err) != syscall.EAGAIN
	}) {
		err = context.Cause(ctx)
	}
	return pathError("lock", f.name, err)
}

// askForLock makes one try. A request cannot be taken back, so one that is
// granted after ctx has ended is undone.
func (f *File) askForLock(ctx context.Context, lock vfs.Lock) error {
	if err := f.owner.takeTurn(ctx); err != nil {
		return err
	}
	lock.Owner = f.owner.id
	answer := make(chan error) // unbuffered, so that both sides agree on whether it arrived
	go func() {
		err := f.file.SetLock(lock)
		select {
		case answer <- err:
		case <-ctx.Done():
			defer f.owner.endTurn()
			if err == nil {
				f.giveBack(lock)
			}
		}
	}()
	select {
	case err := <-answer:
		defer f.owner.endTurn()
		if err != nil {
			return err
		}
		return f.owner.record(lock)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (f *File) giveBack(lock vfs.Lock) {
	for _, call := range f.owner.undo(lock) {
		if err := f.file.SetLock(call); err != nil && !errors.Is(err, engine.ErrClosed) {
			f.client.log.Warn("a cancelled lock may be held until its file is closed", "file", f.name, "error", err)
		}
	}
}

func (f *File) unlock(lock vfs.Lock) error {
	err := f.owner.takeTurn(context.Background())
	if err == nil {
		defer f.owner.endTurn()
		lock.Owner = f.owner.id
		if err = f.owner.record(lock); err == nil {
			err = f.file.SetLock(lock)
		}
	}
	return pathError("unlock", f.name, err)
}
