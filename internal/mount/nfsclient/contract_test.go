package nfsclient

import (
	"testing"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/internal/vfs/vfstest"
)

func runContract(t *testing.T, fs *FS) {
	vfstest.Run(t, vfstest.Source{
		New: func(*testing.T) vfs.FS { return fs },
		Lacks: vfstest.Xattrs | vfstest.Locks | vfstest.Allocate | vfstest.Holes |
			vfstest.RenameNoReplace | vfstest.RenameExchange | vfstest.OpenRights,
	})
	equal(t, "files still tracked", len(fs.opens.files), 0)
}

func TestContractOverTCP(t *testing.T) { runContract(t, newFiler(t).mount()) }

func TestContractOverChunks(t *testing.T) {
	testenv.Root(t) // on shm nobody else may act for other users
	runContract(t, dial(t, newFiler(t).listen(link.URL{Scheme: link.SHM, Socket: testenv.Dir(t) + "/sock"})))
}

func TestContractOnAGrudgingServer(t *testing.T) {
	f := newFiler(t)
	f.intercept(grudge)
	runContract(t, f.mount())
}

const grudgedBytes = 20_000

// grudge gives the least that RFC 1813 allows: short transfers, no optional
// attributes or handles, no READDIRPLUS, no exclusive CREATE, and cookies from 1.
func grudge(req *oncrpc.Request, serve func(*oncrpc.Request)) {
	if req.Program != nfs3.Program {
		serve(req)
		return
	}
	switch req.Number {
	case nfs3.ProcRead:
		args := decode(req.Args, new(nfs3.RangeArgs))
		args.Count = min(args.Count, grudgedBytes)
		req.Args = xdr.Append(nil, args)
		serve(req)
	case nfs3.ProcWrite:
		args := decode(req.Args, new(nfs3.WriteArgs))
		args.Count, args.Stability = min(args.Count, grudgedBytes), nfs3.Unstable
		req.Args, req.Exchange = xdr.Append(nil, args), shortened{req.Exchange, int(args.Count)}
		amend(req, serve, new(nfs3.WriteResult), func(r *nfs3.WriteResult) { r.WCC = nfs3.WCC{} })
	case nfs3.ProcCreate, nfs3.ProcMkdir, nfs3.ProcSymlink, nfs3.ProcMknod:
		if req.Number == nfs3.ProcCreate && decode(req.Args, new(nfs3.CreateArgs)).Mode == nfs3.Exclusive {
			reply(req, &nfs3.MakeResult{Status: nfs3.ErrNotSupp})
			return
		}
		amend(req, serve, new(nfs3.MakeResult), func(r *nfs3.MakeResult) { *r = nfs3.MakeResult{Status: r.Status} })
	case nfs3.ProcLookup:
		amend(req, serve, new(nfs3.LookupResult), func(r *nfs3.LookupResult) { r.Attr = nfs3.PostOp{} })
	case nfs3.ProcAccess:
		amend(req, serve, new(nfs3.AccessResult), func(r *nfs3.AccessResult) { r.Attr = nfs3.PostOp{} })
	case nfs3.ProcSetAttr:
		amend(req, serve, new(nfs3.WCCResult), func(r *nfs3.WCCResult) { r.WCC = nfs3.WCC{} })
	case nfs3.ProcCommit:
		amend(req, serve, new(nfs3.CommitResult), func(r *nfs3.CommitResult) { r.WCC = nfs3.WCC{} })
	case nfs3.ProcReadDirPlus:
		reply(req, &nfs3.ReadDirResult{Status: nfs3.ErrNotSupp})
	case nfs3.ProcReadDir:
		listFromOne(req, serve)
	default:
		serve(req)
	}
}

// listFromOne has no dots, lowers every cookie by 2, and demands its verifier back.
func listFromOne(req *oncrpc.Request, serve func(*oncrpc.Request)) {
	const verifier = 77
	args := decode(req.Args, new(nfs3.ReadDirArgs))
	if args.Cookie != 0 && args.Verifier != verifier {
		reply(req, &nfs3.ReadDirResult{Status: nfs3.ErrBadCookie})
		return
	}
	args.Cookie += 2
	req.Args = xdr.Append(nil, args)
	amend(req, serve, new(nfs3.ReadDirResult), func(r *nfs3.ReadDirResult) {
		r.Verifier = verifier
		for i := range r.Entries {
			r.Entries[i].Cookie -= 2
		}
	})
}

type shortened struct {
	oncrpc.Exchange
	length int
}

func (s shortened) PayloadBytes() int { return s.length }

func (s shortened) Payload() ([]byte, error) {
	payload, err := s.Exchange.Payload()
	return payload[:s.length], err
}
