package client

import (
	"context"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

func pathError(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: name, Err: err}
}

// at calls use with the file that a path leads to.
func (c *Client) at(name string, use func(vfs.Entry) error) error {
	entry, err := c.engine.Resolve(c.who, name)
	if err != nil {
		return err
	}
	defer c.engine.Forget(entry.Handle, 1)
	return use(entry)
}

// in calls use with the last element of a path and the directory that holds it.
func (c *Client) in(name string, use func(dir vfs.Handle, base string) error) error {
	dir, base := path.Split(strings.TrimRight(name, "/"))
	if base == "" {
		base = "."
	}
	if dir = strings.Trim(dir, "/"); dir == "" {
		return use(c.engine.Root(), base)
	}
	return c.at(dir, func(entry vfs.Entry) error { return use(entry.Handle, base) })
}

// Stat describes a file, following symbolic links. Its size includes this
// client's buffered writes.
func (c *Client) Stat(name string) (info fs.FileInfo, err error) {
	err = c.at(name, func(entry vfs.Entry) error {
		info = fileInfo{path.Base(name), entry.Attr}
		return nil
	})
	return info, pathError("stat", name, err)
}

// Mkdir makes a directory, which is durable when it returns.
func (c *Client) Mkdir(name string, perm fs.FileMode) error {
	return pathError("mkdir", name, c.in(name, func(dir vfs.Handle, base string) error {
		entry, err := c.engine.Make(c.who, dir, base, vfs.Spec{Mode: syscall.S_IFDIR | c.permBits(perm)})
		if err == nil {
			c.engine.Forget(entry.Handle, 1)
		}
		return err
	}))
}

// Remove removes a file or an empty directory, durably.
func (c *Client) Remove(name string) error {
	return pathError("remove", name, c.in(name, func(dir vfs.Handle, base string) error {
		if err := c.engine.Unlink(c.who, dir, base); vfs.Errno(err) != syscall.EISDIR {
			return err
		}
		return c.engine.Rmdir(c.who, dir, base)
	}))
}

// Rename moves a file or a directory, atomically and durably, and replaces any
// file at newName. It first makes durable this client's writes to what it moves.
// If any of those were lost it fails, and leaves both names alone.
func (c *Client) Rename(oldName, newName string) error {
	err := c.in(oldName, func(fromDir vfs.Handle, from string) error {
		return c.in(newName, func(toDir vfs.Handle, to string) error {
			return c.engine.Rename(context.Background(), c.who, fromDir, from, toDir, to, vfs.Replace)
		})
	})
	return linkError("rename", oldName, newName, err)
}

// ReadDir lists a directory, sorted by name.
func (c *Client) ReadDir(name string) (entries []fs.DirEntry, err error) {
	err = c.at(name, func(dir vfs.Entry) error {
		return c.engine.List(c.who, dir.Handle, func(listed vfs.DirEntry) error {
			entry := dirEntry{client: c, dir: name, name: listed.Name, fileType: fileTypes[listed.Type]}
			if listed.Type == 0 {
				info, err := entry.Info()
				if vfs.Errno(err) == syscall.ENOENT {
					return nil
				} else if err != nil {
					return err
				}
				entry.fileType = info.Mode().Type()
			}
			entries = append(entries, entry)
			return nil
		})
	})
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return entries, pathError("readdir", name, err)
}
