package nfs

import (
	"path"
	"strings"
	"sync"
	"syscall"

	"github.com/crfs/crfs/server/internal/access"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	mountsKept      = 4096
	mountReplyBytes = 60 << 10 // a list is cut short here
)

// ServeMount is Serve for the MOUNT program, which turns a path into a first handle.
// It grants nothing: the rules of an export are applied again to every NFS call.
func (n *Service) ServeMount(peer *oncrpc.Peer, req *oncrpc.Request) error {
	var args nfs3.PathArgs
	if req.Number == nfs3.MountProcMount || req.Number == nfs3.MountProcUnmount {
		if xdr.Decode(req.Args, &args) != nil {
			return req.Refuse(oncrpc.Refusal{Code: oncrpc.GarbageArgs})
		}
	}
	mount := nfs3.Mount{Host: access.Address(*peer), Path: path.Clean("/" + args.Path)}
	var result xdr.Message = &xdr.Void{}
	switch req.Number {
	case nfs3.MountProcNull:
	case nfs3.MountProcMount:
		result = n.mount(*peer, req.Auth, mount)
	case nfs3.MountProcDump:
		result = &nfs3.DumpResult{Mounts: n.mounts.visibleTo(*peer)}
	case nfs3.MountProcUnmount:
		n.mounts.remove(func(other nfs3.Mount) bool { return other == mount })
	case nfs3.MountProcUnmountAll:
		n.mounts.remove(func(other nfs3.Mount) bool { return other.Host == mount.Host })
	case nfs3.MountProcExport:
		result = &nfs3.ExportResult{Exports: n.mountableExports(*peer)}
	default:
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.ProcedureUnavailable})
	}
	return req.Reply(xdr.Append(nil, result), nil)
}

func (n *Service) mount(peer oncrpc.Peer, auth oncrpc.Auth, mount nfs3.Mount) *nfs3.MountResult {
	e, root, err := n.mountRoot(peer, auth, mount.Path)
	if err != nil {
		// The client hears only a number, so the remedy goes to the log.
		n.config.Refusals.Do(func() {
			n.config.Log.Warn("refused an NFS mount", "client", mount.Host, "path", mount.Path, "error", err)
		})
		return &nfs3.MountResult{Status: nfs3.StatusOf(err)}
	}
	n.mounts.add(mount, e)
	n.config.Log.Info("an NFS client mounted", "export", e.Name, "path", mount.Path, "uid", auth.UID, "host", mount.Host)
	return &nfs3.MountResult{Root: root, Flavors: []uint32{nfs3.AuthSys}}
}

// mountRoot walks a clean path, with the caller's own rights.
func (n *Service) mountRoot(peer oncrpc.Peer, auth oncrpc.Auth, dir string) (*access.Export, vfs.Handle, error) {
	if len(dir) > nfs3.MaxPath {
		return nil, "", syscall.ENAMETOOLONG
	}
	e, beneath, err := n.mountExport(dir)
	if err != nil {
		return nil, "", err
	}
	who, err := e.NFSCaller(peer, auth)
	if err != nil {
		return nil, "", err
	}
	root := e.FS.Root()
	for name := range strings.FieldsFuncSeq(beneath, func(r rune) bool { return r == '/' }) {
		entry, err := e.FS.Lookup(who, root, name)
		if err == nil && entry.Attr.Type() != syscall.S_IFDIR {
			err = syscall.ENOTDIR
		}
		if err != nil {
			return nil, "", err
		}
		root = entry.Handle
	}
	return e, root, nil
}

// mountExport splits a path into an export and a directory within it. A path
// that begins with no export's name lies in the export that has none.
func (n *Service) mountExport(dir string) (e *access.Export, beneath string, err error) {
	name, beneath, _ := strings.Cut(dir[1:], "/")
	if e, err = n.config.Exports.Named(name); err == nil {
		return e, beneath, nil
	}
	if unnamed := n.config.Exports.Find(""); unnamed != nil {
		return unnamed, dir, nil
	}
	return nil, "", err
}

// mountable reports whether a stock client on the peer's host may use e.
func mountable(e *access.Export, peer oncrpc.Peer) bool {
	return e.CheckHost(peer) == nil && len(e.Rules().Key) == 0
}

func (n *Service) mountableExports(peer oncrpc.Peer) []nfs3.Export {
	var exports []nfs3.Export
	room := mountReplyBytes
	for _, e := range n.config.Exports.All() {
		if !mountable(e, peer) {
			continue
		}
		listed := nfs3.Export{Path: "/" + e.Name, Hosts: []string{"localhost"}}
		for _, network := range e.Rules().Allow {
			listed.Hosts = append(listed.Hosts, network.String())
		}
		if room -= len(xdr.Append(nil, &nfs3.ExportResult{Exports: []nfs3.Export{listed}})); room < 0 {
			break
		}
		exports = append(exports, listed)
	}
	return exports
}

// mountTable is what DUMP reports. It is only advice: clients die without
// unmounting, and a restart or its bound makes it forget.
type mountTable struct {
	mu     sync.Mutex
	mounts *simplelru.LRU[nfs3.Mount, *access.Export]
}

func newMountTable() *mountTable {
	return &mountTable{mounts: boundedMap[nfs3.Mount, *access.Export](mountsKept)}
}

func (t *mountTable) add(mount nfs3.Mount, e *access.Export) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.mounts.Add(mount, e)
}

func (t *mountTable) remove(matches func(nfs3.Mount) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, mount := range t.mounts.Keys() {
		if matches(mount) {
			t.mounts.Remove(mount)
		}
	}
}

func (t *mountTable) visibleTo(peer oncrpc.Peer) []nfs3.Mount {
	t.mu.Lock()
	defer t.mu.Unlock()
	var mounts []nfs3.Mount
	room := mountReplyBytes
	for _, mount := range t.mounts.Keys() {
		if e, _ := t.mounts.Peek(mount); !mountable(e, peer) {
			continue
		}
		const framingBytes = 3*4 + 2*3 // three words and two paddings
		if room -= len(mount.Host) + len(mount.Path) + framingBytes; room < 0 {
			break
		}
		mounts = append(mounts, mount)
	}
	return mounts
}
