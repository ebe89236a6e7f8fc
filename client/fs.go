package client

import (
	"io"
	"io/fs"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// FS returns a read-only view of the tree for package io/fs. It also implements
// [fs.StatFS], [fs.ReadDirFS], [fs.ReadFileFS] and [fs.ReadLinkFS].
func (c *Client) FS() fs.FS { return view{c} }

type view struct{ client *Client }

var _ interface {
	fs.StatFS
	fs.ReadDirFS
	fs.ReadFileFS
	fs.ReadLinkFS
} = view{}

// ifValid holds a call to the stricter paths of package io/fs.
func ifValid[T any](op, name string, call func(name string) (T, error)) (result T, err error) {
	if !fs.ValidPath(name) {
		return result, pathError(op, name, fs.ErrInvalid)
	}
	return call(name)
}

func (v view) Open(name string) (fs.File, error)      { return ifValid("open", name, v.open) }
func (v view) Stat(name string) (fs.FileInfo, error)  { return ifValid("stat", name, v.client.Stat) }
func (v view) Lstat(name string) (fs.FileInfo, error) { return ifValid("lstat", name, v.client.Lstat) }
func (v view) ReadFile(name string) ([]byte, error)   { return ifValid("open", name, v.client.ReadFile) }
func (v view) ReadLink(name string) (string, error) {
	return ifValid("readlink", name, v.client.Readlink)
}
func (v view) ReadDir(name string) ([]fs.DirEntry, error) {
	return ifValid("readdir", name, v.client.ReadDir)
}

func (v view) open(name string) (fs.File, error) {
	file, err := v.client.Open(name)
	if err == nil {
		return file, nil
	} else if vfs.Errno(err) != syscall.EISDIR {
		return nil, err
	}
	info, err := v.client.Stat(name)
	if err != nil {
		return nil, err
	}
	entries, err := v.client.ReadDir(name)
	if err != nil {
		return nil, err
	}
	return &openDir{name: name, info: info, unread: entries}, nil
}

// openDir is a directory as it was when it was opened.
type openDir struct {
	name   string
	info   fs.FileInfo
	unread []fs.DirEntry
	closed bool
}

func (d *openDir) checkOpen(op string) error {
	if d.closed {
		return pathError(op, d.name, fs.ErrClosed)
	}
	return nil
}

func (d *openDir) Stat() (fs.FileInfo, error) { return d.info, d.checkOpen("stat") }

func (d *openDir) Read([]byte) (int, error) { return 0, pathError("read", d.name, syscall.EISDIR) }

func (d *openDir) ReadDir(limit int) ([]fs.DirEntry, error) {
	if err := d.checkOpen("readdir"); err != nil {
		return nil, err
	}
	count := len(d.unread)
	if limit > 0 {
		if count == 0 {
			return nil, io.EOF
		}
		count = min(count, limit)
	}
	entries := d.unread[:count:count]
	d.unread = d.unread[count:]
	return entries, nil
}

func (d *openDir) Close() error {
	err := d.checkOpen("close")
	d.closed = true
	return err
}
