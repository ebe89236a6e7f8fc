package fusefs

import (
	"crypto/rand"
	"strings"
	"sync"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

const tmpfilePrefix = ".crfs-tmpfile-"

// hiddenName keeps an O_TMPFILE file linkable, which no source does for a file
// that has lost its last name. This mount neither lists nor counts it, and
// removes it when the file is linked or closed.
type hiddenName struct {
	owner vfs.Cred
	dir   vfs.Handle // holds a reference
	name  string
}

// hiddenNames is a set of names, each unique in the world.
type hiddenNames struct{ sync.Map }

func (h *hiddenNames) has(name string) bool {
	if !strings.HasPrefix(name, tmpfilePrefix) {
		return false
	}
	_, found := h.Load(name)
	return found
}

func (fs *filesystem) Tmpfile(_ <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	who := fs.groups.exact(in.Caller)
	dir, err := fs.engine.Lookup(who, fs.handle(in.NodeId), ".")
	if err != nil {
		return fs.status(err)
	}
	hidden := &hiddenName{owner: who, dir: dir.Handle, name: tmpfilePrefix + rand.Text()}
	fs.hidden.Store(hidden.name, nil)
	o, entry, err := fs.createNew(in, hidden.name)
	if err != nil {
		fs.hidden.Delete(hidden.name)
		fs.engine.Forget(dir.Handle, 1)
		return fs.status(err)
	}
	o.node = fs.replyEntry(&in.InHeader, hidden.name, entry, fs.now(), &out.EntryOut)
	o.node.hidden.Store(hidden)
	out.Nlink = 0
	if neverLinked := in.Flags&syscall.O_EXCL != 0; neverLinked {
		fs.dropHiddenName(o.node)
	}
	fs.registerOpen(o, in.Caller, &out.OpenOut)
	return fuse.OK
}

// dropHiddenName reports whether it removed a name.
func (fs *filesystem) dropHiddenName(n *node) bool {
	hidden := n.hidden.Swap(nil)
	if hidden == nil {
		return false
	}
	defer fs.engine.Forget(hidden.dir, 1)
	defer fs.hidden.Delete(hidden.name)
	err := fs.engine.Unlink(hidden.owner, hidden.dir, hidden.name)
	if err != nil {
		fs.logger.Warn("a temporary file is left behind", "name", hidden.name, "error", err)
	}
	return err == nil
}
