package dirfs

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

func (fs *FS) Lookup(who vfs.Cred, h vfs.Handle, name string) (vfs.Entry, error) {
	dir, err := fs.pinDir(who, h, name)
	if err != nil {
		return vfs.Entry{}, err
	}
	defer dir.unpin()
	if name == ".." && dir.node == fs.root {
		name = "."
	}
	fs.renaming.RLock()
	defer fs.renaming.RUnlock()
	var entry vfs.Entry
	err = fs.as(who, func() error {
		// A network mount drops its cached names once it sees that their directory changed.
		if _, err := stat(dir.fd, fresh); err != nil {
			return err
		}
		fd, err := pinAt(dir.fd, name)
		if err != nil {
			return err
		}
		defer release(fd)
		_, entry, err = fs.enter(fd, place{dir.node, name})
		return err
	})
	return entry, err
}

// enter takes a reference to the file behind fd.
func (fs *FS) enter(fd int, at place) (*node, vfs.Entry, error) {
	id, _, err := fs.identify(fd)
	if err != nil {
		return nil, vfs.Entry{}, err
	}
	st, err := stat(fd, fresh)
	if err != nil {
		return nil, vfs.Entry{}, err
	}
	var n *node
	if !vfs.IsDots(at.name) {
		n = fs.nodes.remember(id, at)
	} else if n, err = fs.nodes.recall(id); err != nil {
		return nil, vfs.Entry{}, err // an unknown parent may lie outside the tree
	}
	return n, vfs.Entry{Handle: n.handle, Attr: n.attr(st)}, nil
}

func (fs *FS) Make(who vfs.Cred, h vfs.Handle, name string, spec vfs.Spec) (vfs.Entry, error) {
	return fs.addName(who, h, name, spec.Mode, func(dirFD int) error {
		switch spec.Mode & unix.S_IFMT {
		case unix.S_IFDIR:
			return unix.Mkdirat(dirFD, name, spec.Mode&0o7777)
		case unix.S_IFLNK:
			return unix.Symlinkat(spec.Target, dirFD, name)
		}
		return unix.Mknodat(dirFD, name, spec.Mode, int(unix.Mkdev(spec.Major, spec.Minor)))
	})
}

func (fs *FS) Link(who vfs.Cred, h, dir vfs.Handle, name string) (vfs.Entry, error) {
	source, err := fs.pin(who, h)
	if err != nil {
		return vfs.Entry{}, err
	}
	defer source.unpin()
	return fs.addName(who, dir, name, 0, func(dirFD int) error {
		return unix.Linkat(unix.AT_FDCWD, procPath(source.fd), dirFD, name, unix.AT_SYMLINK_FOLLOW)
	})
}

// addName runs add as the caller, makes the new name durable and enters it.
func (fs *FS) addName(who vfs.Cred, h vfs.Handle, name string, mode uint32, add func(dirFD int) error) (vfs.Entry, error) {
	dir, err := fs.pinDir(who, h, name)
	if err != nil {
		return vfs.Entry{}, err
	}
	defer dir.unpin()
	var fd int
	err = fs.as(who, func() (err error) {
		if err = add(dir.fd); err == nil {
			fd, err = pinAt(dir.fd, name)
		}
		return err
	})
	if err != nil {
		return vfs.Entry{}, err
	}
	defer release(fd)
	_, entry, err := fs.settle(who, dir, name, fd, mode)
	return entry, err
}

// settle finishes the making of the file behind fd.
func (fs *FS) settle(who vfs.Cred, dir pinned, name string, fd int, mode uint32) (*node, vfs.Entry, error) {
	if err := fs.undoUmask(who, fd, mode); err != nil {
		return nil, vfs.Entry{}, err
	}
	n, entry, err := fs.enter(fd, place{dir.node, name})
	if err != nil {
		return nil, vfs.Entry{}, err
	}
	if err := fs.persist(who, dir); err != nil {
		fs.Forget(entry.Handle, 1)
		return nil, vfs.Entry{}, err
	}
	return n, entry, nil
}

