// Package ring is the mount's end of the shared memory through which libcrfs.so
// hands over a program's writes. cmd/libcrfs is the other end.
//
// A process makes a sealed memfd, and ties it to one open file by an ioctl on
// that file, so the kernel has vouched for its access.
//
//	0     head   where the producer will go on; bit 63 revoked, bit 62 asleep
//	128   tail   where the mount will go on
//	256   token  names the ring when it is bound again
//	4096  data   records, each on a multiple of 32 bytes; none wraps around
//
//	record | offset | CLOCK_MONOTONIC | length | 0 | bytes... |
//
// The producer publishes a record by a compare-and-swap of head. So it either
// comes before a revocation, and the mount will see it, or fails, and the write
// goes through the kernel.
//
// All of the memory is untrusted, and may change at any moment.
package ring

import "golang.org/x/sys/unix"

// Protocol is the version of the layout and of the requests.
const Protocol = 1

const (
	headAt, tailAt, tokenAt = 0, 128, 256

	headerBytes = 4096
	dataBytes   = 2 << 20
	sizeBytes   = headerBytes + dataBytes
	recordBytes = 32 // before the written ones

	revoked  = 1 << 63
	asleep   = 1 << 62 // the producer must wake the mount
	position = asleep - 1
)

// MaxPerProcess is how many rings the library keeps.
const MaxPerProcess = 16

// The ioctls on an open file.
const (
	Bind   = 0xc018cf71 // takes and returns a Binding
	Wake   = 0xcf72     // there are records; it does not wait for them
	Drain  = 0xcf73     // returns once they are taken
	Forbid = 0xcf74     // the open must go through the kernel from now on
)

// Binding asks for a ring to carry the writes to a file.
type Binding struct {
	Protocol uint32
	Memfd    int32  // of a new ring, in the caller's process; else -1
	Token    uint64 // of a ring that was bound before
	Time     int64  // in the answer: the mount's clock
}

// Now reads the clock that orders records.
func Now() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Linux always has it
	return now.Nano()
}
