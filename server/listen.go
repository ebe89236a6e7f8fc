package server

import (
	"fmt"
	"net"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/sys/chans"
)

// Listener brings a [Server] the clients of one URL.
type Listener struct{ listener *link.Listener }

// Listen serves every export at tcp://host:port, tls://host:port, rdma://host:port
// or shm:///path/to.sock, in the background. Port 0 picks a free port. Close the
// listener before the server.
func (s *Server) Listen(url string) (*Listener, error) {
	u, err := link.Parse(url)
	if err != nil {
		return nil, err
	}
	if u.Export != "" || u.MountPort != 0 {
		return nil, fmt.Errorf("cannot listen on %s: a listener serves every export, so give only its address", url)
	}
	if chans.Closed(s.stop) {
		return nil, fmt.Errorf("cannot listen on %s: %w", url, net.ErrClosed)
	}
	listener, err := link.Listen(u, s, link.ListenOptions{TLS: s.config.TLS, Logger: s.log})
	if err != nil {
		return nil, err
	}
	return &Listener{listener}, nil
}

// URL returns the address to dial, with the port that was picked.
func (l *Listener) URL() string { return l.listener.URL().String() }

// Close ends the listener's connections, and waits for their calls. Clients
// keep their sessions, and resume them if the store is served again in time.
func (l *Listener) Close() error { return l.listener.Close() }
