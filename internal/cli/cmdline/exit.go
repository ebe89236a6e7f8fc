package cmdline

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// ExitCode is a program's status. Scripts rely on these numbers.
type ExitCode int

// The exit codes of both programs.
const (
	OK           ExitCode = 0
	Failed       ExitCode = 1
	BadUsage     ExitCode = 2
	Unreachable  ExitCode = 3 // the server or the mount did not answer
	NoCheckpoint ExitCode = 4
	Damaged      ExitCode = 5
	Busy         ExitCode = 6 // a mount, store or file is in use
)

type codedError struct {
	error
	code ExitCode
}

func (e codedError) Unwrap() error { return e.error }

// WithCode makes err end the program with code. It passes nil through.
func WithCode(code ExitCode, err error) error {
	if err == nil {
		return nil
	}
	return codedError{err, code}
}

var errReported = errors.New("already reported")

// Reported ends the program with code and no message: the cause has been shown.
func Reported(code ExitCode) error { return WithCode(code, errReported) }

// Usage marks err as a mistake in the command line.
func Usage(err error) error { return WithCode(BadUsage, err) }

// CodeOf returns the exit code that err calls for.
func CodeOf(err error) ExitCode {
	if coded, ok := errors.AsType[codedError](err); ok {
		return coded.code
	}
	switch {
	case err == nil:
		return OK
	case errors.Is(err, vfs.ErrUnreachable):
		return Unreachable
	case errors.Is(err, medium.ErrInUse), errors.Is(err, syscall.EBUSY):
		return Busy
	case errors.Is(err, vfs.ErrStoreDamaged):
		return Damaged
	default:
		return Failed
	}
}

func usageError(command string, err error) error {
	return Usage(fmt.Errorf("%w; see '%s --help'", err, command))
}
