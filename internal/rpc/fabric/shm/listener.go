package shm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/peercred"
)

const (
	// maxGreeters bounds the peers that have connected and are not yet accepted.
	maxGreeters  = 256
	helloTimeout = 10 * time.Second
	// acceptPause follows a failure to accept, such as a lack of descriptors.
	acceptPause = 50 * time.Millisecond
)

type listener struct {
	counters *fabric.Counters
	sockets  *net.UnixListener
	buffers  *buffers
	requests chan *request
	closing  context.Context
	stop     context.CancelFunc
	greeters sync.WaitGroup
}

// Listen implements [fabric.Fabric]. It replaces a socket that nobody serves.
// Any user who can reach the path may connect, and Request.Peer says who did.
func (f *Fabric) Listen(path string, queue fabric.Queue) (fabric.Listener, error) {
	if err := errors.Join(checkPath(path), queue.Check()); err != nil {
		return nil, err
	}
	sockets, err := bind(path)
	if err != nil {
		return nil, err
	}
	l := &listener{counters: &f.counters, sockets: sockets, buffers: newBuffers(queue), requests: make(chan *request)}
	l.closing, l.stop = context.WithCancel(context.Background())
	l.greeters.Go(l.acceptSockets)
	return l, nil
}

func bind(path string) (*net.UnixListener, error) {
	address := &net.UnixAddr{Net: network, Name: path}
	sockets, err := net.ListenUnix(network, address)
	if strings.HasPrefix(path, "@") { // abstract: there is no file
		return sockets, err
	}
	if errors.Is(err, unix.EADDRINUSE) {
		if err := removeStale(address); err != nil {
			return nil, err
		}
		sockets, err = net.ListenUnix(network, address)
	}
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o666); err != nil {
		return nil, errors.Join(err, sockets.Close())
	}
	return sockets, nil
}

func removeStale(address *net.UnixAddr) error {
	if info, err := os.Lstat(address.Name); err != nil {
		return err
	} else if info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists and is not a socket; choose another path", address.Name)
	}
	probe, err := net.DialUnix(network, nil, address)
	if errors.Is(err, unix.ECONNREFUSED) {
		return os.Remove(address.Name)
	} else if err == nil {
		_ = probe.Close()
	}
	return fmt.Errorf("listen on %s: %w; stop the server that is there, or choose another path", address.Name, unix.EADDRINUSE)
}

func (l *listener) Addr() string  { return l.sockets.Addr().String() }
func (l *listener) Receives() int { return l.buffers.Receives }

func (l *listener) Accept() (fabric.Request, error) {
	select {
	case r := <-l.requests:
		return r, nil
	case <-l.closing.Done():
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.stop()
	err := l.sockets.Close()
	l.greeters.Wait()
	return err
}

func (l *listener) acceptSockets() {
	room := make(chan struct{}, maxGreeters)
	for l.closing.Err() == nil {
		opened, err := l.sockets.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(acceptPause)
			continue
		}
		room <- struct{}{}
		l.greeters.Go(func() {
			defer func() { <-room }()
			l.greet(opened)
		})
	}
}

// greet hands a peer to Accept once it has said hello.
func (l *listener) greet(opened *net.UnixConn) {
	s, err := newSocket(opened)
	if err != nil {
		return
	}
	r := &request{listener: l, socket: s}
	if err := r.readHello(); err != nil {
		r.Reject(err.Error())
		return
	}
	select {
	case l.requests <- r:
	case <-l.closing.Done():
		s.close()
	}
}

type request struct {
	listener *listener
	socket   *socket
	hello    control
	process  fabric.Process
}

func (r *request) readHello() error {
	ctx, cancel := context.WithTimeout(r.listener.closing, helloTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, r.socket.interrupt)
	hello, fd, err := r.socket.receive()
	closeFile(fd)
	switch {
	case !stop():
		return ctx.Err()
	case err != nil:
		return err
	case hello.kind != controlHello || hello.value < 1 || len(hello.data) > fabric.MaxPrivateBytes:
		return errProtocol
	}
	r.hello = hello
	r.hello.data = append([]byte(nil), hello.data...)
	who, err := peercred.Of(r.socket.conn)
	r.process = fabric.Process{UID: who.UID, GID: who.GID, Groups: who.Groups}
	return err
}

func (r *request) Peer() fabric.Peer { return fabric.Peer{Process: &r.process} }
func (r *request) Private() []byte   { return r.hello.data }

func (r *request) Reject(reason string) {
	_ = r.socket.send(control{kind: controlReject, data: []byte(reason)}, noFile) // closing refuses it too
	r.socket.close()
}

func (r *request) Accept(private []byte) (fabric.Conn, error) {
	shared, err := r.answerHello(private)
	if err != nil {
		r.Reject(err.Error())
		return nil, err
	}
	return newAcceptor(newConn(r.listener.counters, r.socket, shared, toDialler, r.listener.buffers, r.hello)), nil
}

func (r *request) answerHello(private []byte) (*segment, error) {
	if err := fabric.CheckPrivate(private); err != nil {
		return nil, err
	}
	messageBytes := r.listener.buffers.MessageBytes
	shared, fd, err := createSegment(messageBytes)
	defer closeFile(fd)
	if err != nil {
		return nil, err
	}
	if err := r.socket.send(control{kind: controlWelcome, value: uint32(messageBytes), data: private}, fd); err != nil {
		return nil, errors.Join(err, shared.unmap())
	}
	return shared, nil
}
