package fabric

import (
	"errors"
	"fmt"
	"math"
)

// Why a connection ended. Only the end that caused it is sure to learn of
// ErrAccess, and only one of the ends of ErrNotReady.
var (
	// ErrClosed is wrapped by every error of a connection that has ended.
	ErrClosed   = errors.New("connection closed")
	ErrAccess   = errors.New("remote access error: wrong key, range or right")
	ErrNotReady = errors.New("receiver not ready: a message found no free buffer")
)

// Failures that leave a connection as it was.
var (
	// ErrUnregistrable means that the bytes must be copied to other memory.
	ErrUnregistrable = errors.New("this memory cannot be registered")
	// ErrLimit means that releasing other regions or grants may help.
	ErrLimit = errors.New("too much memory is registered")
	// ErrTooLong means that the bytes do not fit the message or the Remote.
	ErrTooLong = errors.New("the data does not fit")
)

// Failures to connect.
var (
	ErrRejected = errors.New("the server refused the connection")
	// ErrUnavailable means that this build or host cannot use the fabric at
	// all, so that trying again is useless.
	ErrUnavailable = errors.New("RDMA is not available")
)

// Ended returns the error of a connection that cause has ended.
func Ended(cause error) error {
	if errors.Is(cause, ErrClosed) {
		return cause
	}
	return fmt.Errorf("%w: %w", ErrClosed, cause)
}

// Check reports whether a fabric can be asked for q.
func (q Queue) Check() error {
	if q.MessageBytes < 1 || q.MessageBytes > MaxMessageBytes || q.Receives < 1 || q.ReceivesPerConn < 0 {
		return fmt.Errorf("cannot post %d receives of %d bytes: ask for at least one, of 1 to %d bytes",
			q.Receives, q.MessageBytes, MaxMessageBytes)
	}
	return nil
}

// CheckPrivate reports whether private data can be sent.
func CheckPrivate(private []byte) error {
	if len(private) > MaxPrivateBytes {
		return fmt.Errorf("%w: private data of %d bytes passes the limit of %d", ErrTooLong, len(private), MaxPrivateBytes)
	}
	return nil
}

// CheckFits reports whether sizeBytes can be moved to or from r.
func CheckFits(sizeBytes int, r Remote) error {
	if sizeBytes > int(r.Length) {
		return fmt.Errorf("%w: %d bytes in a remote range of %d", ErrTooLong, sizeBytes, r.Length)
	}
	return nil
}

// CheckGrant reports whether memory can be named by a Remote.
func CheckGrant(memory []byte) error {
	if len(memory) == 0 || len(memory) > math.MaxUint32 {
		return fmt.Errorf("%w: a grant of %d bytes must be 1 byte to 4 GiB", ErrTooLong, len(memory))
	}
	return nil
}

// CheckMessage reports whether sizeBytes can be copied into a message.
func CheckMessage(sizeBytes, messageBytes int) error {
	if sizeBytes > messageBytes {
		return fmt.Errorf("%w: %d bytes in a message of %d", ErrTooLong, sizeBytes, messageBytes)
	}
	return nil
}
