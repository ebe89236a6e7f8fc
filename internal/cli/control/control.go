// Package control carries commands from the crfs program to the process that
// serves a mount.
//
// They travel over a Unix socket where one can be reached and trusted, and
// otherwise through the mount itself, as extended attributes. Either way each
// end learns from the kernel who the other is. One connection carries one call,
// in gob, because file names need not be valid UTF-8.
package control

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// ErrNoProcess means that a mount is in place but nothing serves it.
var ErrNoProcess = errors.New("the mount's process does not answer")

// Command is a call that a mount's process answers. Declare each once, and use
// it on both ends.
type Command[Request, Response any] struct {
	Name string
	// Errors are those that errors.Is must still find after the trip, besides
	// errnos and vfs.ErrUnreachable.
	Errors []error
	// ReadOnly tells which requests change nothing, and so may come through a
	// read-only mount. If it is nil, the command travels only by socket.
	ReadOnly func(Request) bool
}

// outcome precedes every response. Its zero value is success.
type outcome struct {
	Message string
	Errno   syscall.Errno
	Causes  []string
	Gone    bool // the process has outlived its mount, and did nothing
}

type remoteError struct {
	message string
	causes  []error
}

func (e remoteError) Error() string   { return e.message }
func (e remoteError) Unwrap() []error { return e.causes }

func (c Command[_, _]) knownErrors() []error {
	return append(slices.Clip(c.Errors), vfs.ErrUnreachable)
}

func (c Command[_, _]) pack(err error) outcome {
	if err == nil {
		return outcome{}
	}
	packed := outcome{Message: err.Error()}
	packed.Errno, _ = errors.AsType[syscall.Errno](err)
	for _, known := range c.knownErrors() {
		if errors.Is(err, known) {
			packed.Causes = append(packed.Causes, known.Error())
		}
	}
	return packed
}

func (c Command[_, _]) unpack(packed outcome) error {
	if packed.Message == "" {
		return nil
	}
	causes := slices.DeleteFunc(c.knownErrors(), func(known error) bool { return !slices.Contains(packed.Causes, known.Error()) })
	if packed.Errno != 0 {
		causes = append(causes, packed.Errno)
	}
	return remoteError{packed.Message, causes}
}

// Call runs the command in the process of mount. If that process is gone, or
// ctx ends first, the error wraps vfs.ErrUnreachable.
func (c Command[Request, Response]) Call(ctx context.Context, mount Mount, request Request) (Response, error) {
	var response, none Response
	if ctx.Err() != nil {
		return none, noAnswer(mount)
	}
	// A system call on a mount cannot time out, so it is left behind.
	done := make(chan error, 1)
	go func() { done <- c.exchange(ctx, mount, request, &response) }()
	select {
	case err := <-done:
		return response, err
	case <-ctx.Done():
		return none, noAnswer(mount)
	}
}

func (c Command[Request, Response]) exchange(ctx context.Context, mount Mount, request Request, response *Response) error {
	conn, err := c.connect(ctx, mount, request)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }() // the answer has been read
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	var packed outcome
	out, in := gob.NewEncoder(conn), gob.NewDecoder(conn)
	if err = errors.Join(out.Encode(c.Name), out.Encode(&request)); err == nil {
		err = in.Decode(&packed)
	}
	if err == nil && packed.Message == "" {
		err = in.Decode(response)
	}
	switch {
	case err == nil && packed.Gone:
		return noProcess(mount)
	case err == nil:
		return c.unpack(packed)
	case ctx.Err() != nil:
		return noAnswer(mount)
	default:
		return remoteError{fmt.Sprintf("the process of %s broke off: %v", mount.Dir, err), []error{vfs.ErrUnreachable}}
	}
}

// connect prefers the socket, which does not keep the mount busy. A user
// namespace renumbers users, so there another could pass for the mount's owner,
// and the socket is only for a mount that carries no commands.
func (c Command[Request, _]) connect(ctx context.Context, mount Mount, request Request) (io.ReadWriteCloser, error) {
	if c.ReadOnly == nil {
		return dialSocket(mount)
	}
	socketFirst := !inUserNamespace()
	if socketFirst {
		if conn, err := dialSocket(mount); !errors.Is(err, ErrNoProcess) {
			return conn, err
		}
	}
	conn, err := dialMount(ctx, mount, !c.ReadOnly(request))
	switch {
	case !errors.Is(err, errNotCarried):
		return conn, err
	case socketFirst:
		return nil, noProcess(mount)
	}
	return dialSocket(mount)
}

func noAnswer(mount Mount) error {
	return fmt.Errorf("%s gave no answer in time: %w", mount.Dir, vfs.ErrUnreachable)
}

func noProcess(mount Mount) error {
	message := fmt.Sprintf("%s: %v; it has ended, or cannot be reached from this namespace", mount.Dir, ErrNoProcess)
	return remoteError{message, []error{ErrNoProcess, vfs.ErrUnreachable}}
}
