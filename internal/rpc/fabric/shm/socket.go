package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"
)

// A control message is one packet on the socket, in the host's byte order:
//
//	0         4      8       12
//	| version | kind | value | data ...
type control struct {
	kind  controlKind
	value uint32
	data  []byte // when received, valid until the next receive
}

type controlKind uint32

const (
	controlHello   controlKind = iota + 1 // value: message size; data: private
	controlWelcome                        // the same, with the segment's memfd
	controlReject                         // data: the reason
	controlBell                           // look at the rings
	controlShare                          // value: an id for the memfd that comes with it
	controlShared                         // value: a shareResult
	controlUnshare                        // value: the id
)

const (
	protocolVersion     = 0x63726601 // "crf", 1
	controlHeaderBytes  = 12
	maxControlDataBytes = 244
	noFile              = -1
)

var (
	errPeerGone = errors.New("the peer hung up")
	errVersion  = errors.New("the peer speaks another version of the shared-memory protocol; run the same release at both ends")
	bellPacket  = control{kind: controlBell}.encode()
)

func (m control) encode() []byte {
	packet := make([]byte, 0, controlHeaderBytes+len(m.data))
	for _, word := range [...]uint32{protocolVersion, uint32(m.kind), m.value} {
		packet = binary.NativeEndian.AppendUint32(packet, word)
	}
	return append(packet, m.data[:min(len(m.data), maxControlDataBytes)]...)
}

// socket carries control messages. Sending never blocks, so a peer that stops
// reading cannot hold this end up.
type socket struct {
	conn   *net.UnixConn
	fd     int // conn's, valid until close
	packet [controlHeaderBytes + maxControlDataBytes]byte
	rights [32]byte
}

// newSocket owns conn, even if it fails.
func newSocket(conn *net.UnixConn) (*socket, error) {
	s := &socket{conn: conn}
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { s.fd = int(fd) })
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return s, nil
}

func (s *socket) send(m control, fd int) error {
	var rights []byte
	if fd != noFile {
		rights = unix.UnixRights(fd)
	}
	if err := unix.Sendmsg(s.fd, m.encode(), rights, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL); err != nil {
		return fmt.Errorf("write to the socket: %w", err)
	}
	return nil
}

// ring sends a bell. It fails only if the peer has gone, or has unread packets,
// any of which wakes it just as well.
func (s *socket) ring() (sent bool) {
	return unix.Sendto(s.fd, bellPacket, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil) == nil
}

// receive returns the next message, and the descriptor that came with it, which
// the caller must pass to closeFile even after an error.
func (s *socket) receive() (m control, fd int, err error) {
	n, rightsBytes, _, _, err := s.conn.ReadMsgUnix(s.packet[:], s.rights[:])
	// Even an empty packet, which reads as the end, can carry descriptors.
	fd = firstFile(s.rights[:max(rightsBytes, 0)])
	switch {
	case errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET):
		return m, fd, errPeerGone
	case err != nil:
		return m, fd, err
	case n < controlHeaderBytes || binary.NativeEndian.Uint32(s.packet[:]) != protocolVersion:
		return m, fd, errVersion
	}
	return control{
		kind:  controlKind(binary.NativeEndian.Uint32(s.packet[4:])),
		value: binary.NativeEndian.Uint32(s.packet[8:]),
		data:  s.packet[controlHeaderBytes:n],
	}, fd, nil
}

// firstFile returns the first descriptor in ancillary data, and closes the rest.
func firstFile(ancillary []byte) int {
	first := noFile
	messages, _ := unix.ParseSocketControlMessage(ancillary) // the kernel wrote it
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i]) // another type holds none
		for _, fd := range fds {
			if first == noFile {
				first = fd
			} else {
				closeFile(fd)
			}
		}
	}
	return first
}

// closeFile closes a descriptor through which nothing was written.
func closeFile(fd int) {
	if fd != noFile {
		_ = unix.Close(fd)
	}
}

// interrupt fails receive, now and from now on.
func (s *socket) interrupt() { _ = s.conn.SetReadDeadline(longAgo) }

// hangUp makes the peer's receive fail, and leaves peerGone working.
func (s *socket) hangUp() { _ = s.conn.CloseWrite() }

// peerGone reports whether the peer has closed its end, or died.
func (s *socket) peerGone() bool {
	fds := []unix.PollFd{{Fd: int32(s.fd), Events: unix.POLLRDHUP}}
	n, err := unix.Poll(fds, 0)
	return err == nil && n > 0
}

func (s *socket) close() { _ = s.conn.Close() }
