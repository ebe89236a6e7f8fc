// Package libc makes a test's writes through the C library, where libcrfs.so can
// intercept them. Go itself calls the kernel directly.
package libc

import (
	"errors"
	"os"
	"runtime"
)

// File is an os.File's methods for writing.
type File struct{ *os.File }

// Of returns the methods for a file.
func Of(file *os.File) File { return File{file} }

func (f File) Write(data []byte) (int, error) {
	return f.writeAll(data, func(fd, done int) (int, error) { return Write(fd, data[done:]) })
}

func (f File) WriteString(text string) (int, error) { return f.Write([]byte(text)) }

func (f File) WriteAt(data []byte, offset int64) (int, error) {
	return f.writeAll(data, func(fd, done int) (int, error) { return Pwrite(fd, data[done:], offset+int64(done)) })
}

func (f File) writeAll(data []byte, write func(fd, done int) (int, error)) (done int, err error) {
	defer runtime.KeepAlive(f.File)
	for done < len(data) {
		n, err := write(int(f.Fd()), done)
		if err != nil {
			return done, &os.PathError{Op: "write", Path: f.Name(), Err: err}
		}
		done += n
	}
	return done, nil
}

// WriteFile is os.WriteFile.
func WriteFile(path string, data []byte, mode os.FileMode) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return err
	}
	_, err = Of(file).Write(data)
	return errors.Join(err, file.Close())
}
