package dirfs

import (
	"math/bits"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

func (n *node) attr(st unix.Statx_t) vfs.Attr {
	attr := vfs.Attr{
		Ino: st.Ino, Mode: uint32(st.Mode), Nlink: st.Nlink, UID: st.Uid, GID: st.Gid,
		Major: st.Rdev_major, Minor: st.Rdev_minor, Size: int64(st.Size), UsedBytes: int64(st.Blocks) * 512,
		Atime: nanoseconds(st.Atime), Mtime: nanoseconds(st.Mtime), Ctime: nanoseconds(st.Ctime),
	}
	attr.Version = uint64(attr.Ctime) + bits.RotateLeft64(st.Size, 21) + bits.RotateLeft64(n.changes.Load(), 42)
	return attr
}

func nanoseconds(t unix.StatxTimestamp) vfs.Time { return vfs.Time(t.Sec*1e9 + int64(t.Nsec)) }

// with runs call as the caller on the file behind a handle.
func (fs *FS) with(who vfs.Cred, h vfs.Handle, call func(pinned) error) error {
	p, err := fs.pin(who, h)
	if err != nil {
		return err
	}
	defer p.unpin()
	return fs.as(who, func() error { return call(p) })
}

// alter is with for a call whose effect must be durable.
func (fs *FS) alter(who vfs.Cred, h vfs.Handle, call func(pinned) error) error {
	p, err := fs.pin(who, h)
	if err != nil {
		return err
	}
	defer p.unpin()
	if err := fs.as(who, func() error { return call(p) }); err != nil {
		return err
	}
	return fs.persist(who, p)
}

func (fs *FS) GetAttr(who vfs.Cred, h vfs.Handle) (attr vfs.Attr, err error) {
	err = fs.with(who, h, func(p pinned) error {
		st, err := stat(p.fd, fresh)
		attr = p.attr(st)
		return err
	})
	return attr, err
}

func (fs *FS) SetAttr(who vfs.Cred, h vfs.Handle, change vfs.Change) (attr vfs.Attr, err error) {
	err = fs.alter(who, h, func(p pinned) error {
		if err := p.apply(change); err != nil {
			return err
		}
		st, err := stat(p.fd, fresh)
		attr = p.attr(st)
		return err
	})
	return attr, err
}

// apply orders the steps so that none undoes another: a new owner or size
// clears set-id bits, and a new size sets the times.
func (p pinned) apply(change vfs.Change) error {
	path, has := procPath(p.fd), func(fields vfs.Field) bool { return change.Fields&fields != 0 }
	if has(vfs.SetUID | vfs.SetGID) {
		uid, gid := -1, -1
		if has(vfs.SetUID) {
			uid = int(change.UID)
		}
		if has(vfs.SetGID) {
			gid = int(change.GID)
		}
		if err := unix.Fchownat(p.fd, "", uid, gid, unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	if has(vfs.SetSize) {
		if err := unix.Truncate(path, change.Size); err != nil {
			return err
		}
		p.changes.Add(1)
	}
	if has(vfs.SetMode) {
		if p.id.fileType == unix.S_IFLNK {
			return unix.EOPNOTSUPP
		}
		if err := unix.Chmod(path, change.Mode&0o7777); err != nil {
			return err
		}
	}
	if !has(vfs.SetAtime | vfs.SetMtime | vfs.SetAtimeNow | vfs.SetMtimeNow) {
		return nil
	}
	return unix.UtimesNano(path, []unix.Timespec{
		timespec(change.Atime, has(vfs.SetAtime), has(vfs.SetAtimeNow)),
		timespec(change.Mtime, has(vfs.SetMtime), has(vfs.SetMtimeNow)),
	})
}

func timespec(t vfs.Time, given, now bool) unix.Timespec {
	switch {
	case now:
		return unix.Timespec{Nsec: unix.UTIME_NOW}
	case given:
		return unix.NsecToTimespec(int64(t))
	}
	return unix.Timespec{Nsec: unix.UTIME_OMIT}
}

func (fs *FS) ReadLink(who vfs.Cred, h vfs.Handle) (target string, err error) {
	err = fs.with(who, h, func(p pinned) error {
		if p.id.fileType != unix.S_IFLNK {
			return unix.EINVAL
		}
		buffer := make([]byte, vfs.MaxLinkTarget)
		length, err := unix.Readlinkat(p.fd, "", buffer)
		target = string(buffer[:max(length, 0)])
		return err
	})
	return target, err
}

// fetch reads an xattr or their list, with a large buffer only when it must.
func (fs *FS) fetch(who vfs.Cred, h vfs.Handle, get func(path string, into []byte) (int, error)) (value []byte, err error) {
	err = fs.with(who, h, func(p pinned) (err error) {
		for _, size := range []int{256, vfs.MaxXattrValue} {
			value = make([]byte, size)
			var length int
			if length, err = get(procPath(p.fd), value); err == nil {
				value = value[:length]
				return nil
			} else if vfs.Errno(err) != unix.ERANGE {
				break
			}
		}
		value = nil
		return err
	})
	return value, err
}

func (fs *FS) GetXattr(who vfs.Cred, h vfs.Handle, name string) ([]byte, error) {
	return fs.fetch(who, h, func(path string, into []byte) (int, error) { return unix.Getxattr(path, name, into) })
}

func (fs *FS) ListXattr(who vfs.Cred, h vfs.Handle) ([]string, error) {
	list, err := fs.fetch(who, h, unix.Listxattr)
	return strings.FieldsFunc(string(list), func(r rune) bool { return r == 0 }), err
}

func (fs *FS) SetXattr(who vfs.Cred, h vfs.Handle, name string, value []byte, flags int) error {
	return fs.alter(who, h, func(p pinned) error { return unix.Setxattr(procPath(p.fd), name, value, flags) })
}

func (fs *FS) RemoveXattr(who vfs.Cred, h vfs.Handle, name string) error {
	return fs.alter(who, h, func(p pinned) error { return unix.Removexattr(procPath(p.fd), name) })
}
