package offheap

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// HugePageBytes is the size of a huge page on x86-64, and on arm64 with 4 KiB pages.
const HugePageBytes = 2 << 20

// Map maps the start of a file at an address where huge pages can back it.
// Pass the result to [Unmap].
func Map(fd, sizeBytes, protection, flags int) ([]byte, error) {
	roomBytes := uintptr(sizeBytes) + HugePageBytes
	room, err := unix.MmapPtr(-1, 0, nil, roomBytes, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	if err := unix.MunmapPtr(room, roomBytes); err != nil {
		return nil, err
	}
	// The address is only a hint, since another thread may have taken it.
	start, err := unix.MmapPtr(fd, 0, unsafe.Add(room, -uintptr(room)%HugePageBytes), uintptr(sizeBytes), protection, flags)
	if err != nil {
		return nil, err
	}
	bytes := unsafe.Slice((*byte)(start), sizeBytes)
	_ = unix.Madvise(bytes, unix.MADV_HUGEPAGE) // a hint, which many kernels decline
	return bytes, nil
}

// Unmap undoes [Map].
func Unmap(bytes []byte) error {
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(bytes)), uintptr(len(bytes)))
}

// Populate gives mapped memory its pages now, and huge ones if it can. Those
// spare copies their TLB misses, and let a disk take a buffer in one piece.
func Populate(bytes []byte) error {
	err := unix.Madvise(bytes, unix.MADV_POPULATE_WRITE)
	for errors.Is(err, unix.EINTR) {
		err = unix.Madvise(bytes, unix.MADV_POPULATE_WRITE)
	}
	if err == nil {
		_ = unix.Madvise(bytes, unix.MADV_COLLAPSE) // it needs Linux 6.1, and a free huge page
	}
	return err
}
