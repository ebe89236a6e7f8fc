package fusefs

import (
	"slices"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

const maxCachedUsers = 4096

// groupCache supplies the supplementary groups that FUSE leaves out.
//
// Reading them costs as much as a request, so they are guessed from the user's
// last call. The kernel has already checked the call against the true groups: a
// wrong guess can only make the source refuse, and then they are read afresh.
type groupCache struct {
	mu     sync.RWMutex
	byUser map[fuse.Owner][]uint32
}

func (c *groupCache) guess(caller fuse.Caller) vfs.Cred {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return vfs.Cred{UID: caller.Uid, GID: caller.Gid, Groups: c.byUser[caller.Owner]}
}

// exact returns the caller's true credentials, if its process can be seen.
func (c *groupCache) exact(caller fuse.Caller) vfs.Cred {
	if caller.Uid == 0 {
		return c.guess(caller)
	}
	status := statusOf(caller.Pid)
	if status == "" {
		return c.guess(caller)
	}
	groups := status.groups()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byUser == nil || len(c.byUser) >= maxCachedUsers {
		c.byUser = map[fuse.Owner][]uint32{}
	}
	c.byUser[caller.Owner] = groups
	return vfs.Cred{UID: caller.Uid, GID: caller.Gid, Groups: groups}
}

// as makes a call on the caller's behalf.
func (fs *filesystem) as(in *fuse.InHeader, call func(who vfs.Cred) error) error {
	guessed := fs.groups.guess(in.Caller)
	err := call(guessed)
	if !refused(err) {
		return err
	}
	if who := fs.groups.exact(in.Caller); !slices.Equal(who.Groups, guessed.Groups) {
		return call(who)
	}
	return err
}

// asSetting is as for a call that sets mode. The source drops the set-group-ID
// bit, without refusing, for a caller outside the group.
func (fs *filesystem) asSetting(mode uint32, in *fuse.InHeader, call func(who vfs.Cred) error) error {
	if mode&syscall.S_ISGID != 0 {
		return call(fs.groups.exact(in.Caller))
	}
	return fs.as(in, call)
}

func refused(err error) bool {
	errno := vfs.Errno(err)
	return errno == syscall.EACCES || errno == syscall.EPERM
}
