package ring

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/offheap"
)

// memfdDevice is the filesystem that holds every ordinary memfd.
var memfdDevice = sync.OnceValues(func() (device [2]uint32, err error) {
	fd, err := unix.MemfdCreate("crfs-probe", unix.MFD_CLOEXEC)
	if err != nil {
		return device, err
	}
	stat, err := describe(fd)
	return [2]uint32{stat.Dev_major, stat.Dev_minor}, errors.Join(err, unix.Close(fd))
})

// describe asks no filesystem, so it cannot wait for one.
func describe(fd int) (stat unix.Statx_t, err error) {
	return stat, unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_UID, &stat)
}

// Attach maps a new ring, which is a descriptor of another process. It starts revoked.
func Attach(thread, uid uint32, memfd int32) (r *Ring, err error) {
	// Until it is known what the descriptor is, to open it could do anything.
	place, err := unix.Open(fmt.Sprintf("/proc/%d/fd/%d", thread, memfd), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(place) }() // it is only a name
	device, deviceErr := memfdDevice()
	stat, err := describe(place)
	if err = errors.Join(deviceErr, err); err != nil {
		return nil, err
	}
	if device != [2]uint32{stat.Dev_major, stat.Dev_minor} || stat.Uid != uid {
		return nil, syscall.EBADF
	}
	fd, err := unix.Open(fmt.Sprint("/proc/self/fd/", place), unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(fd) }() // the mapping keeps the memory
	// Memory that could shrink would let its owner make this process fault.
	var size unix.Stat_t
	if seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 ||
		unix.Fstat(fd, &size) != nil || size.Size != sizeBytes {
		return nil, syscall.EBADF
	}
	memory, err := offheap.Map(fd, sizeBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	var token [8]byte
	rand.Read(token[:])
	r = &Ring{memory: memory, Token: binary.NativeEndian.Uint64(token[:])}
	r.word(headAt).Store(revoked)
	r.word(tokenAt).Store(r.Token)
	return r, nil
}

// Close unmaps the ring.
func (r *Ring) Close() error { return offheap.Unmap(r.memory) }
