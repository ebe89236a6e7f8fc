package cluster

import (
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/objects"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/internal/vfs"
)

// program is what a name server serves to its data servers.
var program = datapath.Program[*call]{
	crfsproto.ProcHello:   {Run: datapath.Decoded((*call).hello)},
	crfsproto.ProcAttach:  {Run: datapath.Decoded((*call).attach)},
	crfsproto.ProcJoin:    {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).join)},
	crfsproto.ProcLeave:   {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).leave)},
	crfsproto.ProcAddress: {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).address)},

	crfsproto.ProcMapPiece:  {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).mapPiece)},
	crfsproto.ProcReadPiece: {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).readPiece)},
}

// Conn is the cluster program on one connection to the name server.
type Conn struct {
	cluster *Cluster
	data    *datapath.Conn
	greeter objects.Greeter
	trust   func()
}

// Conn takes a connection. It calls trust if that proves to be a data server's.
func (c *Cluster) Conn(data *datapath.Conn, trust func()) *Conn {
	if c == nil {
		return nil
	}
	return &Conn{cluster: c, data: data, greeter: objects.Greeter{Keys: c.keys, Server: vfs.NameServer}, trust: trust}
}

type call struct {
	datapath.Call
	conn  *Conn
	right crfsproto.Right
}

// Serve answers a call to the cluster program.
func (c *Conn) Serve(req *oncrpc.Request) error {
	call := &call{Call: c.data.Call(req, nil), conn: c}
	return program.Serve(call, &call.Call, &c.greeter, &call.right)
}

func (call *call) hello(args *crfsproto.Hello) (xdr.Message, error) {
	return call.conn.greeter.Hello(args), nil
}

func (call *call) attach(args *crfsproto.Attach) (xdr.Message, error) {
	proof, err := call.conn.greeter.Attach(args)
	if err == nil {
		err = call.conn.greeter.Require(crfsproto.Peer)
	}
	if err != nil {
		return nil, err
	}
	call.conn.trust()
	return &crfsproto.Attached{Proof: proof}, nil
}

func (call *call) join(args *crfsproto.Join) (xdr.Message, error) {
	joined, err := call.conn.cluster.join(args)
	return &joined, err
}

func (call *call) leave(args *crfsproto.Leave) (xdr.Message, error) {
	handover, err := call.conn.cluster.leave(args)
	return &handover, err
}

func (call *call) address(server *crfsproto.Server) (xdr.Message, error) {
	address, err := call.conn.cluster.Address(crfsproto.Peer, vfs.ServerID(*server))
	return &address, err
}
