package link

import (
	"time"

	"github.com/crfs/crfs/rpcrdma"
)

// WithDialTimeout keeps a short StallTimeout from bounding a dial.
func (o Options) WithDialTimeout(timeout time.Duration) Options {
	o.dialTimeout = timeout
	return o
}

// WithProbeTimeout keeps it from bounding a probe on a new connection.
func (o Options) WithProbeTimeout(timeout time.Duration) Options {
	o.probeTimeout = timeout
	return o
}

// Stats returns what an rdma or shm listener has promised. On TCP it is zero.
func (l *Listener) Stats() rpcrdma.ListenerStats {
	if rdma, ok := l.transport.(*rpcrdma.Listener); ok {
		return rdma.Stats()
	}
	return rpcrdma.ListenerStats{}
}
