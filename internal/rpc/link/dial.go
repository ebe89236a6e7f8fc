package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/rpcrdma"
)

// DialOptions configures the transport under a connection.
type DialOptions struct {
	// PrivilegedPort dials TCP from a port below 1024 if this process may, as
	// most NFS servers demand by default.
	PrivilegedPort bool
	// TLS is for tls connections. Nil trusts the system's authorities.
	TLS oncrpc.TLS
	// RDMA tunes rdma and shm connections.
	RDMA rpcrdma.DialOptions
	// Host is nil for the one that the whole process shares.
	Host *Host
	// Meter, if set, counts the traffic.
	Meter *oncrpc.Meter
	// Transport, if set, makes every connection. Simulations use it.
	Transport func(URL) (oncrpc.Monitored, error)
}

// Dial makes one connection, which never reconnects. On rdma and shm it is an
// [oncrpc.OneSided] too. ctx bounds only the dialling.
func Dial(ctx context.Context, u URL, options DialOptions) (oncrpc.Monitored, error) {
	conn, err := dial(ctx, u, options)
	if err != nil {
		return nil, fmt.Errorf("cannot reach %s: %w", u, explainDial(u, err))
	}
	return conn, nil
}

func dial(ctx context.Context, u URL, options DialOptions) (oncrpc.Monitored, error) {
	if options.Transport != nil {
		return options.Transport(u)
	}
	meter := cmp.Or(options.Meter, new(oncrpc.Meter))
	switch u.Scheme {
	case TLS:
		return oncrpc.DialTLS(ctx, u.Address(), options.TLS, meter)
	case TCP:
		return oncrpc.DialTCP(ctx, u.Address(), oncrpc.TCPOptions{PrivilegedPort: options.PrivilegedPort, Meter: meter})
	}
	host, err := options.Host.orShared()
	if err != nil {
		return nil, err
	}
	return rpcrdma.Dial(ctx, host.fabric(u), u.Address(), host.memory, meter, options.RDMA)
}

func explainDial(u URL, err error) error {
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return fmt.Errorf("%s; check the host's name", lookup.Err)
	}
	for _, errno := range []syscall.Errno{syscall.ECONNREFUSED, syscall.ENOENT} {
		if errors.Is(err, errno) && (errno != syscall.ENOENT || u.Scheme == SHM) {
			listen := URL{Scheme: u.Scheme, Host: u.Host, Port: u.Port, Socket: u.Socket}
			return fmt.Errorf("%w; check that `crfsd serve --listen %s` is running", errno, listen)
		}
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return errors.New("no answer; check the address, the network and any firewall")
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return errors.New("no route to the host; check the address and the network")
	case errors.Is(err, syscall.EACCES) && u.Scheme == SHM:
		return fmt.Errorf("%w; check the modes of the socket and its directories", syscall.EACCES)
	}
	return err
}
