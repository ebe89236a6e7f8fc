package link

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/rpcrdma"
)

// ListenOptions configures Listen.
type ListenOptions struct {
	// Resources bounds what peers can make the server hold. Give all of a
	// server's listeners the same one. Nil makes one with the default limits.
	Resources *oncrpc.Resources
	// TLS is needed by tls listeners.
	TLS oncrpc.TLS
	// RDMA tunes rdma and shm listeners.
	RDMA rpcrdma.ListenOptions
	// Host is nil for the one that the whole process shares.
	Host   *Host
	Logger *slog.Logger
}

// Listener serves one URL.
type Listener struct {
	url       URL
	transport io.Closer
	owned     *oncrpc.Resources
	close     func() error
}

// Listen starts to serve service at u.
func Listen(u URL, service oncrpc.Service, options ListenOptions) (*Listener, error) {
	l := &Listener{url: u}
	l.close = sync.OnceValue(l.release)
	options.Logger = cmp.Or(options.Logger, slog.Default())
	if options.Resources == nil {
		var err error
		if l.owned, err = oncrpc.NewResources(oncrpc.Limits{}); err != nil {
			return nil, err
		}
		options.Resources = l.owned
	}
	if err := l.start(service, options); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot listen on %s: %w", u, explainListen(err)), l.Close())
	}
	return l, nil
}

func (l *Listener) start(service oncrpc.Service, options ListenOptions) (err error) {
	var tcp *oncrpc.TCPListener
	switch l.url.Scheme {
	case TCP:
		tcp, err = oncrpc.ListenTCP(l.url.Address(), service, options.Resources, options.Logger)
	case TLS:
		tcp, err = oncrpc.ListenTLS(l.url.Address(), options.TLS, service, options.Resources, options.Logger)
	default:
		return l.startRDMA(service, options)
	}
	if err == nil {
		l.transport, l.url.Port = tcp, int(tcp.Addr().Port())
	}
	return err
}

func (l *Listener) startRDMA(service oncrpc.Service, options ListenOptions) error {
	host, err := options.Host.orShared()
	if err != nil {
		return err
	}
	options.RDMA.Logger = options.Logger
	rdma, err := rpcrdma.Listen(host.fabric(l.url), l.url.Address(), service, host.memory, options.Resources, options.RDMA)
	if err != nil {
		return err
	}
	l.transport = rdma
	if _, port, err := net.SplitHostPort(rdma.Addr()); err == nil && l.url.Scheme == RDMA {
		l.url.Port, err = parsePort(port)
		return err
	}
	return nil
}

func explainListen(err error) error {
	switch {
	case errors.Is(err, fabric.ErrUnavailable):
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("%w; stop the server that has it, or choose another", syscall.EADDRINUSE)
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return fmt.Errorf("%w; name an address of this host", syscall.EADDRNOTAVAIL)
	case errors.Is(err, syscall.ENOENT):
		return fmt.Errorf("%w; create the socket's directory", syscall.ENOENT)
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("%w; choose a port from 1024 up, or a directory that you can write to", syscall.EACCES)
	}
	return err
}

// URL returns what is served, with the port that the kernel chose for port 0.
func (l *Listener) URL() URL { return l.url }

// Close ends every connection, and waits until their handlers are closed.
func (l *Listener) Close() error { return l.close() }

func (l *Listener) release() (err error) {
	if l.transport != nil {
		err = l.transport.Close()
	}
	if l.owned != nil {
		err = errors.Join(err, l.owned.Close())
	}
	return err
}
