package oncrpc

import (
	"context"
	"net"
)

// DialUnix connects to a record-marked server on a Unix socket, such as rpcbind.
func DialUnix(ctx context.Context, path string) (Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	return newStreamConn(socket, new(Meter)), nil
}
