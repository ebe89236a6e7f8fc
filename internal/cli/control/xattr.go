package control

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A call through the mount is a series of attributes of the mount point, named
// system.crfs.CALL.STEP. The kernel passes a getxattr of a system attribute on
// with no lock, lookup or permission check, so it needs no server, and works on
// any directory that is bound anywhere. Each step is answered at once, since a
// process cannot exit while the mount holds a request of its.
const (
	reservedPrefix = "system.crfs."

	stepOpen = "open"
	// stepWritable is the one setxattr, which the kernel refuses on a read-only mount.
	stepWritable = "writable"
	// stepSend has a piece of the request after it, in base64.
	stepSend = "send"
	// stepReceive starts the call, and returns the next piece of the reply.
	stepReceive = "receive"

	pieceBytes = 150 // so that a name fits in 255
	firstPause = 200 * time.Microsecond
	maxPause   = 50 * time.Millisecond
)

var errNotCarried = errors.New("the mount carries no commands")

// IsReserved reports whether an extended attribute is a step of a call.
func (*Server) IsReserved(name string) bool { return strings.HasPrefix(name, reservedPrefix) }

// mountConn is the caller's end of a call through a mount.
type mountConn struct {
	ctx       context.Context
	dir, call string
}

func dialMount(ctx context.Context, mount Mount, toChange bool) (io.ReadWriteCloser, error) {
	c := mountConn{ctx, mount.Dir, reservedPrefix + rand.Text() + "."}
	_, err := c.step(stepOpen, make([]byte, 1))
	if err != nil && !isDead(err) && ctx.Err() == nil {
		return nil, errNotCarried
	}
	if err == nil && toChange {
		// The mount's process refuses the change, and so ends the call.
		if err = unix.Lsetxattr(c.dir, c.call+stepWritable, nil, 0); errors.Is(err, unix.EROFS) {
			err = nil
		}
	}
	switch {
	case err == nil:
		return c, nil
	case ctx.Err() != nil:
		return nil, noAnswer(mount)
	case isDead(err):
		return nil, noProcess(mount)
	}
	return nil, fmt.Errorf("send a change through %s: %w", mount.Dir, err)
}

func isDead(err error) bool {
	return errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED)
}

// step asks again for as long as the answer is "later".
func (c mountConn) step(name string, into []byte) (int, error) {
	for pause := firstPause; c.ctx.Err() == nil; pause = min(pause*3/2, maxPause) {
		length, err := unix.Lgetxattr(c.dir, c.call+name, into)
		if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return max(length, 0), err
		}
		time.Sleep(pause)
	}
	return 0, c.ctx.Err()
}

func (c mountConn) Write(data []byte) (sent int, err error) {
	for piece := range slices.Chunk(data, pieceBytes) {
		if _, err := c.step(stepSend+"."+base64.RawURLEncoding.EncodeToString(piece), make([]byte, 1)); err != nil {
			return sent, err
		}
		sent += len(piece)
	}
	return sent, nil
}

func (c mountConn) Read(into []byte) (int, error) { return c.step(stepReceive, into) }

// Close must not wait on the mount, whose process drops a call that goes silent.
func (mountConn) Close() error { return nil }
