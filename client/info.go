package client

import (
	"io/fs"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

var (
	fileTypes = map[uint32]fs.FileMode{
		syscall.S_IFDIR:  fs.ModeDir,
		syscall.S_IFLNK:  fs.ModeSymlink,
		syscall.S_IFIFO:  fs.ModeNamedPipe,
		syscall.S_IFSOCK: fs.ModeSocket,
		syscall.S_IFBLK:  fs.ModeDevice,
		syscall.S_IFCHR:  fs.ModeDevice | fs.ModeCharDevice,
	}
	specialBits = map[uint32]fs.FileMode{
		syscall.S_ISUID: fs.ModeSetuid,
		syscall.S_ISGID: fs.ModeSetgid,
		syscall.S_ISVTX: fs.ModeSticky,
	}
)

// permBits returns the mode of a new file.
func (c *Client) permBits(perm fs.FileMode) uint32 {
	if c.engine.Describe().ACLs {
		return vfs.Masked(modeBits(perm), uint32(c.umask))
	}
	return modeBits(perm &^ c.umask)
}

func modeBits(perm fs.FileMode) uint32 {
	bits := uint32(perm.Perm())
	for bit, mode := range specialBits {
		if perm&mode != 0 {
			bits |= bit
		}
	}
	return bits
}

type fileInfo struct {
	name string
	attr vfs.Attr
}

func (i fileInfo) Name() string       { return i.name }
func (i fileInfo) Size() int64        { return i.attr.Size }
func (i fileInfo) ModTime() time.Time { return time.Unix(0, int64(i.attr.Mtime)) }
func (i fileInfo) IsDir() bool        { return i.attr.Type() == syscall.S_IFDIR }

func (i fileInfo) Mode() fs.FileMode {
	mode := fileTypes[i.attr.Type()] | fs.FileMode(i.attr.Mode).Perm()
	for bit, special := range specialBits {
		if i.attr.Mode&bit != 0 {
			mode |= special
		}
	}
	return mode
}

// dirEntry fetches its attributes only if it is asked for them.
type dirEntry struct {
	client   *Client
	dir      string
	name     string
	fileType fs.FileMode
}

func (e dirEntry) Name() string               { return e.name }
func (e dirEntry) IsDir() bool                { return e.fileType.IsDir() }
func (e dirEntry) Type() fs.FileMode          { return e.fileType }
func (e dirEntry) Info() (fs.FileInfo, error) { return e.client.Lstat(e.dir + "/" + e.name) }