// undoUmask gives back the bits that this process's mask took from a new file.
// The caller's own mask has been applied already.
func (fs *FS) undoUmask(who vfs.Cred, fd int, mode uint32) error {
	lost := mode & fs.umask
	if lost == 0 || mode&unix.S_IFMT == unix.S_IFLNK {
		return nil
	}
	st, err := stat(fd, cached)
	if err != nil {
		return err
	}
	restore := func() error { return unix.Chmod(procPath(fd), uint32(st.Mode)&0o7777|lost) }
	if st.Uid != who.UID {
		// The name may have been swapped for another's file, which root must not open up.
		return fs.as(who, restore)
	}
	return fs.asEither(who, restore)
}

func (fs *FS) Unlink(who vfs.Cred, dir vfs.Handle, name string) error {
	return fs.remove(who, dir, name, 0)
}

func (fs *FS) Rmdir(who vfs.Cred, dir vfs.Handle, name string) error {
	return fs.remove(who, dir, name, unix.AT_REMOVEDIR)
}

func (fs *FS) remove(who vfs.Cred, h vfs.Handle, name string, flags int) error {
	dir, err := fs.pinDir(who, h, name)
	if err != nil {
		return err
	}
	defer dir.unpin()
	err = fs.as(who, func() error {
		id, st, err := fs.identifyAt(dir.fd, name)
		if err != nil {
			return err
		}
		if err := unix.Unlinkat(dir.fd, name, flags); err != nil {
			return err
		}
		fs.unlinked(id, st, place{dir.node, name})
		return nil
	})
	if err != nil {
		return err
	}
	return fs.persist(who, dir)
}

// unlinked records that a file, which had the status st, lost a name.
func (fs *FS) unlinked(id identity, st unix.Statx_t, at place) {
	fs.nodes.move(id, at, place{})
	if id.kernelHandle == "" && (st.Nlink == 1 || id.fileType == unix.S_IFDIR) {
		fs.nodes.retire(id)
	}
}

func (fs *FS) Rename(who vfs.Cred, fromDir vfs.Handle, from string, toDir vfs.Handle, to string, mode vfs.RenameMode) error {
	if mode > vfs.Exchange {
		return unix.EINVAL
	}
	source, err := fs.pinDir(who, fromDir, from)
	if err != nil {
		return err
	}
	defer source.unpin()
	target, err := fs.pinDir(who, toDir, to)
	if err != nil {
		return err
	}
	defer target.unpin()
	if err := fs.as(who, func() error { return fs.rename(source, from, target, to, mode) }); err != nil {
		return err
	}
	if err := fs.persist(who, target); err != nil || source.node == target.node {
		return err
	}
	return fs.persist(who, source)
}

func (fs *FS) rename(source pinned, from string, target pinned, to string, mode vfs.RenameMode) error {
	fs.renaming.Lock()
	defer fs.renaming.Unlock()
	moved, _, err := fs.identifyAt(source.fd, from)
	if err != nil {
		return err
	}
	other, otherStatus, err := fs.identifyAt(target.fd, to)
	replaces := err == nil
	if !replaces && !errors.Is(err, unix.ENOENT) {
		return err
	}
	if err := unix.Renameat2(source.fd, from, target.fd, to, uint(mode)); err != nil || moved == other {
		return err
	}
	origin, destination := place{source.node, from}, place{target.node, to}
	fs.nodes.move(moved, origin, destination)
	if mode == vfs.Exchange {
		fs.nodes.move(other, destination, origin)
	} else if replaces {
		fs.unlinked(other, otherStatus, destination)
	}
	return nil
}

// persist makes a file's attributes durable, and a directory's names too.
func (fs *FS) persist(who vfs.Cred, p pinned) error {
	fs.syncs.Add(1)
	if p.id.fileType == unix.S_IFDIR || p.id.fileType == unix.S_IFREG {
		var fd int
		err := fs.asEither(who, func() (err error) {
			fd, err = reopen(p.fd, unix.O_RDONLY)
			return err
		})
		if err == nil {
			defer release(fd)
			return retry(func() error { return unix.Fsync(fd) })
		}
	}
	// What cannot be opened is synced with its whole filesystem.
	root, err := fs.pin(who, fs.Root())
	if err != nil {
		return err
	}
	defer root.unpin()
	return unix.Syncfs(root.fd)
}
