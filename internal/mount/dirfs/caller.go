package dirfs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
)

// as runs call with the caller's rights, again if a signal interrupts it.
func (fs *FS) as(who vfs.Cred, call func() error) error {
	if fs.uid != 0 && who.UID != fs.uid && who.UID != 0 {
		return fmt.Errorf("only a mount made by root can act for user %d: %w", who.UID, unix.EACCES)
	}
	if fs.uid != 0 || who.UID == 0 && who.GID == fs.gid {
		return retry(call)
	}
	runtime.LockOSThread()
	defer fs.resume()
	// The effective user, unlike the filesystem user, also drops the
	// capabilities that pass quotas and guard the trusted xattrs.
	if err := errors.Join(setGroups(who.Groups), setEffective(unix.SYS_SETRESGID, who.GID),
		setEffective(unix.SYS_SETRESUID, who.UID)); err != nil {
		return fmt.Errorf("act as user %d, group %d: %w", who.UID, who.GID, err)
	}
	return retry(call)
}

// resume gives the thread the process's own rights again.
func (fs *FS) resume() {
	if err := setEffective(unix.SYS_SETRESUID, fs.uid); err != nil {
		panic(fmt.Sprintf("dirfs: a thread cannot become root again: %v", err))
	}
	// These fail only where they also failed to change anything.
	_ = setEffective(unix.SYS_SETRESGID, fs.gid)
	_ = setGroups(fs.groups)
	runtime.UnlockOSThread()
}

// asEither runs a step that needs no permission of the caller. Root may still
// have fewer rights than the caller, on a backend that squashes it.
func (fs *FS) asEither(who vfs.Cred, call func() error) error {
	err := retry(call)
	if errors.Is(err, os.ErrPermission) && fs.uid == 0 && who.UID != 0 {
		return fs.as(who, call)
	}
	return err
}

// The raw calls change one thread; the wrappers in package unix change them all.

func setEffective(trap uintptr, id uint32) error {
	const unchanged = ^uint32(0)
	if id == unchanged {
		return unix.EINVAL
	}
	if _, _, errno := unix.RawSyscall(trap, uintptr(unchanged), uintptr(id), uintptr(unchanged)); errno != 0 {
		return errno
	}
	return nil
}

func setGroups(groups []uint32) error {
	_, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(groups)), uintptr(unsafe.Pointer(unsafe.SliceData(groups))), 0)
	if errno != 0 {
		return errno
	}
	return nil
}
