package fusefs

import (
	"os"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

// kernelNeedsACLs reports whether the kernel's own check could refuse what an ACL
// allows. Told of ACLs, it asks for one at each step of a path through another
// user's directory, which a mount that only the host's root may use can spare.
func kernelNeedsACLs(options Options) bool {
	users, _ := os.ReadFile("/proc/self/uid_map") // if it is unknown, the kernel is told
	hostRoot := os.Geteuid() == 0 && strings.Join(strings.Fields(string(users)), " ") == "0 0 4294967295"
	return options.AllowOther || !hostRoot
}

// newMode applies the umask where the kernel has left that to the mount.
func (fs *filesystem) newMode(mode, umask uint32) uint32 {
	if fs.acls {
		return vfs.Masked(mode, umask)
	}
	return mode
}

// getACL asks the source only about a file that has one. The kernel has just
// looked the name up, or has attributes that are as recent as it needs them.
func (fs *filesystem) getACL(in *fuse.InHeader, name string) ([]byte, error) {
	n := fs.nodes.get(in.NodeId)
	if attr := n.lastAttr(); attr.Mode != 0 && !attr.HasACL {
		return nil, syscall.ENODATA
	}
	value, err := fs.engine.GetXattr(fs.groups.guess(in.Caller), n.handle, name)
	// The directory has been removed, or a pair has failed over to an older release.
	if errno := vfs.Errno(err); errno == syscall.ESTALE || errno == syscall.EOPNOTSUPP {
		return nil, syscall.ENODATA
	}
	return value, err
}

// setACL may change the mode too. An empty value removes the ACL.
func (fs *filesystem) setACL(in *fuse.InHeader, name string, value []byte) error {
	n := fs.nodes.get(in.NodeId)
	err := fs.asSetting(n.lastAttr().Mode, in, func(who vfs.Cred) error { return fs.engine.SetXattr(who, n.handle, name, value, 0) })
	if err == nil {
		n.mu.Lock()
		n.attr.HasACL = true // until the next attributes say
		n.mu.Unlock()
		fs.dropAttributes(n)
	}
	return err
}
