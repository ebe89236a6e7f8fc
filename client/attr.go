package client

import (
	"io/fs"
	"math"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

func (c *Client) setAttr(op, name string, change vfs.Change) error {
	return pathError(op, name, c.at(name, func(entry vfs.Entry) error {
		_, err := c.engine.SetAttr(c.who, entry.Handle, change)
		return err
	}))
}

// Chmod sets the permission, set-ID and sticky bits of a file. It follows
// symbolic links, as do Chown, Chtimes and Truncate.
func (c *Client) Chmod(name string, mode fs.FileMode) error {
	return c.setAttr("chmod", name, vfs.Change{Fields: vfs.SetMode, Mode: modeBits(mode)})
}

// Chown sets the owner and the group of a file. An ID of -1 is left as it is.
func (c *Client) Chown(name string, uid, gid int) error {
	if min(uid, gid) < -1 || int64(max(uid, gid)) >= math.MaxUint32 {
		return pathError("chown", name, syscall.EINVAL)
	}
	var change vfs.Change
	if uid != -1 {
		change.Fields, change.UID = vfs.SetUID, uint32(uid)
	}
	if gid != -1 {
		change.Fields, change.GID = change.Fields|vfs.SetGID, uint32(gid)
	}
	return c.setAttr("chown", name, change)
}

// Chtimes sets the access and modification times of a file. A zero time is left
// as it is. Any other must lie between the years 1678 and 2262.
func (c *Client) Chtimes(name string, atime, mtime time.Time) error {
	change := vfs.Change{Atime: vfs.Time(atime.UnixNano()), Mtime: vfs.Time(mtime.UnixNano())}
	for field, t := range map[vfs.Field]time.Time{vfs.SetAtime: atime, vfs.SetMtime: mtime} {
		if t.IsZero() {
			continue
		}
		if !time.Unix(0, t.UnixNano()).Equal(t) {
			return pathError("chtimes", name, syscall.EOVERFLOW)
		}
		change.Fields |= field
	}
	return c.setAttr("chtimes", name, change)
}

// Truncate sets the size of a file, after this client's earlier writes to it.
func (c *Client) Truncate(name string, size int64) error {
	if size < 0 {
		return pathError("truncate", name, syscall.EINVAL)
	}
	return c.setAttr("truncate", name, vfs.Change{Fields: vfs.SetSize, Size: size})
}

// Sys returns a *syscall.Stat_t, as in package os. Its device numbers and block
// size are zero.
func (i fileInfo) Sys() any {
	a := i.attr
	stat := &syscall.Stat_t{
		Ino: a.Ino, Mode: a.Mode, Uid: a.UID, Gid: a.GID, Size: a.Size, Blocks: (a.UsedBytes + 511) / 512,
		Atim: syscall.NsecToTimespec(int64(a.Atime)), Mtim: syscall.NsecToTimespec(int64(a.Mtime)), Ctim: syscall.NsecToTimespec(int64(a.Ctime)),
	}
	setLinkCount(&stat.Nlink, a.Nlink)
	return stat
}

// setLinkCount sets a field whose width depends on the architecture.
func setLinkCount[T uint32 | uint64](field *T, count uint32) { *field = T(count) }

// Usage is the size of a tree: TotalBytes, FreeBytes, TotalFiles and FreeFiles.
type Usage = vfs.Usage

// StatFS returns the size and the free space of the tree.
func (c *Client) StatFS() (Usage, error) {
	usage, err := c.engine.StatFS(c.who)
	return usage, pathError("statfs", "/", err)
}
