// Package shm is a fabric between the processes of one host, with the semantics
// of an RDMA queue pair: keys, bounds, rights, ordering and receiver-not-ready.
//
// A connection is a Unix socket and a segment of shared memory. Messages and
// operations travel through two rings in the segment. The socket passes memfds,
// wakes an end that sleeps, and tells each end when the other has gone.
//
// The ends differ. The dialler registers memory by passing its sealed memfd,
// and grants ranges of it by filling slots in the segment. The acceptor shares
// nothing of its own, so it does every copy: its own READs and WRITEs on the
// calling goroutine, and the dialler's as it takes them from the ring.
//
// The acceptor trusts nothing in shared memory: it copies each descriptor before
// checking it, and never waits for the dialler while it holds anything. The
// dialler does trust the acceptor, which maps the whole of each memfd. Revoking
// a writable grant waits for a copy into it that is under way, even if the
// acceptor's process has been stopped in the middle of one.
package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// network keeps message boundaries, so a descriptor stays with its message.
const network = "unixpacket"

// maxPathBytes is what fits in a sockaddr_un.
const maxPathBytes = 107

var errProtocol = errors.New("the peer broke the shared-memory protocol")

// Fabric implements [fabric.Fabric].
type Fabric struct{ counters fabric.Counters }

var _ fabric.Fabric = (*Fabric)(nil)

// New returns a fabric with counters of its own.
func New() *Fabric { return &Fabric{} }

// Stats implements [fabric.Fabric].
func (f *Fabric) Stats() fabric.Stats { return f.counters.Stats() }

// Dial implements [fabric.Fabric].
func (f *Fabric) Dial(ctx context.Context, path string, private []byte, queue fabric.Queue) (fabric.Conn, error) {
	if err := errors.Join(checkPath(path), queue.Check(), fabric.CheckPrivate(private)); err != nil {
		return nil, err
	}
	opened, err := new(net.Dialer).DialContext(ctx, network, path)
	if err != nil {
		return nil, err
	}
	s, err := newSocket(opened.(*net.UnixConn))
	if err != nil {
		return nil, err
	}
	welcome, segment, err := greet(ctx, s, control{kind: controlHello, value: uint32(queue.MessageBytes), data: private})
	if err != nil {
		s.close()
		return nil, fmt.Errorf("connect to %s: %w", path, err)
	}
	c := newConn(&f.counters, s, segment, toAcceptor, newBuffers(queue), welcome)
	return newDialler(c), nil
}

// greet sends hello, and maps the segment that comes with the answer.
func greet(ctx context.Context, s *socket, hello control) (control, *segment, error) {
	if err := s.send(hello, noFile); err != nil {
		return control{}, nil, err
	}
	stop := context.AfterFunc(ctx, s.interrupt)
	answer, fd, err := s.receive()
	defer closeFile(fd)
	switch {
	case !stop():
		return control{}, nil, context.Cause(ctx)
	case err != nil:
		return control{}, nil, err
	case answer.kind == controlReject:
		return control{}, nil, fmt.Errorf("%w: %s", fabric.ErrRejected, answer.data)
	case answer.kind != controlWelcome || answer.value < 1 || answer.value > fabric.MaxMessageBytes:
		return control{}, nil, errProtocol
	}
	segment, err := mapSegment(fd, int(answer.value))
	return answer, segment, err
}

func checkPath(path string) error {
	if path == "" || len(path) > maxPathBytes {
		return fmt.Errorf("the socket path %q must be 1 to %d bytes long; choose a shorter one", path, maxPathBytes)
	}
	return nil
}

// longAgo is a deadline that has passed.
var longAgo = time.Unix(1, 0)
