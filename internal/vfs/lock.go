package vfs

import "math"

// Locker is a [File] whose source holds locks for all its clients. Neither
// method waits: a caller that must block tries again, and so holds nothing at
// the server meanwhile.
type Locker interface {
	// SetLock takes, changes or drops a lock. A conflict is EAGAIN.
	SetLock(lock Lock) error
	// TestLock returns a lock that conflicts, or one of type Unlocked.
	TestLock(lock Lock) (Lock, error)
}

// LockType is the strength of a lock.
type LockType uint8

// The lock types.
const (
	Unlocked LockType = iota
	Shared
	Exclusive
)

// LockToEnd is the Last of a lock that reaches past any end of the file.
const LockToEnd = math.MaxInt64

// Lock is an advisory lock on the bytes First to Last, inclusive. It belongs
// to its owner and the file, not to the open through which it was taken.
type Lock struct {
	Type        LockType
	Flock       bool   // an flock(2) lock does not conflict with an fcntl(2) lock
	Owner       uint64 // unique within one client
	PID         uint32 // only for TestLock's answer
	UID         uint32 // of who opened the file; only a server sets it, for its status
	First, Last int64
}
