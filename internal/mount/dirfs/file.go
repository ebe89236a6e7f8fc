package dirfs

import (
	"io"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

// file is an open file of the backend.
type file struct {
	fs     *FS
	node   *node
	who    vfs.Cred
	access vfs.Access

	closing sync.RWMutex // keeps fd from being closed, and so reused, under a call
	fd      int          // -1 once closed

	// The kernel reports a failed write-back once and then counts the pages as
	// clean, so the next fsync would succeed with the data lost.
	syncing sync.Mutex
	syncErr error
}

func openFlags(access vfs.Access) int {
	switch {
	case access&vfs.Write == 0:
		return unix.O_RDONLY
	case access == vfs.Write:
		return unix.O_WRONLY
	}
	return unix.O_RDWR
}

func (fs *FS) Create(who vfs.Cred, h vfs.Handle, name string, perm uint32, access vfs.Access) (vfs.File, vfs.Entry, error) {
	dir, err := fs.pinDir(who, h, name)
	if err != nil {
		return nil, vfs.Entry{}, err
	}
	defer dir.unpin()
	var fd int
	err = fs.as(who, func() (err error) {
		fd, err = openAt(dir.fd, name, openFlags(access)|unix.O_CREAT|unix.O_EXCL, perm&0o7777)
		return err
	})
	if err != nil {
		return nil, vfs.Entry{}, err
	}
	n, entry, err := fs.settle(who, dir, name, fd, perm&0o7777)
	if err != nil {
		release(fd)
		return nil, vfs.Entry{}, err
	}
	return fs.newFile(who, n, fd, access), entry, nil
}

func (fs *FS) Open(who vfs.Cred, h vfs.Handle, access vfs.Access) (vfs.File, vfs.Attr, error) {
	p, err := fs.pin(who, h)
	if err != nil {
		return nil, vfs.Attr{}, err
	}
	defer p.unpin()
	fd, err := fs.openPinned(who, p, access)
	if err != nil {
		return nil, vfs.Attr{}, err
	}
	// This also makes a network mount drop pages that another node has overwritten.
	st, err := stat(fd, fresh)
	if err != nil {
		release(fd)
		return nil, vfs.Attr{}, err
	}
	return fs.newFile(who, p.node, fd, access), p.attr(st), nil
}

func (fs *FS) openPinned(who vfs.Cred, p pinned, access vfs.Access) (fd int, err error) {
	switch p.id.fileType {
	case unix.S_IFREG:
	case unix.S_IFDIR:
		return -1, unix.EISDIR
	case unix.S_IFLNK:
		return -1, unix.ELOOP
	default:
		return -1, unix.EINVAL
	}
	open := func() (err error) {
		fd, err = reopen(p.fd, openFlags(access))
		return err
	}
	if access&vfs.Execute != 0 {
		st, err := stat(p.fd, fresh)
		if err != nil {
			return -1, err
		}
		if !p.attr(st).Permits(who, vfs.Execute) {
			return -1, unix.EACCES
		}
	}
	if access == vfs.Execute {
		err = fs.asEither(who, open) // a program may be run without being readable
	} else {
		err = fs.as(who, open)
	}
	return fd, err
}

func (fs *FS) newFile(who vfs.Cred, n *node, fd int, access vfs.Access) *file {
	who.Groups = slices.Clone(who.Groups)
	f := &file{fs: fs, node: n, who: who, access: access, fd: fd}
	fs.nodes.hold(n, +1)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.files = append(n.files, f)
	return f
}

func (f *file) Read(into []byte, offset int64) (int, error) {
	f.closing.RLock()
	defer f.closing.RUnlock()
	filled := 0
	for filled < len(into) {
		var count int
		err := retry(func() (err error) {
			count, err = unix.Pread(f.fd, into[filled:], offset+int64(filled))
			return err
		})
		if err != nil || count == 0 {
			return filled, err
		}
		filled += count
	}
	return filled, nil
}

// modify runs call as the opener, whose quota and set-id rules then apply.
func (f *file) modify(call func() error) (vfs.Attr, error) {
	f.closing.RLock()
	defer f.closing.RUnlock()
	if f.access&vfs.Write == 0 {
		return vfs.Attr{}, unix.EBADF
	}
	err := f.fs.as(f.who, call)
	f.node.changes.Add(1)
	if err != nil {
		return vfs.Attr{}, err
	}
	st, err := stat(f.fd, cached)
	return f.node.attr(st), err
}

func (f *file) Write(batch vfs.Batch) (vfs.Attr, error) {
	if err := batch.Verify(); err != nil {
		return vfs.Attr{}, err
	}
	f.fs.runs.Add(uint64(len(batch.Runs)))
	return f.modify(func() error {
		for runs, data := batch.Runs, batch.Data; len(runs) > 0; {
			adjacent := 1
			for adjacent < len(runs) && runs[adjacent].Offset == runs[adjacent-1].End() {
				adjacent++
			}
			length := runs[adjacent-1].End() - runs[0].Offset
			if err := f.writeAll(data[:length], runs[0].Offset); err != nil {
				return err
			}
			runs, data = runs[adjacent:], data[length:]
		}
		return nil
	})
}

func (f *file) writeAll(data []byte, offset int64) error {
	for len(data) > 0 {
		f.fs.writes.Add(1)
		count, err := unix.Pwrite(f.fd, data, offset)
		if err != nil {
			return err
		}
		if count == 0 {
			return io.ErrShortWrite
		}
		f.fs.writtenBytes.Add(uint64(count))
		data, offset = data[count:], offset+int64(count)
	}
	return nil
}

func (f *file) Sync() error {
	f.closing.RLock()
	defer f.closing.RUnlock()
	f.syncing.Lock()
	defer f.syncing.Unlock()
	if f.syncErr == nil {
		f.fs.syncs.Add(1)
		f.syncErr = retry(func() error { return unix.Fsync(f.fd) })
	}
	return f.syncErr
}

// resize is modify for a change of attributes, which must be durable.
func (f *file) resize(call func() error) (vfs.Attr, error) {
	attr, err := f.modify(call)
	if err != nil {
		return vfs.Attr{}, err
	}
	return attr, f.Sync()
}

func (f *file) Truncate(size int64) (vfs.Attr, error) {
	return f.resize(func() error { return unix.Ftruncate(f.fd, size) })
}

func (f *file) Allocate(mode uint32, offset, length int64) (vfs.Attr, error) {
	return f.resize(func() error { return unix.Fallocate(f.fd, mode, offset, length) })
}

func (f *file) Find(offset int64, whence int) (int64, error) {
	if whence != unix.SEEK_DATA && whence != unix.SEEK_HOLE {
		return 0, unix.EINVAL
	}
	f.closing.RLock()
	defer f.closing.RUnlock()
	return unix.Seek(f.fd, offset, whence)
}

func (f *file) Close(vfs.Outcome) error {
	f.closing.Lock()
	defer f.closing.Unlock()
	if f.fd < 0 {
		return unix.EBADF
	}
	f.node.detach(f)
	f.fs.nodes.hold(f.node, -1)
	fd := f.fd
	f.fd = -1
	return unix.Close(fd)
}

// detach forgets an open file. The locks go with the last one.
func (n *node) detach(f *file) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.files = slices.DeleteFunc(n.files, func(other *file) bool { return other == f })
	if len(n.files) == 0 {
		for _, fd := range n.lockFDs {
			release(fd)
		}
		n.lockFDs = nil
	}
}
