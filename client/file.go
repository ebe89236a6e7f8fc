package client

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"sync"
	"syscall"

	"github.com/crfs/crfs/internal/mount/engine"
)

// File is an open regular file. It is safe for concurrent use, and calls to
// WriteAt copy in parallel. Its errors are *[fs.PathError]s, apart from io.EOF.
type File struct {
	client *Client
	file   *engine.File
	name   string
	flag   int
	owner  lockOwner

	mu     sync.Mutex // held through each call that uses offset
	offset int64
}

var (
	_ fs.File            = (*File)(nil)
	_ io.ReadWriteSeeker = (*File)(nil)
	_ io.ReaderAt        = (*File)(nil)
	_ io.WriterAt        = (*File)(nil)
)

// Name returns the name by which the file was opened.
func (f *File) Name() string { return f.name }

// Write writes at the file's offset, or with O_APPEND at its end. The data is
// durable after Sync or Close.
func (f *File) Write(data []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var err error
	offset := f.offset
	if f.flag&os.O_APPEND != 0 {
		offset, err = f.file.Append(data)
	} else {
		err = f.file.WriteAt(data, offset)
	}
	if err == nil {
		f.offset = offset + int64(len(data))
	}
	return f.finishWrite(data, err)
}

// WriteAt writes at an offset. The data is durable after Sync or Close.
func (f *File) WriteAt(data []byte, offset int64) (int, error) {
	if f.flag&os.O_APPEND != 0 {
		return 0, pathError("write", f.name, fmt.Errorf("WriteAt on a file opened with O_APPEND: %w", syscall.EINVAL))
	}
	return f.finishWrite(data, f.file.WriteAt(data, offset))
}

func (f *File) finishWrite(data []byte, err error) (int, error) {
	if err == nil && f.flag&os.O_SYNC != 0 {
		err = f.file.Sync()
	}
	if err != nil {
		return 0, pathError("write", f.name, err)
	}
	return len(data), nil
}

// Read reads at the file's offset, and returns io.EOF at the end of the file.
func (f *File) Read(into []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	got, err := f.ReadAt(into, f.offset)
	f.offset += int64(got)
	if got > 0 && errors.Is(err, io.EOF) {
		err = nil
	}
	return got, err
}

// ReadAt fills into, or returns io.EOF with what the file had. It gives the
// bytes that were written or an error, never others.
func (f *File) ReadAt(into []byte, offset int64) (int, error) {
	got, err := f.file.ReadAt(into, offset)
	if err == nil && got < len(into) {
		return got, io.EOF
	}
	return got, pathError("read", f.name, err)
}

// Seek sets the offset of the next Read or Write.
func (f *File) Seek(offset int64, whence int) (int64, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch whence {
	case io.SeekStart:
	case io.SeekCurrent:
		offset += f.offset
	case io.SeekEnd:
		info, err := f.Stat()
		if err != nil {
			return 0, err
		}
		offset += info.Size()
	default:
		offset = -1
	}
	if offset < 0 {
		return 0, pathError("seek", f.name, syscall.EINVAL)
	}
	f.offset = offset
	return offset, nil
}

// Stat describes the file. Its size includes buffered writes.
func (f *File) Stat() (fs.FileInfo, error) {
	attr, err := f.file.Attr()
	if err != nil {
		return nil, pathError("stat", f.name, err)
	}
	return fileInfo{path.Base(f.name), attr}, nil
}

// Truncate sets the size of the file, after every earlier write.
func (f *File) Truncate(size int64) error {
	_, err := f.file.Truncate(size)
	return pathError("truncate", f.name, err)
}

// Sync returns nil once all that this client has written to the file is durable.
func (f *File) Sync() error { return pathError("sync", f.name, f.file.Sync()) }

// Close is Sync, and then closes the file whatever the outcome.
func (f *File) Close() error {
	err := f.file.Close()
	if !errors.Is(err, engine.ErrClosed) {
		f.client.engine.Forget(f.file.Handle(), 1)
	}
	return pathError("close", f.name, err)
}
