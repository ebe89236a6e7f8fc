package server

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

// export is an Export joined to its tree in the store.
type export struct {
	Export
	fs persist.Export
}

// exportNamed finds the export that a client asks for.
func (s *Server) exportNamed(name string) (*export, error) {
	for _, e := range s.exports {
		if e.Name == name {
			return e, nil
		}
	}
	if name == "" {
		return s.exports[0], nil
	}
	return nil, vfs.Errorf(syscall.ENOENT, "the server has no export named %q; check the URL against its configuration", name)
}

// exportOf finds the export that a handle belongs to.
func (s *Server) exportOf(h vfs.Handle) (*export, error) {
	tree, err := s.store.ExportOf(h)
	if err != nil {
		return nil, err
	}
	for _, e := range s.exports {
		if e.Name == tree.Name() {
			return e, nil
		}
	}
	return nil, syscall.ESTALE
}

// admits reports whether the export is open to the peer's host.
func (e *export) admits(peer oncrpc.Peer) bool {
	if peer.Process != nil {
		return true
	}
	host := peer.Addr.Addr().Unmap().WithZone("")
	if host.IsLoopback() || host.IsValid() && host == peer.Local.Addr().Unmap().WithZone("") {
		return true
	}
	return slices.ContainsFunc(e.Allow, func(network netip.Prefix) bool { return network.Contains(host) })
}

// checkHost refuses a connection whose host the export does not admit.
func (c *conn) checkHost(e *export) error {
	if e.admits(c.peer) {
		return nil
	}
	return vfs.Errorf(syscall.EACCES, "the server does not admit %s; add its network to crfsd's --allow, or to the export's", c.peer.Addr.Addr().Unmap())
}

// stockCaller applies every access rule but ReadOnly to a call from a stock
// NFS client, and returns who it acts as.
func (c *conn) stockCaller(e *export, auth oncrpc.Auth) (vfs.Cred, error) {
	if err := c.checkHost(e); err != nil {
		return vfs.Cred{}, err
	}
	if len(e.Key) > 0 {
		return vfs.Cred{}, vfs.Errorf(syscall.EACCES, "export %q needs a shared key, which NFS cannot prove; mount it with crfs", e.Name)
	}
	if !auth.Sys {
		return vfs.Cred{UID: nobody, GID: nobody}, nil
	}
	return c.caller(e, vfs.Cred{UID: auth.UID, GID: auth.GID, Groups: auth.Groups})
}

// caller turns who a call claims to be into who it acts as.
func (c *conn) caller(e *export, claimed vfs.Cred) (vfs.Cred, error) {
	switch process := c.peer.Process; {
	case process != nil && process.UID != 0:
		return confine(claimed, process)
	case process != nil || e.NoRootSquash:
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
