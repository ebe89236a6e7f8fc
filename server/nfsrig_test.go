package server

import (
	"bytes"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const nfsTestUser = 1000

// nfsRig is a server on a simulated medium, called without a transport, so that
// a test can be any peer and repeat any XID.
type nfsRig struct {
	testing.TB
	config Config
	medium *sim.Medium
	store  *persist.Store
	server *Server
	root   vfs.Handle

	peer oncrpc.Peer
	auth oncrpc.Auth
	xid  uint32 // of every call, if not 0
}

var nfsLastXID atomic.Uint32

func newNFSRig(t testing.TB, exports ...Export) *nfsRig {
	r := &nfsRig{
		TB: t, config: Config{Exports: exports, Logger: slog.New(slog.DiscardHandler)},
		auth: oncrpc.Auth{Sys: true, UID: nfsTestUser, GID: nfsTestUser},
	}
	r = r.from("127.0.0.1:700")
	m := sim.New(sim.Pmem, 64<<20)
	r.must(persist.Format(m, persist.FormatOptions{}))
	r.start(m)
	return r
}

func (r *nfsRig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *nfsRig) start(m *sim.Medium) {
	store, err := persist.Open(m, persist.Options{Log: r.config.Logger})
	r.must(err)
	server, err := New(store, r.config)
	r.must(err)
	r.medium, r.store, r.server, r.root = m, store, server, server.exports.All()[0].FS.Root()
	r.Cleanup(func() {
		r.must(server.Close())
		_ = store.Close() // a test may have broken its medium
		r.must(m.Close())
	})
}

// cutPower restarts the server on only what was durable.
func (r *nfsRig) cutPower() { r.start(r.medium.Crash(nil)) }

func (r nfsRig) from(addr string) *nfsRig {
	r.peer = oncrpc.Peer{Transport: "tcp", Addr: netip.MustParseAddrPort(addr), Account: new(oncrpc.Account), Disconnect: func() {}}
	return &r
}

func (r nfsRig) as(uid uint32) *nfsRig {
	r.auth = oncrpc.Auth{Sys: true, UID: uid, GID: uid}
	return &r
}

// repeating returns a rig whose calls all have one XID.
func (r nfsRig) repeating() *nfsRig {
	r.xid = nfsLastXID.Add(1)
	return &r
}

// nfsExchange is the transport's side of a call, in memory.
type nfsExchange struct {
	in, results, out []byte
	refusal          oncrpc.Refusal
	answers          int
}

func (x *nfsExchange) PayloadBytes() int                    { return len(x.in) }
func (x *nfsExchange) Payload() ([]byte, error)             { return x.in, nil }
func (x *nfsExchange) PayloadInto(dst []byte) error         { copy(dst, x.in); return nil }
func (x *nfsExchange) Buffer(sizeBytes int) ([]byte, error) { return make([]byte, sizeBytes), nil }

func (x *nfsExchange) Reply(results, payload []byte) error {
	x.results, x.out, x.answers = bytes.Clone(results), bytes.Clone(payload), x.answers+1
	return nil
}

func (x *nfsExchange) Refuse(why oncrpc.Refusal) error {
	x.refusal, x.answers = why, x.answers+1
	return nil
}

func (r *nfsRig) send(procedure oncrpc.Procedure, args, payload []byte) *nfsExchange {
	r.Helper()
	handler, err := r.server.Admit(r.peer)
	r.must(err)
	defer handler.Close()
	x, xid := &nfsExchange{in: payload}, r.xid
	if xid == 0 {
		xid = nfsLastXID.Add(1)
	}
	handler.Serve(&oncrpc.Request{Procedure: procedure, XID: xid, Auth: r.auth, Args: args, Exchange: x})
	if x.answers != 1 {
		r.Fatalf("%v was answered %d times", procedure, x.answers)
	}
	return x
}

// exchange requires that the reply is exactly one result, and returns its payload.
func (r *nfsRig) exchange(procedure oncrpc.Procedure, args xdr.Message, payload []byte, result xdr.Message) []byte {
	r.Helper()
	x := r.send(procedure, xdr.Append(nil, args), payload)
	c := xdr.Decoder(x.results)
	if result.Code(c); x.refusal.Code != 0 || c.Err() != nil || len(c.Bytes()) > 0 {
		r.Fatalf("%v: refusal %d, %v, %d bytes left over", procedure, x.refusal.Code, c.Err(), len(c.Bytes()))
	}
	return x.out
}

// expect makes a call that must end with the given status.
func (r *nfsRig) expect(want nfs3.Status, procedure uint32, args nfs3.Args, result nfs3.Result, payload ...byte) []byte {
	r.Helper()
	out := r.exchange(nfs3.Procedure(procedure), args, payload, result)
	if got := *result.Outcome(); got != want {
		r.Fatalf("procedure %d: got %v, want %v", procedure, got, want)
	}
	return out
}

func nfsMode(perm uint32) vfs.Change { return vfs.Change{Fields: vfs.SetMode, Mode: perm} }

func (r *nfsRig) at(name string) nfs3.Where { return nfs3.Where{Dir: r.root, Name: name} }

func (r *nfsRig) create(w nfs3.Where, perm uint32) vfs.Handle {
	r.Helper()
	var result nfs3.MakeResult
	r.expect(nfs3.OK, nfs3.ProcCreate, &nfs3.CreateArgs{Where: w, Mode: nfs3.Guarded, Change: nfsMode(perm)}, &result)
	return result.Handle
}

func (r *nfsRig) mkdir(w nfs3.Where, perm uint32) vfs.Handle {
	r.Helper()
	var result nfs3.MakeResult
	r.expect(nfs3.OK, nfs3.ProcMkdir, &nfs3.MkdirArgs{Where: w, Change: nfsMode(perm)}, &result)
	return result.Handle
}

func (r *nfsRig) attr(h vfs.Handle) nfs3.Attr {
	r.Helper()
	var result nfs3.GetAttrResult
	r.expect(nfs3.OK, nfs3.ProcGetAttr, &nfs3.HandleArgs{Handle: h}, &result)
	return result.Attr
}

func (r *nfsRig) write(want nfs3.Status, h vfs.Handle, offset uint64, data []byte, stability nfs3.Stability) (result nfs3.WriteResult) {
	r.Helper()
	args := &nfs3.WriteArgs{RangeArgs: nfs3.RangeArgs{Handle: h, Offset: offset, Count: uint32(len(data))}, Stability: stability}
	r.expect(want, nfs3.ProcWrite, args, &result, data...)
	return result
}

func (r *nfsRig) contents(h vfs.Handle) string {
	r.Helper()
	return string(r.expect(nfs3.OK, nfs3.ProcRead, &nfs3.RangeArgs{Handle: h, Count: 1 << 20}, new(nfs3.ReadResult)))
}

func nfsEqual[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.200v, want %.200v", what, any(got), any(want))
	}
}

