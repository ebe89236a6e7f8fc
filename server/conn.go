package server

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// conn is one connection, which may carry calls to every program.
type conn struct {
	server   *Server
	peer     oncrpc.Peer
	eviction *time.Timer // only for a stranger

	greeting atomic.Pointer[greeting] // between HELLO and ATTACH
	session  atomic.Pointer[session]  // after ATTACH
	features atomic.Uint64            // crfsproto.Features, as agreed in ATTACH
	leases   leaseTable
}

func (c *conn) PayloadAt(proc oncrpc.Procedure, prefix []byte) (int, bool) {
	for _, p := range c.server.programs {
		if p.number == proc.Program && p.version == proc.Version && p.payloadAt != nil {
			return p.payloadAt(proc.Number, prefix)
		}
	}
	return 0, false
}

func (c *conn) Serve(req *oncrpc.Request) {
	refusal := oncrpc.Refusal{Code: oncrpc.ProgramUnavailable}
	for _, p := range c.server.programs {
		switch {
		case p.number != req.Program:
		case p.version == req.Version:
			p.serve(c, req)
			return
		default:
			refusal = oncrpc.Refusal{Code: oncrpc.VersionMismatch, Low: p.version, High: p.version}
		}
	}
	c.sent(req.Refuse(refusal))
}

// sent takes the outcome of answering a call. A failure has ended the call,
// and it falls to the client to ask again.
func (c *conn) sent(err error) {
	if err != nil {
		c.server.log.Debug("a call was not answered", "client", c.String(), "error", err)
	}
}

func (c *conn) Close() {
	c.releaseAllLeases()
	c.leases.expiring.Wait()
	if c.eviction != nil {
		c.eviction.Stop()
		c.server.strangers.Add(-1)
	}
	c.server.counters.connections.Add(-1)
}

func (c *conn) String() string {
	if c.peer.Process != nil {
		return fmt.Sprintf("user %d on %s", c.peer.Process.UID, c.peer.Transport)
	}
	return fmt.Sprintf("%s on %s", c.peer.Addr, c.peer.Transport)
}
