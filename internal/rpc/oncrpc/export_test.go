package oncrpc

import (
	"context"
	"log/slog"
	"net"
)

// ServeSocket serves one connection as a TCPListener does, until it or ctx ends.
func ServeSocket(ctx context.Context, socket net.Conn, service Service, resources *Resources) {
	(&TCPListener{service: service, resources: resources, log: slog.New(slog.DiscardHandler), ctx: ctx}).serve(socket)
}