// nfsSample is a well-formed call.
type nfsSample struct {
	procedure uint32
	mutates   bool
	args      nfs3.Args
	payload   []byte
	result    nfs3.Result
}

// samples returns a call to each procedure but NULL. Made in order, all succeed.
func (r *nfsRig) samples() []nfsSample {
	file, dir := r.create(r.at("file"), 0o644), r.mkdir(r.at("dir"), 0o755)
	var link nfs3.MakeResult
	r.expect(nfs3.OK, nfs3.ProcSymlink, &nfs3.SymlinkArgs{Where: r.at("link"), Length: 4}, &link, []byte("file")...)
	in := func(name string) *nfs3.Where { return &nfs3.Where{Dir: dir, Name: name} }
	whole, top := nfs3.RangeArgs{Handle: file, Count: 5}, &nfs3.HandleArgs{Handle: r.root}
	return []nfsSample{
		{nfs3.ProcGetAttr, false, top, nil, new(nfs3.GetAttrResult)},
		{nfs3.ProcSetAttr, true, &nfs3.SetAttrArgs{Handle: file, Change: nfsMode(0o664)}, nil, new(nfs3.WCCResult)},
		{nfs3.ProcLookup, false, in(".."), nil, new(nfs3.LookupResult)},
		{nfs3.ProcAccess, false, &nfs3.AccessArgs{Handle: file, Rights: 0x3f}, nil, new(nfs3.AccessResult)},
		{nfs3.ProcReadLink, false, &nfs3.HandleArgs{Handle: link.Handle}, nil, new(nfs3.ReadLinkResult)},
		{nfs3.ProcRead, false, &whole, nil, new(nfs3.ReadResult)},
		{nfs3.ProcWrite, true, &nfs3.WriteArgs{RangeArgs: whole}, []byte("hello"), new(nfs3.WriteResult)},
		{nfs3.ProcCreate, true, &nfs3.CreateArgs{Where: *in("a"), Mode: nfs3.Guarded}, nil, new(nfs3.MakeResult)},
		{nfs3.ProcMkdir, true, &nfs3.MkdirArgs{Where: *in("b")}, nil, new(nfs3.MakeResult)},
		{nfs3.ProcSymlink, true, &nfs3.SymlinkArgs{Where: *in("c"), Length: 1}, []byte("a"), new(nfs3.MakeResult)},
		{nfs3.ProcMknod, true, &nfs3.MknodArgs{Where: *in("d"), Type: 0o010000}, nil, new(nfs3.MakeResult)},
		{nfs3.ProcRemove, true, in("a"), nil, new(nfs3.WCCResult)},
		{nfs3.ProcRmdir, true, in("b"), nil, new(nfs3.WCCResult)},
		{nfs3.ProcRename, true, &nfs3.RenameArgs{From: *in("c"), To: *in("e")}, nil, new(nfs3.RenameResult)},
		{nfs3.ProcLink, true, &nfs3.LinkArgs{Handle: file, To: *in("f")}, nil, new(nfs3.LinkResult)},
		{nfs3.ProcReadDir, false, &nfs3.ReadDirArgs{Dir: dir, MaxBytes: 4096}, nil, new(nfs3.ReadDirResult)},
		{nfs3.ProcReadDirPlus, false, &nfs3.ReadDirArgs{Plus: true, Dir: dir, MaxBytes: 4096}, nil, &nfs3.ReadDirResult{Plus: true}},
		{nfs3.ProcFSStat, false, top, nil, new(nfs3.FSStatResult)},
		{nfs3.ProcFSInfo, false, top, nil, new(nfs3.FSInfoResult)},
		{nfs3.ProcPathConf, false, top, nil, new(nfs3.PathConfResult)},
		{nfs3.ProcCommit, false, &whole, nil, new(nfs3.CommitResult)},
	}
}

func (r *nfsRig) try(want nfs3.Status, s nfsSample) {
	r.Helper()
	r.expect(want, s.procedure, s.args, s.result, s.payload...)
}
