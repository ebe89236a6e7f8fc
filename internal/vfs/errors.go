package vfs

import (
	"errors"
	"fmt"
	"syscall"
)

// Failures that callers act on. An application sees each as EIO.
var (
	// ErrChecksum means that bytes differ from what their writer summed.
	ErrChecksum = errors.New("checksum mismatch")
	// ErrLater defers a call: nothing was done, and the same call should be made
	// again soon. The store is making room, or the server is in its grace period.
	ErrLater = errors.New("the server is not ready for this yet")
	// ErrSessionLost means that the server gave this client up for dead, and
	// dropped its locks and open files.
	ErrSessionLost = errors.New("the session expired")
	// ErrUnreachable means that no server answered within the time-out.
	ErrUnreachable = errors.New("the server is unreachable")
	// ErrStoreDamaged means that the store's own structures fail their checks.
	ErrStoreDamaged = errors.New("the store is damaged")
)

// Errorf returns an error that wraps errno and says only what format does.
func Errorf(errno syscall.Errno, format string, args ...any) error {
	return &wordedError{errno, fmt.Sprintf(format, args...)}
}

type wordedError struct {
	errno syscall.Errno
	text  string
}

func (e *wordedError) Error() string { return e.text }
func (e *wordedError) Unwrap() error { return e.errno }

// Errno returns what an application should see for err: 0 for nil, the errno
// that it wraps, or else EIO.
func Errno(err error) syscall.Errno {
	if err == nil {
		return 0
	}
	// The errno of a socket says nothing about the file.
	if errors.Is(err, ErrUnreachable) || errors.Is(err, ErrSessionLost) {
		return syscall.EIO
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return syscall.EIO
}
