package client

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	knownFlags = syscall.O_ACCMODE | os.O_CREATE | os.O_EXCL | os.O_TRUNC | os.O_APPEND | os.O_SYNC | syscall.O_CLOEXEC
	// openTries bounds the race with others who make and remove the same name.
	openTries = 16
)

// Open opens a regular file for reading. It sees all that any client has synced
// or closed so far.
func (c *Client) Open(name string) (*File, error) { return c.OpenFile(name, os.O_RDONLY, 0) }

// Create makes or empties a file, and opens it for reading and writing.
func (c *Client) Create(name string) (*File, error) {
	return c.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o666)
}

// OpenFile opens a regular file with the flags of package os. It does not
// create the target of a dangling symbolic link.
func (c *Client) OpenFile(name string, flag int, perm fs.FileMode) (*File, error) {
	if unknown := flag &^ knownFlags; unknown != 0 {
		return nil, pathError("open", name, fmt.Errorf("flags %#x are not those of package os: %w", unknown, syscall.EINVAL))
	}
	var file *engine.File
	var err error
	for range openTries {
		if flag&os.O_CREATE != 0 {
			if file, err = c.createNew(name, flag, perm); vfs.Errno(err) != syscall.EEXIST || flag&os.O_EXCL != 0 {
				break
			}
		}
		file, err = c.openExisting(name, flag)
		if errno := vfs.Errno(err); errno != syscall.ESTALE && (errno != syscall.ENOENT || flag&os.O_CREATE == 0) {
			break
		}
	}
	if err != nil {
		return nil, pathError("open", name, err)
	}
	file.NameBy(func() string { return name })
	return &File{client: c, file: file, name: name, flag: flag}, nil
}

// createNew and openExisting leave the file holding a reference to its handle.
func (c *Client) createNew(name string, flag int, perm fs.FileMode) (file *engine.File, err error) {
	if strings.HasSuffix(name, "/") {
		return nil, syscall.EISDIR
	}
	err = c.in(name, func(dir vfs.Handle, base string) (err error) {
		file, _, err = c.engine.Create(c.who, dir, base, c.permBits(perm), engine.AccessOf(flag))
		return err
	})
	return file, err
}

func (c *Client) openExisting(name string, flag int) (*engine.File, error) {
	entry, err := c.engine.Resolve(c.who, name)
	if err != nil {
		return nil, err
	}
	file, _, err := c.engine.Open(c.who, entry.Handle, engine.AccessOf(flag))
	if err == nil && flag&os.O_TRUNC != 0 {
		if _, err = c.engine.SetAttr(c.who, entry.Handle, vfs.Change{Fields: vfs.SetSize}); err != nil {
			err = errors.Join(err, file.Close())
		}
	}
	if err != nil {
		c.engine.Forget(entry.Handle, 1)
		return nil, err
	}
	return file, nil
}
