package dataserver

import (
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/objects"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// strangerTimeout is how long a connection may stay without proving a pass.
const strangerTimeout = 10 * time.Second

var program = datapath.Program[*call]{
	crfsproto.ProcHello:  {Run: datapath.Decoded((*call).hello)},
	crfsproto.ProcAttach: {Run: datapath.Decoded((*call).attach)},

	crfsproto.ProcRead:    {Rank: crfsproto.Client, Run: datapath.Decoded((*call).read)},
	crfsproto.ProcGather:  {Rank: crfsproto.Client, Run: datapath.Decoded((*call).gather)},
	crfsproto.ProcWrite:   {Rank: crfsproto.Client, Run: datapath.Decoded((*call).write)},
	crfsproto.ProcLease:   {Rank: crfsproto.Client, Run: datapath.Decoded((*call).lease)},
	crfsproto.ProcPublish: {Rank: crfsproto.Client, Run: datapath.Decoded((*call).publish)},
	crfsproto.ProcLocate:  {Rank: crfsproto.Client, Run: datapath.Decoded((*call).Locate)},
	crfsproto.ProcRelease: {Rank: crfsproto.Client, Run: datapath.Decoded((*call).Release)},

	crfsproto.ProcSync: {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).sync)},
	crfsproto.ProcList: {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).list)},
	crfsproto.ProcPull: {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).pull)},

	crfsproto.ProcPutPiece: {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).putPiece)},
	crfsproto.ProcSumPiece: {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).sumPiece)},
	crfsproto.ProcCheck:    {Rank: crfsproto.Peer, Run: datapath.Decoded((*call).check)},
}

type conn struct {
	server    *Server
	peer      oncrpc.Peer
	data      *datapath.Conn
	greeter   objects.Greeter
	dropTimer *time.Timer
}

// Admit implements oncrpc.Service. Any host may connect, and gets no memory
// until it has proved a pass.
func (s *Server) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	peer.Account.Confine()
	s.connections.Add(1)
	return &conn{
		server: s, peer: peer, data: s.data.Conn(peer), greeter: objects.Greeter{Keys: s.keys, Server: s.id},
		dropTimer: time.AfterFunc(strangerTimeout, peer.Disconnect),
	}, nil
}

func (*conn) PayloadAt(proc oncrpc.Procedure, prefix []byte) (int, bool) {
	if proc.Program != crfsproto.ClusterProgram {
		return 0, false
	}
	return crfsproto.ClusterPayloadAt(proc.Number, prefix)
}

func (c *conn) Serve(req *oncrpc.Request) {
	call := &call{server: c.server, conn: c}
	call.Call = c.data.Call(req, call)
	var err error
	switch {
	case req.Program == crfsproto.Program && req.Number == uint32(crfsproto.ProcHello):
		err = call.Answer(nil, vfs.Errorf(syscall.EPROTO, "this is a data server; mount its name server instead"))
	case req.Program != crfsproto.ClusterProgram:
		err = req.Refuse(oncrpc.Refusal{Code: oncrpc.ProgramUnavailable})
	case req.Version != crfsproto.Version:
		err = req.Refuse(oncrpc.Refusal{Code: oncrpc.VersionMismatch, Low: crfsproto.Version, High: crfsproto.Version})
	default:
		err = program.Serve(call, &call.Call, &c.greeter, &call.right)
	}
	if err != nil {
		c.server.log.Debug("a call was not answered", "client", c.peer.String(), "error", err)
	}
}

func (c *conn) Close() {
	c.dropTimer.Stop()
	c.data.Close()
	c.server.connections.Add(-1)
}

// call is one being served. It is its own datapath.Files.
type call struct {
	datapath.Call
	server *Server
	conn   *conn
	right  crfsproto.Right
}

func (call *call) hello(args *crfsproto.Hello) (xdr.Message, error) {
	return call.conn.greeter.Hello(args), nil
}

func (call *call) attach(args *crfsproto.Attach) (xdr.Message, error) {
	c := call.conn
	proof, err := c.greeter.Attach(args)
	if err != nil {
		return nil, err
	}
	c.dropTimer.Stop()
	c.peer.Account.Trust()
	return c.data.Terms(proof), nil
}

var errNoRight = vfs.Errorf(syscall.EACCES, "the name server has not granted that")

// granted checks the call's right, given whether it would cover the call.
func (call *call) granted(covers bool) error {
	if !covers || !call.server.keys.SignRight(call.right).Token.Equal(call.right.Token) {
		return errNoRight
	}
	return nil
}

func (call *call) FileToRead(r *crfsproto.Range) (persist.File, error) {
	id, right := vfs.ObjectID(r.ID), &call.right
	if err := call.granted(id == right.ID && r.Offset >= int64(right.Skip) && r.Offset <= int64(right.Skip+right.Length-r.Length)); err != nil {
		return persist.File{}, err
	}
	file, start, err := call.server.objects.find(id, false)
	r.Offset += start
	return file, err
}

func (call *call) FileToWrite(args *crfsproto.Write) (persist.File, error) {
	id := vfs.ObjectID(args.ID)
	if err := call.granted(id >= call.right.ID && id-call.right.ID < vfs.ObjectID(call.right.Count)); err != nil {
		return persist.File{}, err
	}
	if len(args.Runs) == 0 {
		return persist.File{}, syscall.EINVAL
	}
	file, offset, err := call.server.objects.find(id, true)
	for i := range args.Runs {
		args.Runs[i].Offset, offset = offset, offset+int64(args.Runs[i].Length)
	}
	return file, err
}

func (call *call) Outcome(args *crfsproto.Write, _ vfs.Attr) xdr.Message {
	return call.server.receipt(call.right.Session, vfs.ObjectID(args.ID), args.Runs)
}

func (s *Server) receipt(session uint64, id vfs.ObjectID, runs []vfs.Run) *crfsproto.Receipt {
	s.objects.wrote(id)
	length, sum := vfs.Total(runs)
	return new(s.keys.SignReceipt(session, crfsproto.Receipt{Copy: vfs.Copy{Server: s.id, ID: id}, Boot: s.boot, Length: int(length), Sum: sum}))
}

func (call *call) read(args *crfsproto.Read) (xdr.Message, error) {
	call.server.reads.Add(1)
	defer call.server.reads.Add(-1)
	return call.Read(args)
}

func (call *call) write(args *crfsproto.Write) (xdr.Message, error) {
	call.server.writes.Add(1)
	defer call.server.writes.Add(-1)
	return call.Write(args)
}

func (call *call) publish(args *crfsproto.Publish) (xdr.Message, error) {
	call.server.writes.Add(1)
	defer call.server.writes.Add(-1)
	return call.Publish(args)
}

func (call *call) lease(want *crfsproto.Want) (xdr.Message, error) {
	if err := call.granted(call.right.Count > 0); err != nil {
		return nil, err
	}
	return call.Lease(want)
}
