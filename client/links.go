package client

import (
	"context"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

func linkError(op, oldName, newName string, err error) error {
	if err == nil {
		return nil
	}
	return &os.LinkError{Op: op, Old: oldName, New: newName, Err: err}
}

// atLink is at, but does not follow a symbolic link in the last element.
func (c *Client) atLink(name string, use func(vfs.Entry) error) error {
	if strings.HasSuffix(name, "/") {
		return c.at(name, use) // the slash asks for the directory behind the link
	}
	return c.in(name, func(dir vfs.Handle, base string) error {
		entry, err := c.engine.Lookup(c.who, dir, base)
		if err != nil {
			return err
		}
		defer c.engine.Forget(entry.Handle, 1)
		return use(entry)
	})
}

// addLink has add make a name for something that is not a directory.
func (c *Client) addLink(name string, add func(dir vfs.Handle, base string) (vfs.Entry, error)) error {
	if strings.HasSuffix(name, "/") {
		return c.at(name, func(vfs.Entry) error { return syscall.EEXIST })
	}
	return c.in(name, func(dir vfs.Handle, base string) error {
		entry, err := add(dir, base)
		if err == nil {
			c.engine.Forget(entry.Handle, 1)
		}
		return err
	})
}

// Lstat is Stat, but describes a symbolic link itself.
func (c *Client) Lstat(name string) (info fs.FileInfo, err error) {
	err = c.atLink(name, func(entry vfs.Entry) error {
		info = fileInfo{path.Base(name), entry.Attr}
		return nil
	})
	return info, pathError("lstat", name, err)
}

// Symlink makes name a symbolic link to target. A Client follows an absolute
// target from the top of its tree, and a mount from the root of its host, so
// only a relative target means the same to both.
func (c *Client) Symlink(target, name string) error {
	return linkError("symlink", target, name, c.addLink(name, func(dir vfs.Handle, base string) (vfs.Entry, error) {
		return c.engine.Make(c.who, dir, base, vfs.Spec{Mode: syscall.S_IFLNK | 0o777, Target: target})
	}))
}

// Readlink returns the target of a symbolic link.
func (c *Client) Readlink(name string) (target string, err error) {
	err = c.atLink(name, func(link vfs.Entry) (err error) {
		target, err = c.engine.ReadLink(c.who, link.Handle)
		return err
	})
	return target, pathError("readlink", name, err)
}

// Link makes newName a hard link to oldName. Like Rename, it first makes durable
// this client's writes to the file, and fails if any were lost.
func (c *Client) Link(oldName, newName string) error {
	return linkError("link", oldName, newName, c.atLink(oldName, func(old vfs.Entry) error {
		return c.addLink(newName, func(dir vfs.Handle, base string) (vfs.Entry, error) {
			return c.engine.Link(context.Background(), c.who, old.Handle, dir, base)
		})
	}))
}
