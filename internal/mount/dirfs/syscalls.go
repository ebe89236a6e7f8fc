package dirfs

import (
	"errors"
	"strconv"

	"golang.org/x/sys/unix"
)

// retry repeats a call that a signal interrupted, as happens on network mounts.
func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func openAt(dirFD int, name string, flags int, perm uint32) (fd int, err error) {
	err = retry(func() error {
		fd, err = unix.Openat(dirFD, name, flags|unix.O_CLOEXEC, perm)
		return err
	})
	return fd, err
}

// pinAt returns an O_PATH descriptor of a name itself, even of a symbolic link.
func pinAt(dirFD int, name string) (int, error) {
	return openAt(dirFD, name, unix.O_PATH|unix.O_NOFOLLOW, 0)
}

// procPath names the file behind a descriptor for calls that want a path. It
// leads to that very file, and goes no further if that is a symbolic link.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func reopen(fd, flags int) (int, error) { return openAt(unix.AT_FDCWD, procPath(fd), flags, 0) }

// release closes a descriptor through which nothing was written, so that its
// close has nothing to report.
func release(fd int) { _ = unix.Close(fd) }

// How far stat trusts a network filesystem's cache.
const (
	cached = unix.AT_STATX_DONT_SYNC // and it flushes no dirty pages
	fresh  = unix.AT_STATX_FORCE_SYNC
)

func stat(fd, freshness int) (st unix.Statx_t, err error) {
	err = retry(func() error {
		return unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW|freshness, unix.STATX_BASIC_STATS, &st)
	})
	return st, err
}
