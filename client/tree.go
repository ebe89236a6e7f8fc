package client

import (
	"cmp"
	"errors"
	"io/fs"
	"path"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// MkdirAll makes a directory and any missing parents. It does nothing if the
// directory exists.
func (c *Client) MkdirAll(name string, perm fs.FileMode) error {
	err := c.Mkdir(name, perm)
	if parent, _ := path.Split(strings.TrimRight(name, "/")); errors.Is(err, fs.ErrNotExist) && parent != "" {
		if err := c.MkdirAll(strings.TrimRight(parent, "/"), perm); err != nil {
			return err
		}
		err = c.Mkdir(name, perm)
	}
	if err == nil || errors.Is(err, vfs.ErrUnreachable) {
		return err
	}
	// Not only EEXIST: a checkpoint or a read-only export refuses a name that exists too.
	switch info, statErr := c.Stat(name); {
	case statErr != nil:
		return err
	case !info.IsDir():
		return pathError("mkdir", name, syscall.ENOTDIR)
	}
	return nil
}

// RemoveAll removes a file, or a directory and all that it holds, even a
// checkpoint. It follows no symbolic link in the last element or beneath it. It
// removes what it can and returns the first error. A missing name is no error.
// It refuses the top of the tree, and a name that ends in "." or "..".
func (c *Client) RemoveAll(name string) error {
	if name == "" {
		return nil // as in package os: an unset variable must not empty the tree
	}
	var failure error
	err := c.in(name, func(dir vfs.Handle, base string) error {
		if base == "." || base == ".." {
			return syscall.EINVAL
		}
		failure = c.removeAll(dir, base, strings.TrimRight(name, "/"))
		return nil
	})
	return cmp.Or(failure, removalError(name, err))
}

// removeAll works by handles, so that a link put in a directory's place cannot
// lead it elsewhere. name is only for errors.
func (c *Client) removeAll(parent vfs.Handle, base, name string) error {
	if err := c.engine.Unlink(c.who, parent, base); vfs.Errno(err) != syscall.EISDIR {
		return removalError(name, err)
	}
	dir, err := c.engine.Lookup(c.who, parent, base)
	if err != nil {
		return removalError(name, err)
	}
	defer c.engine.Forget(dir.Handle, 1)
	var failure error
	listErr := c.engine.List(c.who, dir.Handle, func(child vfs.DirEntry) error {
		failure = cmp.Or(failure, c.removeAll(dir.Handle, child.Name, name+"/"+child.Name))
		return nil
	})
	if err = removalError(name, c.engine.Rmdir(c.who, parent, base)); err == nil {
		return nil // it was empty after all
	}
	return cmp.Or(failure, removalError(name, listErr), err)
}

// removalError is nil if someone else has removed the file.
func removalError(name string, err error) error {
	if errno := vfs.Errno(err); errno == syscall.ENOENT || errno == syscall.ESTALE {
		return nil
	}
	return pathError("removeall", name, err)
}
