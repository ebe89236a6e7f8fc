// Package peercred asks the kernel who is at the other end of a Unix socket.
package peercred

import (
	"cmp"
	"fmt"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

// Of returns the user and all the groups that the peer had when it connected.
func Of(conn *net.UnixConn) (who vfs.Cred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return who, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		var process *unix.Ucred
		if process, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			who.UID, who.GID = process.Uid, process.Gid
			who.Groups, err = groups(fd)
		}
	})
	if err = cmp.Or(controlErr, err); err != nil {
		return vfs.Cred{}, fmt.Errorf("read the peer's credentials: %w", err)
	}
	return who, nil
}

func groups(fd uintptr) ([]uint32, error) {
	for sizeBytes := uint32(128); ; {
		list := make([]uint32, sizeBytes/4)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&list[0])), uintptr(unsafe.Pointer(&sizeBytes)), 0)
		switch errno {
		case 0:
			return list[:sizeBytes/4], nil
		case unix.ERANGE: // sizeBytes now says what is needed
		default:
			return nil, errno
		}
	}
}
