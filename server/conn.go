package server

import (
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/server/internal/access"
)

// conn is one connection, which may carry calls to every program.
type conn struct {
	server    *Server
	peer      oncrpc.Peer
	dropTimer *time.Timer // only for an unauthorized peer

	handshake atomic.Pointer[handshake] // between HELLO and ATTACH
	session   atomic.Pointer[session]   // after ATTACH
	features  atomic.Uint64             // crfsproto.Features, as agreed in ATTACH
	trusted   atomic.Bool               // a data server, which no export need admit

	since     time.Time
	identity  atomic.Pointer[identity] // never nil
	speaksNFS atomic.Bool
	nfsMeter  access.Meter

	data    *datapath.Conn
	cluster *cluster.Conn // nil on a lone server
}

func (c *conn) has(feature crfsproto.Features) bool {
	return crfsproto.Features(c.features.Load()).Has(feature)
}

// trust lets a peer stay that has proved the cluster key.
func (c *conn) trust() {
	if c.dropTimer != nil && !c.trusted.Swap(true) {
		c.dropTimer.Stop()
		c.peer.Account.Trust()
		c.server.unauthorized.Add(-1)
	}
}

// program is one version of one ONC RPC program.
type program struct {
	number, version uint32
	// payloadAt is nil if no procedure takes a payload.
	payloadAt func(procedure uint32, prefix []byte) (offset int, ok bool)
	// serve fails if the transport ended the call before it was answered.
	serve func(c *conn, req *oncrpc.Request) error
}

var programs = []program{
	{crfsproto.Program, crfsproto.Version, crfsproto.PayloadAt, (*conn).serveCRFS},
	{crfsproto.ClusterProgram, crfsproto.Version, nil, (*conn).serveCluster},
	{nfs3.Program, nfs3.Version, nfs3.ArgsPayloadAt, (*conn).serveNFS},
	{nfs3.MountProgram, nfs3.Version, nil, (*conn).serveMount},
}

func (c *conn) serveNFS(req *oncrpc.Request) error {
	c.speaksNFS.Store(true)
	return c.server.nfs.Serve(&c.peer, &c.nfsMeter, req)
}

func (c *conn) serveMount(req *oncrpc.Request) error { return c.server.nfs.ServeMount(&c.peer, req) }

func (c *conn) serveCluster(req *oncrpc.Request) error {
	if c.cluster == nil {
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.ProgramUnavailable})
	}
	if c.server.config.requiresTLS() && !c.peer.Private() {
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.NeedsTLS})
	}
	return c.cluster.Serve(req)
}

func (c *conn) PayloadAt(proc oncrpc.Procedure, prefix []byte) (int, bool) {
	for _, p := range programs {
		if p.number == proc.Program && p.version == proc.Version && p.payloadAt != nil {
			return p.payloadAt(proc.Number, prefix)
		}
	}
	return 0, false
}

func (c *conn) Serve(req *oncrpc.Request) {
	// It falls to the client to ask again.
	if err := c.dispatch(req); err != nil {
		c.server.log.Debug("a call was not answered", "client", c.peer.String(), "error", err)
	}
}

func (c *conn) dispatch(req *oncrpc.Request) error {
	refusal := oncrpc.Refusal{Code: oncrpc.ProgramUnavailable}
	for _, p := range programs {
		switch {
		case p.number != req.Program:
		case p.version == req.Version:
			return p.serve(c, req)
		default:
			refusal = oncrpc.Refusal{Code: oncrpc.VersionMismatch, Low: p.version, High: p.version}
		}
	}
	return req.Refuse(refusal)
}

func (c *conn) Close() {
	c.server.connected.Delete(c)
	c.data.Close()
	if c.dropTimer != nil && !c.trusted.Load() {
		c.dropTimer.Stop()
		c.server.unauthorized.Add(-1)
	}
	c.server.counters.connections.Add(-1)
}
