package dirfs

import (
	"bytes"
	"encoding/binary"
	"io"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

// A cookie is the backend's own position, except that those which the
// interface reserves are moved out of the way.
const (
	reservedCookies = 3
	movedCookies    = 1 << 62
)

func (fs *FS) ReadDir(who vfs.Cred, h vfs.Handle, cookie uint64, limit int) (vfs.DirPage, error) {
	dir, err := fs.pin(who, h)
	if err != nil {
		return vfs.DirPage{}, err
	}
	defer dir.unpin()
	if dir.id.fileType != unix.S_IFDIR {
		return vfs.DirPage{}, unix.ENOTDIR
	}
	if cookie-movedCookies < reservedCookies {
		cookie -= movedCookies
	}
	var page vfs.DirPage
	err = fs.as(who, func() error {
		page = vfs.DirPage{End: true}
		if _, err := stat(dir.fd, fresh); err != nil {
			return err
		}
		return scan(dir.fd, int64(cookie), func(entry vfs.DirEntry) bool {
			if page.End = len(page.Entries) < max(limit, 1); page.End {
				page.Entries = append(page.Entries, entry)
			}
			return page.End
		})
	})
	return page, err
}

// nameOfInode searches a directory for an inode number.
func nameOfInode(dirFD int, ino uint64) (string, error) {
	var name string
	err := scan(dirFD, 0, func(entry vfs.DirEntry) bool {
		if entry.Ino == ino {
			name = entry.Name
		}
		return name == ""
	})
	if err == nil && name == "" {
		err = unix.ESTALE
	}
	return name, err
}

// scan visits a directory's entries from a position on, until visit returns false.
func scan(dirFD int, position int64, visit func(vfs.DirEntry) bool) error {
	fd, err := reopen(dirFD, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer release(fd)
	if _, err := unix.Seek(fd, position, io.SeekStart); err != nil {
		return err
	}
	buffer := make([]byte, 8<<10)
	for {
		filled, err := unix.Getdents(fd, buffer)
		if err != nil || filled == 0 {
			return err
		}
		for records := buffer[:filled]; len(records) > 0; {
			var entry vfs.DirEntry
			entry, records = parseDirent(records)
			if entry.Name != "." && entry.Name != ".." && !visit(entry) {
				return nil
			}
		}
	}
}

// parseDirent takes one linux_dirent64 off records:
//
//	| inode 8 | next position 8 | length 2 | type 1 | name, NUL, padding |
func parseDirent(records []byte) (vfs.DirEntry, []byte) {
	length := binary.NativeEndian.Uint16(records[16:])
	name, _, _ := bytes.Cut(records[19:length], []byte{0})
	entry := vfs.DirEntry{
		Name: string(name), Ino: binary.NativeEndian.Uint64(records),
		Cookie: binary.NativeEndian.Uint64(records[8:]), Type: uint32(records[18]) << 12,
	}
	if entry.Cookie < reservedCookies {
		entry.Cookie += movedCookies
	}
	return entry, records[length:]
}
