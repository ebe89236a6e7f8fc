package oncrpc

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/sys/relay"
)

const acceptRetryDelay = 50 * time.Millisecond

// TCPListener serves a Service on a TCP port.
type TCPListener struct {
	socket    net.Listener
	tls       TLS // nil for plain TCP
	service   Service
	resources *Resources
	log       *slog.Logger

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

// ListenTCP starts to serve on address, which is a host and a port.
func ListenTCP(address string, service Service, resources *Resources, log *slog.Logger) (*TCPListener, error) {
	return listen(address, nil, service, resources, log)
}

// ListenTLS is ListenTCP with encryption.
func ListenTLS(address string, certificates TLS, service Service, resources *Resources, log *slog.Logger) (*TCPListener, error) {
	if config := certificates.config(); len(config.Certificates) == 0 && config.GetCertificate == nil && config.GetConfigForClient == nil {
		return nil, errors.New("the server has no certificate; give --tls-cert and --tls-key")
	}
	return listen(address, certificates, service, resources, log)
}

func listen(address string, certificates TLS, service Service, resources *Resources, log *slog.Logger) (*TCPListener, error) {
	config := net.ListenConfig{KeepAliveConfig: keepAlive}
	config.SetMultipathTCP(false)
	socket, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	l := &TCPListener{socket: socket, tls: certificates, service: service, resources: resources, log: log}
	l.ctx, l.stop = context.WithCancel(context.Background())
	l.running.Go(func() { AcceptAll(socket.Accept, l.serve, &l.running, log) })
	return l, nil
}

// Addr returns the address served, with the port that the kernel chose.
func (l *TCPListener) Addr() netip.AddrPort { return addrPort(l.socket.Addr()) }

// Close ends every connection, and waits until their handlers are closed.
func (l *TCPListener) Close() error {
	l.stop()
	err := l.socket.Close()
	l.running.Wait()
	return err
}

func addrPort(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	mapped := tcp.AddrPort()
	return netip.AddrPortFrom(mapped.Addr().Unmap(), mapped.Port())
}

// AcceptAll serves each connection in a goroutine of running, until accept
// fails with net.ErrClosed.
func AcceptAll[C any](accept func() (C, error), serve func(C), running *sync.WaitGroup, log *slog.Logger) {
	for failing := false; ; {
		conn, err := accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err == nil:
			running.Go(func() { serve(conn) })
		default:
			if !failing {
				log.Warn("cannot accept connections for now", "error", err)
			}
			time.Sleep(acceptRetryDelay)
		}
		failing = err != nil
	}
}

func (l *TCPListener) serve(socket net.Conn) {
	s := &stream{resources: l.resources}
	s.ctx, s.cancel = context.WithCancelCause(l.ctx)
	context.AfterFunc(s.ctx, func() { _ = socket.Close() }) // nothing is left to lose
	disconnect := func() { s.fail(errors.New("the server dropped the connection")) }
	defer disconnect()

	peer := Peer{Transport: "tcp", Addr: addrPort(socket.RemoteAddr()), Local: addrPort(socket.LocalAddr()), Disconnect: disconnect}
	if l.tls != nil {
		peer.Transport = "tls"
	}
	var err error
	if s.account, err = l.resources.Open(disconnect); err == nil {
		defer s.account.Close()
		peer.Account = s.account
		err = l.admit(s, socket, peer)
	}
	if err != nil {
		if !errors.Is(err, errPeerClosed) { // as a check that the port is open does
			l.resources.LogRefusal(l.log, peer, err)
		}
		return
	}
	s.records.moved, s.writer.moved = s.account.moved, s.account.moved
	l.resources.Relay(s.ctx.Done(), s.work)
	s.handler.Close()
	l.log.Debug("a connection ended", "peer", peer.Addr, "cause", context.Cause(s.ctx))
}

func (l *TCPListener) admit(s *stream, socket net.Conn, peer Peer) (err error) {
	if l.tls != nil {
		if socket, err = acceptTLS(socket, l.tls); err != nil {
			return err
		}
	}
	s.records, s.writer.out = newRecordReader(socket), socket
	s.handler, err = l.service.Admit(peer)
	return err
}

// stream is a served connection.
type stream struct {
	resources *Resources
	account   *Account
	handler   Handler
	records   *recordReader
	writer    recordWriter
	ctx       context.Context
	cancel    context.CancelCauseFunc
}

func (s *stream) fail(cause error) { s.cancel(Disconnected(cause)) }

// work starts with the turn to read.
func (s *stream) work(turn *relay.Relay) {
	x := newStreamExchange(s)
	for {
		refusal, err := x.read()
		if err = cmp.Or(context.Cause(s.ctx), err); err != nil {
			x.release()
			s.fail(err)
			return
		}
		if !turn.Serve(x.request.Kind(), len(x.payload), func() { x.serve(refusal) }) {
			return
		}
	}
}
