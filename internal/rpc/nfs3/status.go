package nfs3

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// Status is an nfsstat3 or a mountstat3, whose numbers agree.
type Status uint32

// The statuses.
const (
	OK             Status = 0
	ErrPerm        Status = 1
	ErrNoEnt       Status = 2
	ErrIO          Status = 5
	ErrNXIO        Status = 6
	ErrAccess      Status = 13
	ErrExist       Status = 17
	ErrXDev        Status = 18
	ErrNoDev       Status = 19
	ErrNotDir      Status = 20
	ErrIsDir       Status = 21
	ErrInval       Status = 22
	ErrFBig        Status = 27
	ErrNoSpace     Status = 28
	ErrROFS        Status = 30
	ErrMLink       Status = 31
	ErrNameTooLong Status = 63
	ErrNotEmpty    Status = 66
	ErrDQuot       Status = 69
	ErrStale       Status = 70
	ErrRemote      Status = 71
	ErrBadHandle   Status = 10001
	ErrNotSync     Status = 10002
	ErrBadCookie   Status = 10003
	ErrNotSupp     Status = 10004
	ErrTooSmall    Status = 10005
	ErrBadType     Status = 10007
	ErrJukebox     Status = 10008
)

// errnos pairs statuses with errnos. In each direction the first match counts.
var errnos = []struct {
	status Status
	errno  syscall.Errno
}{
	{ErrPerm, syscall.EPERM},
	{ErrNoEnt, syscall.ENOENT},
	{ErrIO, syscall.EIO},
	{ErrNXIO, syscall.ENXIO},
	{ErrAccess, syscall.EACCES},
	{ErrExist, syscall.EEXIST},
	{ErrXDev, syscall.EXDEV},
	{ErrNoDev, syscall.ENODEV},
	{ErrNotDir, syscall.ENOTDIR},
	{ErrIsDir, syscall.EISDIR},
	{ErrInval, syscall.EINVAL},
	{ErrFBig, syscall.EFBIG},
	{ErrNoSpace, syscall.ENOSPC},
	{ErrROFS, syscall.EROFS},
	{ErrMLink, syscall.EMLINK},
	{ErrNameTooLong, syscall.ENAMETOOLONG},
	{ErrNotEmpty, syscall.ENOTEMPTY},
	{ErrDQuot, syscall.EDQUOT},
	{ErrStale, syscall.ESTALE},
	{ErrRemote, syscall.EREMOTE},
	{ErrNotSupp, syscall.EOPNOTSUPP},

	{ErrBadHandle, syscall.ESTALE},
	{ErrBadCookie, syscall.EINVAL},
	{ErrBadType, syscall.EINVAL},
	{ErrAccess, syscall.EBUSY},
	{ErrInval, syscall.ELOOP},
}

// StatusOf returns the status that tells a client about err.
func StatusOf(err error) Status {
	if err == nil {
		return OK
	}
	if status, ok := errors.AsType[StatusError](err); ok {
		return Status(status)
	}
	if errors.Is(err, vfs.ErrLater) {
		return ErrJukebox
	}
	errno := vfs.Errno(err)
	for _, pair := range errnos {
		if pair.errno == errno {
			return pair.status
		}
	}
	return ErrIO
}

// Err returns nil for OK, and otherwise the error that package vfs would give.
func (s Status) Err() error {
	switch s {
	case OK:
		return nil
	case ErrJukebox:
		return vfs.ErrLater
	}
	for _, pair := range errnos {
		if pair.status == s {
			return pair.errno
		}
	}
	return StatusError(s)
}

// StatusError is a status that no errno stands for. An application sees EIO.
type StatusError Status

func (s StatusError) Error() string { return fmt.Sprintf("NFS status %d", uint32(s)) }

// Outcome implements Result for the types that embed a Status.
func (s *Status) Outcome() *Status { return s }

// ok codes the status and reports whether the results of success follow.
func (s *Status) ok(c *xdr.Codec) bool {
	xdr.Word(c, s)
	return *s == OK
}
