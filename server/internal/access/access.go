// Package access holds a server's exports, and the rules that every program
// applies to them: which hosts may enter, and as whom their callers act.
package access

import (
	"net/netip"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// nobody is the user and group of a squashed or anonymous caller.
const nobody = 65534

// Rules has the fields of a server.Export, which documents them.
type Rules struct {
	Name              string
	Allow             []netip.Prefix
	ReadOnly          bool
	NoRootSquash      bool
	QuotaBytes        int64
	Quotas            persist.Quotas
	Copies, MaxCopies int
	Key               []byte
	RequireTLS        bool
}

// Admits reports whether the export is open to the peer's host.
func (e *Export) Admits(peer oncrpc.Peer) bool {
	if peer.Process != nil {
		return true
	}
	host := peer.Addr.Addr().Unmap().WithZone("")
	if host.IsLoopback() || host.IsValid() && host == peer.Local.Addr().Unmap().WithZone("") {
		return true
	}
	return slices.ContainsFunc(e.Rules().Allow, func(network netip.Prefix) bool { return network.Contains(host) })
}

// CheckHost refuses a peer whose host the export does not admit, or that needs TLS.
func (e *Export) CheckHost(peer oncrpc.Peer) error {
	if e.withdrawn.Load() {
		return noSuchExport(e.Name)
	}
	if !e.Admits(peer) {
		return vfs.Errorf(syscall.EACCES, "the server does not admit %s; add its network to crfsd's --allow, or to the export's", peer.Addr.Addr().Unmap())
	}
	if e.Rules().RequireTLS && !peer.Private() {
		return vfs.Errorf(syscall.EACCES, "export %q demands TLS; mount it with crfs, at a tls:// URL", e.Name)
	}
	return nil
}

// NFSCaller applies every access rule but ReadOnly to a call from a stock
// NFS client, and returns who it acts as.
func (e *Export) NFSCaller(peer oncrpc.Peer, auth oncrpc.Auth) (vfs.Cred, error) {
	if err := e.CheckHost(peer); err != nil {
		return vfs.Cred{}, err
	}
	if len(e.Rules().Key) > 0 {
		return vfs.Cred{}, vfs.Errorf(syscall.EACCES, "export %q needs a shared key, which NFS cannot prove; mount it with crfs", e.Name)
	}
	if !auth.Sys {
		return vfs.Cred{UID: nobody, GID: nobody}, nil
	}
	return e.Caller(peer.Process, vfs.Cred{UID: auth.UID, GID: auth.GID, Groups: auth.Groups})
}

// Caller turns who a call claims to be into who it acts as. Only a peer on shm
// has a process.
func (e *Export) Caller(process *oncrpc.Auth, claimed vfs.Cred) (vfs.Cred, error) {
	switch {
	case process != nil && process.UID != 0:
		return confine(claimed, process)
	case process != nil || e.Rules().NoRootSquash:
		return claimed, nil
	default:
		return squash(claimed), nil
	}
}

// confine keeps an ordinary process to the identity that the kernel vouches for.
func confine(claimed vfs.Cred, process *oncrpc.Auth) (vfs.Cred, error) {
	actual := vfs.Cred{UID: process.UID, GID: process.GID, Groups: process.Groups}
	// Root may do whatever the process may, so root using its mount acts as it.
	if claimed.UID == 0 {
		return actual, nil
	}
	if claimed.UID != actual.UID {
		return vfs.Cred{}, vfs.Errorf(syscall.EACCES, "a mount run by user %d cannot act as user %d; run it as root to share it", actual.UID, claimed.UID)
	}
	if !actual.InGroup(claimed.GID) {
		claimed.GID = actual.GID
	}
	claimed.Groups = slices.DeleteFunc(slices.Clone(claimed.Groups), func(gid uint32) bool { return !actual.InGroup(gid) })
	return claimed, nil
}

// squash takes root's user and group away from a caller.
func squash(who vfs.Cred) vfs.Cred {
	if who.UID == 0 {
		return vfs.Cred{UID: nobody, GID: nobody}
	}
	if who.GID == 0 {
		who.GID = nobody
	}
	if slices.Contains(who.Groups, 0) {
		who.Groups = slices.DeleteFunc(slices.Clone(who.Groups), func(gid uint32) bool { return gid == 0 })
	}
	return who
}
