package portmap

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

// LocalSocket is where this host's rpcbind takes registrations. On it the
// kernel vouches for the caller, so only the same user or root can undo them.
const LocalSocket = "/run/rpcbind.sock"

// ErrAbsent means that no rpcbind runs on this host.
var ErrAbsent = errors.New("rpcbind is not running")

// Registration is what Register added.
type Registration struct {
	socket   string
	bindings []binding
}

// Register tells the rpcbind on socket that a TCP listener serves programs. It
// registers all of them or none, and never displaces another server. What a
// killed server left for the same address is taken over.
func Register(ctx context.Context, socket string, listener netip.AddrPort, programs ...Program) (*Registration, error) {
	conn, err := dialLocal(ctx, socket)
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }() // nothing is in flight
	present, err := dump(ctx, conn)
	if err != nil {
		return nil, err
	}
	wanted := bindingsOf(listener, programs)
	for _, b := range wanted {
		for _, other := range present {
			if other.Program == b.Program && other.network == b.network && other.address != b.address {
				return nil, fmt.Errorf("rpcbind gives program %d to port %d; stop that server, or if it is gone run `rpcinfo -d %d %d`",
					b.Number, portOf(other.address), b.Number, b.Version)
			}
		}
	}
	r := &Registration{socket: socket}
	for _, b := range wanted {
		if !slices.ContainsFunc(present, b.sameAs) {
			if err := change(ctx, conn, procedureSet, b); err != nil {
				return nil, errors.Join(err, r.Unregister(ctx))
			}
		}
		r.bindings = append(r.bindings, b)
	}
	return r, nil
}

// Unregister removes those of the registrations that still point at the listener.
func (r *Registration) Unregister(ctx context.Context) error {
	conn, err := dialLocal(ctx, r.socket)
	if errors.Is(err, ErrAbsent) {
		return nil
	}
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }() // nothing is in flight
	present, err := dump(ctx, conn)
	for _, b := range r.bindings {
		if slices.ContainsFunc(present, b.sameAs) {
			err = errors.Join(err, change(ctx, conn, procedureFree, b))
		}
	}
	return err
}

func (b binding) sameAs(other binding) bool {
	other.owner = b.owner
	return other == b
}

func bindingsOf(listener netip.AddrPort, programs []Program) []binding {
	addrs := []netip.Addr{listener.Addr().Unmap()}
	if addrs[0] == netip.IPv6Unspecified() { // such a listener takes IPv4 too
		addrs = append(addrs, netip.IPv4Unspecified())
	}
	var bindings []binding
	for _, addr := range addrs {
		network := tcp6
		if addr.Is4() {
			network = tcp4
		}
		for _, p := range programs {
			bindings = append(bindings, binding{p, network, universal(netip.AddrPortFrom(addr, listener.Port())), strconv.Itoa(os.Geteuid())})
		}
	}
	return bindings
}

func dialLocal(ctx context.Context, socket string) (oncrpc.Conn, error) {
	conn, err := oncrpc.DialUnix(ctx, socket)
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, ErrAbsent
	}
	return conn, err
}

func dump(ctx context.Context, conn oncrpc.Conn) (bindings []binding, err error) {
	err = call(ctx, conn, 3, procedureDump, nil, func(c *xdr.Codec) {
		for more := false; c.Bool(&more); {
			var b binding
			b.Code(c)
			bindings = append(bindings, b)
		}
	})
	if err != nil {
		return nil, fmt.Errorf("list rpcbind's registrations: %w", err)
	}
	return bindings, nil
}

func change(ctx context.Context, conn oncrpc.Conn, procedure uint32, b binding) error {
	var done bool
	err := call(ctx, conn, 3, procedure, &b, func(c *xdr.Codec) { c.Bool(&done) })
	if err == nil && !done {
		err = fmt.Errorf("rpcbind refused to change program %d on %s; see who owns it with `rpcinfo -s`", b.Number, b.network)
	}
	return err
}
