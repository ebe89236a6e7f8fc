package oncrpc

import (
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/crfs/crfs/internal/sys/offheap"
)

// batchBytes is how much ciphertext one system call moves. crypto/tls alone
// would make one for each 16 KiB, and one for each part of a record.
const batchBytes = 256 << 10

// Connections borrow these while data moves, so that idle ones cost little.
var batches = sync.Pool{New: func() any { return new([batchBytes]byte) }}

// tlsConn is an encrypted stream.
type tlsConn struct {
	*tls.Conn
	socket *batchedSocket
}

// newTLSConn takes over a socket, from which begun has been read.
func newTLSConn(socket net.Conn, begun []byte, config *tls.Config, end func(net.Conn, *tls.Config) *tls.Conn) *tlsConn {
	batched := &batchedSocket{Conn: socket, unread: begun}
	return &tlsConn{end(batched, config), batched}
}

// Read keeps a stream that is cut within a TLS record from passing for the end of an RPC record.
func (c *tlsConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = io.EOF
	}
	return n, err
}

// Close sends no alert, which could block. Record marks show what was cut short.
func (c *tlsConn) Close() error { return c.socket.Close() }

// writev is for one caller at a time.
func (c *tlsConn) writev(parts [][]byte) (err error) {
	c.socket.cork()
	// A payload may be the medium's own memory, which here the kernel does not read for us.
	fault := offheap.Guard(func() {
		for _, part := range parts {
			if len(part) > 0 && err == nil {
				_, err = c.Write(part)
			}
		}
	})
	return cmp.Or(fault, err, c.socket.uncork())
}

// batchedSocket lies beneath crypto/tls.
type batchedSocket struct {
	net.Conn

	in     *[batchBytes]byte // holds unread, if it was borrowed
	unread []byte
	behind bool // the last read left more in the kernel

	mu  sync.Mutex // reading may send an alert or a key update
	out []byte     // nil unless corked
}

func (s *batchedSocket) Read(p []byte) (int, error) {
	if len(s.unread) == 0 && !s.behind {
		n, err := s.Conn.Read(p)
		s.behind = n == len(p)
		return n, err
	}
	var err error
	if len(s.unread) == 0 {
		var n int
		s.in = batches.Get().(*[batchBytes]byte)
		n, err = s.Conn.Read(s.in[:])
		s.unread, s.behind = s.in[:n], n == batchBytes
	}
	n := copy(p, s.unread)
	if s.unread = s.unread[n:]; len(s.unread) == 0 && s.in != nil {
		batches.Put(s.in)
		s.in, s.unread = nil, nil
	}
	return n, err
}

func (s *batchedSocket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.out == nil {
		return s.Conn.Write(p)
	}
	if len(s.out)+len(p) > batchBytes { // a TLS record is far smaller than a batch
		if _, err := s.Conn.Write(s.out); err != nil {
			return 0, err
		}
		s.out = s.out[:0]
	}
	s.out = append(s.out, p...)
	return len(p), nil
}

func (s *batchedSocket) cork() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out = batches.Get().(*[batchBytes]byte)[:0]
}

func (s *batchedSocket) uncork() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.Conn.Write(s.out)
	batches.Put((*[batchBytes]byte)(s.out[:batchBytes]))
	s.out = nil
	return err
}
