// Package portmap talks to rpcbind (RFC 1833), which tells clients the ports of
// a host's RPC programs.
//
// rpcbind holds one address for each program, version and kind of network. A
// second NFS server on a host therefore stays unregistered, and is reached by
// naming its ports.
package portmap

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

// Port is where a host's rpcbind listens.
const Port = 111

const (
	program       = 100000
	maxTextBytes  = 255
	tcp4, tcp6    = "tcp", "tcp6"
	procedureSet  = 1
	procedureFree = 2
	procedureFind = 3 // GETPORT in version 2, GETADDR in version 3
	procedureDump = 4
)

// ErrUnregistered means that rpcbind runs, and does not know the program.
var ErrUnregistered = errors.New("the program is not registered with rpcbind")

// Program is one version of an RPC program.
type Program struct{ Number, Version uint32 }

// mapping is what version 2 calls a registration. It knows only IPv4.
type mapping struct {
	Program
	protocol, port uint32
}

func (m *mapping) Code(c *xdr.Codec) {
	for _, word := range []*uint32{&m.Number, &m.Version, &m.protocol, &m.port} {
		c.Uint32(word)
	}
}

// binding is what version 3 calls a registration.
type binding struct {
	Program
	network, address, owner string
}

func (b *binding) Code(c *xdr.Codec) {
	c.Uint32(&b.Number)
	c.Uint32(&b.Version)
	for _, text := range []*string{&b.network, &b.address, &b.owner} {
		xdr.String(c, text, maxTextBytes)
	}
}

// Find asks the rpcbind at address, a host and a port, for a program's TCP port.
func Find(ctx context.Context, address string, p Program) (int, error) {
	conn, err := oncrpc.DialTCP(ctx, address, oncrpc.TCPOptions{})
	if err != nil {
		return 0, err
	}
	defer func() { _ = conn.Close() }() // nothing is in flight

	// Every portmapper speaks version 2, but not over IPv6.
	port, err := findByMapping(ctx, conn, p)
	if _, refused := errors.AsType[oncrpc.Refusal](err); refused || err == nil && port == 0 {
		if port, err = findByBinding(ctx, conn, p); !refused && err != nil {
			return 0, ErrUnregistered
		}
	}
	if err == nil && (port <= 0 || port > math.MaxUint16) {
		return 0, ErrUnregistered
	}
	return port, err
}

func findByMapping(ctx context.Context, conn oncrpc.Conn, p Program) (port int, err error) {
	err = call(ctx, conn, 2, procedureFind, &mapping{Program: p, protocol: syscall.IPPROTO_TCP},
		func(c *xdr.Codec) { xdr.Word(c, &port) })
	return port, err
}

func findByBinding(ctx context.Context, conn oncrpc.Conn, p Program) (int, error) {
	var address string
	err := call(ctx, conn, 3, procedureFind, &binding{Program: p, network: tcp6},
		func(c *xdr.Codec) { xdr.String(c, &address, maxTextBytes) })
	return portOf(address), err
}

// call makes one call. args may be nil.
func call(ctx context.Context, conn oncrpc.Conn, version, procedure uint32, args xdr.Message, decode func(*xdr.Codec)) error {
	request := &oncrpc.Call{Procedure: oncrpc.Procedure{Program: program, Version: version, Number: procedure}, XID: rand.Uint32()}
	if args != nil {
		request.Args = xdr.Append(nil, args)
	}
	reply, err := conn.Do(ctx, request)
	if err != nil {
		return err
	}
	c := xdr.Decoder(reply.Results)
	decode(c)
	return c.Err()
}

// universal writes an address as rpcbind does: the host, then each byte of the port.
func universal(addr netip.AddrPort) string {
	return fmt.Sprintf("%s.%d.%d", addr.Addr().WithZone(""), addr.Port()>>8, addr.Port()&0xff)
}

// portOf returns the port of a universal address, or 0.
func portOf(address string) int {
	parts := strings.Split(address, ".")
	if len(parts) < 3 {
		return 0
	}
	high, highErr := strconv.ParseUint(parts[len(parts)-2], 10, 8)
	low, lowErr := strconv.ParseUint(parts[len(parts)-1], 10, 8)
	if highErr != nil || lowErr != nil {
		return 0
	}
	return int(high<<8 | low)
}
