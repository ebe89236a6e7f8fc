package server

import (
	"hash/fnv"
	"sync/atomic"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// NFSStats counts the work done for stock NFS clients.
type NFSStats struct {
	Calls        uint64 `json:"calls_total" help:"NFSv3 calls received."`
	Writes       uint64 `json:"writes_total" help:"NFSv3 WRITEs applied."`
	PlacedWrites uint64 `json:"placed_writes_total" help:"NFSv3 WRITEs whose data went straight into the store."`
	WrittenBytes uint64 `json:"written_bytes_total" help:"Bytes written by NFSv3 clients."`
	ReadBytes    uint64 `json:"read_bytes_total" help:"Bytes read by NFSv3 clients."`
	Commits      uint64 `json:"commits_total" help:"NFSv3 COMMITs served."`
	Duplicates   uint64 `json:"duplicates_total" help:"Retransmitted NFSv3 calls answered without running again."`
	Delayed      uint64 `json:"delayed_total" help:"NFSv3 calls told to try again later."`
}

// nfsService is the NFS and MOUNT programs. NFSv3 is stateless, so nothing here
// has to outlive the process.
type nfsService struct {
	server  *Server
	fsids   map[*export]uint64
	replies *nfsReplyCache
	mounts  *mountTable

	calls, writes, placedWrites, writtenBytes atomic.Uint64
	readBytes, commits, duplicates, delayed   atomic.Uint64
}

func newNFSService(s *Server) *nfsService {
	n := &nfsService{server: s, fsids: map[*export]uint64{}, replies: newNFSReplyCache(), mounts: newMountTable()}
	uuid := s.store.Info().UUID
	for _, e := range s.exports {
		// Clients tell filesystems apart by this, and fail if it changes.
		hash := fnv.New64a()
		hash.Write([]byte(uuid + "/" + e.Name))
		n.fsids[e] = hash.Sum64()
	}
	return n
}

func (n *nfsService) programs() []program {
	return []program{
		{number: nfs3.Program, version: nfs3.Version, payloadAt: nfs3.ArgsPayloadAt, serve: n.serve},
		{number: nfs3.MountProgram, version: nfs3.Version, serve: n.serveMount},
	}
}

func (n *nfsService) stats() NFSStats {
	return NFSStats{
		Calls: n.calls.Load(), Writes: n.writes.Load(), PlacedWrites: n.placedWrites.Load(),
		WrittenBytes: n.writtenBytes.Load(), ReadBytes: n.readBytes.Load(), Commits: n.commits.Load(),
		Duplicates: n.duplicates.Load(), Delayed: n.delayed.Load(),
	}
}

// nfsEffect says what a procedure does to an export.
type nfsEffect uint8

const (
	nfsObserves nfsEffect = iota
	nfsMutates            // refused on a read-only export, and never run twice
)

var nfsProcedures = [nfs3.ProcCount]func(*nfsCall){
	nfs3.ProcNull:        func(c *nfsCall) { c.reply(nil) },
	nfs3.ProcGetAttr:     nfsProcedure(nfsObserves, (*nfsCall).getAttr),
	nfs3.ProcSetAttr:     nfsProcedure(nfsMutates, (*nfsCall).setAttr),
	nfs3.ProcLookup:      nfsProcedure(nfsObserves, (*nfsCall).lookup),
	nfs3.ProcAccess:      nfsProcedure(nfsObserves, (*nfsCall).access),
	nfs3.ProcReadLink:    nfsProcedure(nfsObserves, (*nfsCall).readLink),
	nfs3.ProcRead:        nfsProcedure(nfsObserves, (*nfsCall).read),
	nfs3.ProcWrite:       nfsProcedure(nfsMutates, (*nfsCall).write),
	nfs3.ProcCreate:      nfsProcedure(nfsMutates, (*nfsCall).create),
	nfs3.ProcMkdir:       nfsProcedure(nfsMutates, (*nfsCall).mkdir),
	nfs3.ProcSymlink:     nfsProcedure(nfsMutates, (*nfsCall).symlink),
	nfs3.ProcMknod:       nfsProcedure(nfsMutates, (*nfsCall).mknod),
	nfs3.ProcRemove:      nfsProcedure(nfsMutates, (*nfsCall).remove),
	nfs3.ProcRmdir:       nfsProcedure(nfsMutates, (*nfsCall).rmdir),
	nfs3.ProcRename:      nfsProcedure(nfsMutates, (*nfsCall).rename),
	nfs3.ProcLink:        nfsProcedure(nfsMutates, (*nfsCall).link),
	nfs3.ProcReadDir:     nfsProcedure(nfsObserves, (*nfsCall).readDir),
	nfs3.ProcReadDirPlus: nfsProcedure(nfsObserves, (*nfsCall).readDirPlus),
	nfs3.ProcFSStat:      nfsProcedure(nfsObserves, (*nfsCall).fsStat),
	nfs3.ProcFSInfo:      nfsProcedure(nfsObserves, (*nfsCall).fsInfo),
	nfs3.ProcPathConf:    nfsProcedure(nfsObserves, (*nfsCall).pathConf),
	nfs3.ProcCommit:      nfsProcedure(nfsObserves, (*nfsCall).commit),
}

func (n *nfsService) serve(c *conn, req *oncrpc.Request) {
	n.calls.Add(1)
	call := &nfsCall{service: n, conn: c, req: req}
	if req.Number >= nfs3.ProcCount {
		call.refuse(oncrpc.ProcedureUnavailable)
		return
	}
	nfsProcedures[req.Number](call)
}

// nfsCall is one call being served.
type nfsCall struct {
	service *nfsService
	conn    *conn
	req     *oncrpc.Request

	export *export
	who    vfs.Cred
	fs     persist.Export

	in      nfsPayload
	out     []byte // the reply's payload
	changes []nfsChange
}

// nfsProcedure wraps a handler in what every procedure needs: decoding, the
// export's rules, the reply cache and encoding. A handler fills in what its
// result says on failure too, and returns the error.
func nfsProcedure[A, R any, PA interface {
	*A
	nfs3.Args
}, PR interface {
	*R
	nfs3.Result
}](effect nfsEffect, handle func(*nfsCall, PA, PR) error) func(*nfsCall) {
	return func(c *nfsCall) {
		args, result := PA(new(A)), PR(new(R))
		if xdr.Decode(c.req.Args, args) != nil || c.req.PayloadBytes() != nfsPayloadBytes(args) {
			c.refuse(oncrpc.GarbageArgs)
			return
		}
		if err := c.enter(args.Subject(), effect); err != nil {
			c.reply(c.encode(result, err))
			return
		}
		if effect == nfsObserves {
			c.reply(c.encode(result, handle(c, args, result)))
			return
		}
		c.mutate(args, func() ([]byte, bool) {
			results := c.encode(result, handle(c, args, result))
			return results, *result.Outcome() != nfs3.ErrJukebox
		})
	}
}

// enter applies the rules of the export that holds h.
func (c *nfsCall) enter(h vfs.Handle, effect nfsEffect) (err error) {
	if c.export, err = c.service.server.exportOf(h); err != nil {
		return err
	}
	if c.who, err = c.conn.stockCaller(c.export, c.req.Auth); err != nil {
		return err
	}
	c.fs = c.export.fs
	if effect == nfsMutates {
		if c.export.ReadOnly {
			return syscall.EROFS
		}
		// The server cannot see opens, so it trusts that an owner who truncates has one.
		c.fs = c.fs.In(persist.Request{Observe: c.observe, OwnerOverride: true})
	}
	return nil
}

// mutate runs a change, unless the call is a retransmission. The payload comes
// first, so that a duplicate never waits behind a transfer from a dead peer.
func (c *nfsCall) mutate(args nfs3.Args, run func() (results []byte, final bool)) {
	defer c.in.release()
	if err := c.receive(args); err != nil {
		c.conn.sent(err)
		return
	}
	results, duplicate := c.service.replies.once(c.replyKey(), run)
	if duplicate {
		c.service.duplicates.Add(1)
	}
	c.reply(results)
}

// sameExport refuses a second handle that lies outside the call's export.
func (c *nfsCall) sameExport(h vfs.Handle) error {
	other, err := c.service.server.exportOf(h)
	if err == nil && other != c.export {
		return syscall.EXDEV
	}
	return err
}

func (c *nfsCall) encode(result nfs3.Result, err error) []byte {
	status := nfs3.StatusOf(err)
	switch status {
	case nfs3.ErrJukebox:
		c.service.delayed.Add(1)
	case nfs3.ErrIO: // the wire cannot carry the cause
		c.service.server.log.Error("an NFS call failed", "procedure", c.req.Number, "client", c.conn.String(), "error", err)
	}
	*result.Outcome() = status
	const usualBytes = 288
	return xdr.Append(make([]byte, 0, usualBytes), result)
}

func (c *nfsCall) reply(results []byte) { c.conn.sent(c.req.Reply(results, c.out)) }

func (c *nfsCall) refuse(code oncrpc.RefusalCode) {
	c.conn.sent(c.req.Refuse(oncrpc.Refusal{Code: code}))
}
