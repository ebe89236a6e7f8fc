package dirfs

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

// maxDepth ends a walk that renames from outside have turned into a circle.
const maxDepth = 4096

// pinned is a node with an O_PATH descriptor, for the length of one call.
type pinned struct {
	*node
	fd int
}

func (p pinned) unpin() { release(p.fd) }

// pin finds the file behind a handle.
func (fs *FS) pin(who vfs.Cred, h vfs.Handle) (pinned, error) {
	n, err := fs.nodes.find(h)
	if err != nil {
		return pinned{}, err
	}
	fs.renaming.RLock()
	defer fs.renaming.RUnlock()
	p := pinned{node: n}
	err = fs.asEither(who, func() (err error) {
		p.fd, err = fs.reach(n, 0)
		return err
	})
	return p, err
}

// pinDir is pin for a directory in which name is to be used.
func (fs *FS) pinDir(who vfs.Cred, h vfs.Handle, name string) (pinned, error) {
	if err := vfs.CheckName(name); err != nil {
		return pinned{}, err
	}
	return fs.pin(who, h)
}

func (fs *FS) reach(n *node, depth int) (int, error) {
	if n == fs.root {
		return unix.FcntlInt(uintptr(fs.rootFD), unix.F_DUPFD_CLOEXEC, 0)
	}
	if fd, open, err := n.pinOpenFile(); open {
		return fd, err
	}
	if depth > maxDepth {
		return -1, unix.ESTALE
	}
	failure := error(unix.ESTALE)
	for _, at := range fs.nodes.placesOf(n) {
		fd, err := fs.reachAt(n, at, depth)
		if err == nil {
			return fd, nil
		}
		if !errors.Is(err, unix.ESTALE) {
			failure = err
		}
	}
	if fd, found := fs.reachByKernelHandle(n); found {
		return fd, nil
	}
	return -1, failure
}

func (n *node) pinOpenFile() (fd int, open bool, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.files) == 0 {
		return -1, false, nil
	}
	fd, err = reopen(n.files[0].fd, unix.O_PATH)
	return fd, true, err
}

// reachAt looks for a file where it was seen, and then beside that.
func (fs *FS) reachAt(n *node, at place, depth int) (int, error) {
	dirFD, err := fs.reach(at.dir, depth+1)
	if err != nil {
		return -1, err
	}
	defer release(dirFD)
	fd, err := fs.pinIfSame(dirFD, at.name, n.id)
	if !errors.Is(err, unix.ESTALE) {
		return fd, err
	}
	name, err := nameOfInode(dirFD, n.id.ino)
	if err != nil {
		return -1, err
	}
	if fd, err = fs.pinIfSame(dirFD, name, n.id); err == nil {
		fs.nodes.move(n.id, at, place{at.dir, name})
	}
	return fd, err
}

func (fs *FS) pinIfSame(dirFD int, name string, want identity) (int, error) {
	fd, err := pinAt(dirFD, name)
	if errors.Is(err, unix.ENOENT) {
		return -1, unix.ESTALE
	}
	if err != nil {
		return -1, err
	}
	id, _, err := fs.identify(fd)
	if err == nil && id != want {
		err = unix.ESTALE
	}
	if err != nil {
		release(fd)
		return -1, err
	}
	return fd, nil
}

func (fs *FS) reachByKernelHandle(n *node) (fd int, found bool) {
	if n.id.kernelHandle == "" || n.id.device != fs.root.id.device {
		return -1, false
	}
	handle := unix.NewFileHandle(n.id.kernelType, []byte(n.id.kernelHandle))
	fd, err := unix.OpenByHandleAt(fs.rootFD, handle, unix.O_PATH|unix.O_CLOEXEC)
	if err != nil {
		return -1, false
	}
	if st, err := stat(fd, fresh); err != nil || st.Nlink == 0 {
		release(fd)
		return -1, false
	}
	return fd, true
}

func (fs *FS) identify(fd int) (identity, unix.Statx_t, error) {
	st, err := stat(fd, cached)
	if err != nil {
		return identity{}, st, err
	}
	id := identity{device: unix.Mkdev(st.Dev_major, st.Dev_minor), ino: st.Ino, fileType: uint32(st.Mode) & unix.S_IFMT}
	if fs.stableHandles {
		// A backend without handles is left with its inode numbers.
		if handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH); err == nil {
			id.kernelType, id.kernelHandle = handle.Type(), string(handle.Bytes())
		}
	}
	return id, st, nil
}

// identifyAt identifies a name. It keeps no descriptor, which would make NFS
// hide the file under another name instead of removing it.
func (fs *FS) identifyAt(dirFD int, name string) (identity, unix.Statx_t, error) {
	fd, err := pinAt(dirFD, name)
	if err != nil {
		return identity{}, unix.Statx_t{}, err
	}
	defer release(fd)
	return fs.identify(fd)
}
