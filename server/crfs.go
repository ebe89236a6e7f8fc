package server

import (
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// crfsProcedures is the CRFS program.
var crfsProcedures = map[crfsproto.Proc]crfsProcedure{
	crfsproto.ProcHello:   procedure(greets, (*crfsCall).hello),
	crfsproto.ProcAttach:  procedure(greets, (*crfsCall).attach),
	crfsproto.ProcReclaim: procedure(reclaims, (*crfsCall).reclaim),
	crfsproto.ProcRenew:   procedure(reads, (*crfsCall).renew),
	crfsproto.ProcDetach:  procedure(reads, (*crfsCall).detach),
	crfsproto.ProcStatus:  procedure(reads, (*crfsCall).status),

	crfsproto.ProcStatFS:   procedure(reads, (*crfsCall).statFS),
	crfsproto.ProcGetAttr:  procedure(reads, (*crfsCall).getAttr),
	crfsproto.ProcSetAttr:  procedure(writes, (*crfsCall).setAttr),
	crfsproto.ProcLookup:   procedure(reads, (*crfsCall).lookup),
	crfsproto.ProcReadDir:  procedure(reads, (*crfsCall).readDir),
	crfsproto.ProcReadLink: procedure(reads, (*crfsCall).readLink),
	crfsproto.ProcMake:     procedure(writes, (*crfsCall).make),
	crfsproto.ProcLink:     procedure(writes, (*crfsCall).link),
	crfsproto.ProcUnlink:   procedure(writes, (*crfsCall).unlink),
	crfsproto.ProcRmdir:    procedure(writes, (*crfsCall).rmdir),
	crfsproto.ProcRename:   procedure(writes, (*crfsCall).rename),

	crfsproto.ProcGetXattr:    procedure(reads, (*crfsCall).getXattr),
	crfsproto.ProcSetXattr:    procedure(writes, (*crfsCall).setXattr),
	crfsproto.ProcListXattr:   procedure(reads, (*crfsCall).listXattr),
	crfsproto.ProcRemoveXattr: procedure(writes, (*crfsCall).removeXattr),

	crfsproto.ProcCreate:   procedure(writes, (*crfsCall).create),
	crfsproto.ProcOpen:     procedure(holds, (*crfsCall).open),
	crfsproto.ProcClose:    procedure(holds, (*crfsCall).close),
	crfsproto.ProcRead:     procedure(reads, (*crfsCall).read),
	crfsproto.ProcWrite:    procedure(writes, (*crfsCall).Write),
	crfsproto.ProcTruncate: procedure(writes, (*crfsCall).truncate),
	crfsproto.ProcAllocate: procedure(writes, (*crfsCall).allocate),
	crfsproto.ProcFind:     procedure(reads, (*crfsCall).find),
	crfsproto.ProcSetLock:  procedure(holds, (*crfsCall).setLock),
	crfsproto.ProcTestLock: procedure(reads, (*crfsCall).testLock),

	crfsproto.ProcLease:   procedure(writes, (*crfsCall).Lease),
	crfsproto.ProcPublish: procedure(writes, (*crfsCall).Publish),
	crfsproto.ProcLocate:  procedure(reads, (*crfsCall).Locate),
	crfsproto.ProcRelease: procedure(reads, (*crfsCall).Release),

	crfsproto.ProcPlace:         procedure(reads, (*crfsCall).place),
	crfsproto.ProcAddress:       procedure(reads, (*crfsCall).address),
	crfsproto.ProcPublishObject: procedure(writes, (*crfsCall).publishObject),
	crfsproto.ProcProtection:    procedure(reads, (*crfsCall).protection),
	crfsproto.ProcMap:           procedure(reads, (*crfsCall).mapRange),

	crfsproto.ProcCheckpointQuery:  procedure(reads, (*crfsCall).checkpointQuery),
	crfsproto.ProcCheckpointChange: procedure(writes, (*crfsCall).checkpoint),
}

// effect is what a procedure does, which decides when it may run.
type effect uint8

const (
	greets   effect = iota // comes before there is a session
	reads                  // may finish late and do no harm
	holds                  // changes the session's opens or locks
	reclaims               // holds, and only after a restart
	writes                 // changes the export
)

type crfsProcedure struct {
	effect effect
	run    datapath.Handler[*crfsCall]
}

func procedure[A any, Args interface {
	*A
	xdr.Message
}](effect effect, handle func(*crfsCall, Args) (xdr.Message, error)) crfsProcedure {
	return crfsProcedure{effect, datapath.Decoded(handle)}
}

// crfsCall is a call being served.
type crfsCall struct {
	datapath.Call
	server   *Server
	conn     *conn
	req      *oncrpc.Request
	header   crfsproto.Header
	session  *session         // nil while the procedure greets
	who      vfs.Cred         // after the export's rules
	sequence uint64           // as the store knows it
	openID   crfsproto.OpenID // that it acts on, or 0
}

func (c *conn) serveCRFS(req *oncrpc.Request) error {
	c.server.counters.calls.Add(1)
	proc, known := crfsProcedures[crfsproto.Proc(req.Number)]
	switch {
	case crfsproto.Proc(req.Number) == crfsproto.ProcNull:
		return req.Reply(nil, nil)
	case !known:
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.ProcedureUnavailable})
	}
	call := &crfsCall{server: c.server, conn: c, req: req}
	call.Call = c.data.Call(req, call)
	results, err := call.run(proc)
	if err == nil && !c.has(crfsproto.ACLs) {
		crfsproto.HideACLs(results)
	}
	return call.Answer(results, err)
}

