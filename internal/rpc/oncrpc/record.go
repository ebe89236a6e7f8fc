package oncrpc

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
)

// On a stream a message is a record: one or more fragments, each after a mark.
//
//	last fragment (1 bit) | length (31 bits) | length bytes
const (
	markBytes    = 4
	lastFragment = 1 << 31

	// A record that is merely too long is skipped and refused. One past this
	// bound is taken for another protocol, and ends the connection.
	maxRecordBytes = 4 * MaxPayloadBytes
	maxFragments   = 1 << 16

	// prefixBytes holds the longest header, and is read before anything is parsed.
	prefixBytes = 1024
	// readAheadBytes lets a 4 KiB write arrive in one system call. Longer
	// reads bypass the buffer.
	readAheadBytes = 5 << 10
	// A peer that moves this much of a payload is slow at worst, not stalled.
	progressBytes = 256 << 10
)

var errTooLong = errors.New("the message is too long")

// recordReader reads one record at a time. Read gives io.EOF at a record's end.
type recordReader struct {
	in        *bufio.Reader
	left      int // in this fragment
	last      bool
	size      int
	fragments int
	moved     func() // if set, is told of each progressBytes of a payload
}

func newRecordReader(in io.Reader) *recordReader {
	return &recordReader{in: bufio.NewReaderSize(in, readAheadBytes)}
}

// next waits for a record to begin. The one before must have been read whole.
func (r *recordReader) next() error {
	r.size, r.fragments = 0, 0
	return r.nextFragment()
}

func (r *recordReader) nextFragment() error {
	mark, err := r.in.Peek(markBytes)
	if err != nil {
		return cutShort(err)
	}
	word := binary.BigEndian.Uint32(mark)
	r.left, r.last = int(word&^lastFragment), word&lastFragment != 0
	r.size += r.left
	if r.fragments++; r.size > maxRecordBytes || r.fragments > maxFragments {
		return fmt.Errorf("%w: a record of %d bytes in %d fragments; the peer may not speak RPC", ErrMalformed, r.size, r.fragments)
	}
	_, err = r.in.Discard(markBytes)
	return err
}

var errPeerClosed = errors.New("the peer closed the connection")

// cutShort keeps the end of the stream from passing for the end of a record.
func cutShort(err error) error {
	if errors.Is(err, io.EOF) {
		return errPeerClosed
	}
	return err
}

func (r *recordReader) Read(p []byte) (int, error) {
	for r.left == 0 {
		if r.last {
			return 0, io.EOF
		}
		if err := r.nextFragment(); err != nil {
			return 0, err
		}
	}
	n, err := r.in.Read(p[:min(len(p), r.left)])
	r.left -= n
	return n, cutShort(err)
}

func (r *recordReader) ended() bool { return r.last && r.left == 0 }

// atMost returns the smaller of limit and what can be left of the record.
func (r *recordReader) atMost(limit int) int {
	if r.last {
		return min(limit, r.left)
	}
	return limit
}

// fill reads into p until it is full or the record ends.
func (r *recordReader) fill(p []byte) (int, error) {
	n, err := io.ReadFull(r, p)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = nil
	}
	return n, err
}

// extend appends up to more bytes of the record to buf.
func (r *recordReader) extend(buf []byte, more int) ([]byte, error) {
	more = r.atMost(more)
	buf = slices.Grow(buf, more)
	n, err := r.fill(buf[len(buf) : len(buf)+more])
	return buf[:len(buf)+n], err
}

// skip discards the rest of the record.
func (r *recordReader) skip() error {
	for !r.ended() {
		if r.left == 0 {
			if err := r.nextFragment(); err != nil {
				return err
			}
		}
		n, err := r.in.Discard(r.left)
		if r.left -= n; err != nil {
			return cutShort(err)
		}
	}
	return nil
}

// readBody extends body until locate finds its payload or the record ends.
// offset is where the payload starts, or -1; body may hold its first bytes.
func (r *recordReader) readBody(body []byte, limit int, locate PayloadLocator) (_ []byte, offset int, err error) {
	for {
		if locate != nil {
			if offset, ok := locate(body); ok && (offset <= len(body) || r.ended()) {
				return body, offset, nil
			}
		}
		switch {
		case len(body) > limit:
			return body, -1, errTooLong
		case r.ended():
			return body, -1, nil
		}
		if body, err = r.extend(body, min(max(len(body), prefixBytes), limit+1-len(body))); err != nil {
			return body, -1, err
		}
	}
}

// readPayload fills dst with begun, which was read with the body, and then
// from the record. It reports whether the record held that much.
func (r *recordReader) readPayload(dst, begun []byte) (whole bool, err error) {
	rest := dst[copy(dst, begun):]
	for ; r.moved != nil && len(rest) > progressBytes; rest = rest[progressBytes:] {
		if n, err := r.fill(rest[:progressBytes]); n < progressBytes {
			return false, err
		}
		r.moved()
	}
	n, err := r.fill(rest)
	return n == len(rest), err
}

// recordWriter sends records without copying them. It is safe for concurrent use.
type recordWriter struct {
	out   net.Conn
	moved func() // if set, is told of each progressBytes of a payload

	mu      sync.Mutex
	parts   [4][]byte
	buffers net.Buffers
}

// write sends a record. header starts with room for the mark.
func (w *recordWriter) write(header, body, payload []byte) error {
	padding := Padding(len(payload))
	binary.BigEndian.PutUint32(header, lastFragment|uint32(len(header)-markBytes+len(body)+len(payload)+len(padding)))
	w.mu.Lock()
	defer w.mu.Unlock()
	for ; w.moved != nil && len(payload) > progressBytes; header, body, payload = nil, nil, payload[progressBytes:] {
		if err := w.writev(header, body, payload[:progressBytes], nil); err != nil {
			return err
		}
		w.moved()
	}
	return w.writev(header, body, payload, padding)
}

func (w *recordWriter) writev(header, body, payload, padding []byte) error {
	w.parts = [...][]byte{header, body, payload, padding}
	defer clear(w.parts[:])
	if encrypted, ok := w.out.(*tlsConn); ok {
		return encrypted.writev(w.parts[:])
	}
	w.buffers = w.parts[:]
	_, err := w.buffers.WriteTo(w.out)
	return err
}
