//go:build !cgo

package libc

import "golang.org/x/sys/unix"

// Without cgo the calls go straight to the kernel.
var (
	Write         = unix.Write
	Pwrite        = unix.Pwrite
	Sendfile      = unix.Sendfile
	Splice        = unix.Splice
	CopyFileRange = unix.CopyFileRange
	Mmap          = unix.Mmap
	Munmap        = unix.Munmap
)
