//go:build cgo

package libc

/*
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>
*/
import "C"

import "unsafe"

func result(n C.ssize_t, errno error) (int, error) {
	if n < 0 {
		return -1, errno
	}
	return int(n), nil
}

func start(data []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(data)) }

func offsetOf(offset *int64) *C.off_t { return (*C.off_t)(unsafe.Pointer(offset)) }

// Write is write(2).
func Write(fd int, data []byte) (int, error) {
	n, errno := C.write(C.int(fd), start(data), C.size_t(len(data)))
	return result(n, errno)
}

// Pwrite is pwrite(2).
func Pwrite(fd int, data []byte, offset int64) (int, error) {
	n, errno := C.pwrite(C.int(fd), start(data), C.size_t(len(data)), C.off_t(offset))
	return result(n, errno)
}

// Sendfile is sendfile(2).
func Sendfile(to, from int, offset *int64, length int) (int, error) {
	n, errno := C.sendfile(C.int(to), C.int(from), offsetOf(offset), C.size_t(length))
	return result(n, errno)
}

// Splice is splice(2).
func Splice(from int, fromOffset *int64, to int, toOffset *int64, length, flags int) (int64, error) {
	n, errno := C.splice(C.int(from), offsetOf(fromOffset), C.int(to), offsetOf(toOffset), C.size_t(length), C.uint(flags))
	moved, err := result(n, errno)
	return int64(moved), err
}

// CopyFileRange is copy_file_range(2).
func CopyFileRange(from int, fromOffset *int64, to int, toOffset *int64, length, flags int) (int, error) {
	n, errno := C.copy_file_range(C.int(from), offsetOf(fromOffset), C.int(to), offsetOf(toOffset), C.size_t(length), C.uint(flags))
	return result(n, errno)
}

// Mmap is mmap(2).
func Mmap(fd int, offset int64, length, protection, flags int) ([]byte, error) {
	at, errno := C.mmap(nil, C.size_t(length), C.int(protection), C.int(flags), C.int(fd), C.off_t(offset))
	if uintptr(at) == ^uintptr(0) {
		return nil, errno
	}
	return unsafe.Slice((*byte)(at), length), nil
}

// Munmap ends what Mmap returned.
func Munmap(memory []byte) error {
	if status, errno := C.munmap(start(memory), C.size_t(len(memory))); status != 0 {
		return errno
	}
	return nil
}