func (call *crfsCall) run(proc crfsProcedure) (results xdr.Message, err error) {
	args := xdr.Decoder(call.req.Args)
	if call.header.Code(args); args.Err() != nil {
		return nil, datapath.ErrGarbage
	}
	if proc.effect == greets {
		return proc.run(call, args)
	}
	se := call.conn.session.Load()
	if se == nil || uint64(se.id) != call.header.Session {
		return nil, vfs.ErrSessionLost
	}
	se.silence.Store(0)
	se.working.Add(1)
	defer se.working.Add(-1)
	if proc.effect != reads {
		se.gate.RLock()
		defer se.gate.RUnlock()
	}
	call.session, call.Working = se, &se.working
	call.sequence = storedSequence(crfsproto.Proc(call.req.Number), proc.effect, call.header.Sequence)
	if err := call.check(proc.effect); err != nil {
		return nil, err
	}
	if call.who, err = se.export.Caller(call.conn.peer.Process, call.header.Who); err != nil {
		return nil, err
	}
	call.who.Host = call.conn.identity.Load().label
	if results, err = proc.run(call, args); err != nil {
		se.export.AuditRefusal(call.server.log, se.writers.actor(call.who, call.openID), err)
	}
	return results, err
}

// check refuses a call that its session may not make now.
func (call *crfsCall) check(effect effect) error {
	switch se := call.session; {
	case se.ended.Load() || se.conn.Load() != call.conn:
		return vfs.ErrSessionLost
	case se.reclaiming.Load() && effect != reclaims:
		return vfs.ErrLater
	case !se.reclaiming.Load() && effect == reclaims:
		return vfs.Errorf(syscall.EPROTO, "the session has nothing to reclaim")
	case effect == writes && se.export.Rules().ReadOnly:
		return syscall.EROFS
	}
	return nil
}

// storedSequence returns the number under which the store remembers a call, or 0.
// A repeat is answered with no check of permissions, so no call that opens a
// file may pass for the repeat of some other change to it.
func storedSequence(proc crfsproto.Proc, effect effect, sequence uint64) uint64 {
	switch {
	case effect != writes || sequence == 0:
		return 0
	case proc == crfsproto.ProcCreate:
		return 2*sequence + 1
	}
	return 2 * sequence
}

// request tells the store whose call this is, so that it happens once.
func (call *crfsCall) request(open crfsproto.OpenID) persist.Request {
	return persist.Request{Session: call.session.id, Slot: call.header.Slot, Sequence: call.sequence, OpenID: uint64(open)}
}

// fs returns the session's export, on behalf of this call.
func (call *crfsCall) fs() persist.Export { return call.session.export.FS.In(call.request(0)) }

// file returns one of the session's opens, on behalf of this call.
func (call *crfsCall) file(id crfsproto.OpenID) (persist.File, error) {
	call.openID = id
	file, err := call.server.store.File(call.session.id, uint64(id))
	if err != nil {
		return file, err
	}
	return file.In(call.request(id)), nil
}
