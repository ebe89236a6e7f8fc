package shm

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/offheap"
)

// The acceptor makes one segment for each connection:
//
//	| ringControl ×2 | grantSlot ×1024 | ring to the acceptor | ring to the dialler |
//
// Only the pages that are used cost memory.
type segmentHeader struct {
	rings  [2]ringControl // by direction
	grants [grantSlots]grantSlot
}

type direction int

const (
	toAcceptor direction = iota
	toDialler
)

const (
	cacheLineBytes = 64
	minRingBytes   = 32 << 10
	headerBytes    = int(unsafe.Sizeof(segmentHeader{}))
)

// ringControl keeps what different ends write on different cache lines.
type ringControl struct {
	tail atomic.Uint64 // bytes ever published
	_    [cacheLineBytes - 8]byte
	head atomic.Uint64 // bytes ever consumed; an operation before it is complete
	_    [cacheLineBytes - 8]byte
	// consumer is what the consumer is doing, which decides when to ring.
	consumer atomic.Uint32
	_        [cacheLineBytes - 4]byte
	// producerAsleep asks for the bell when head moves.
	producerAsleep atomic.Uint32
	// farewell is why the producer ended the connection.
	farewell atomic.Uint32
	_        [cacheLineBytes - 8]byte
	// rung says that a bell from the producer is in the socket, unread.
	rung atomic.Uint32
	_    [cacheLineBytes - 4]byte
}

// The values of ringControl.consumer.
const (
	consumerAway    = iota // will find messages when it is back; ring for anything else
	consumerPolling        // never ring
	consumerAsleep         // always ring
)

type segment struct {
	*segmentHeader
	memory []byte
}

// segmentBytes leaves each ring room for two of the largest records.
func segmentBytes(messageBytes int) int {
	return headerBytes + 2*max(minRingBytes, 1<<bits.Len(uint(2*recordBytes(messageBytes)-1)))
}

// createSegment returns a new segment, and its memfd for the caller to close.
func createSegment(messageBytes int) (*segment, int, error) {
	fd, err := unix.MemfdCreate("crfs-rings", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, noFile, fmt.Errorf("create the rings: %w", err)
	}
	err = unix.Ftruncate(fd, int64(segmentBytes(messageBytes)))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, fd, fmt.Errorf("size the rings: %w", err)
	}
	s, err := mapSegment(fd, messageBytes)
	return s, fd, err
}

func mapSegment(fd, messageBytes int) (*segment, error) {
	sizeBytes, err := sealedBytes(fd)
	if err != nil || sizeBytes != int64(segmentBytes(messageBytes)) {
		return nil, errors.Join(errProtocol, err)
	}
	memory, err := mapShared(fd, sizeBytes)
	if err != nil {
		return nil, fmt.Errorf("map the rings: %w", err)
	}
	return &segment{(*segmentHeader)(unsafe.Pointer(&memory[0])), memory}, nil
}

func (s *segment) unmap() error { return offheap.Unmap(s.memory) }

func (s *segment) ring(d direction) ring {
	sizeBytes := (len(s.memory) - headerBytes) / 2
	return ring{&s.rings[d], s.memory[headerBytes+int(d)*sizeBytes:][:sizeBytes]}
}

var errNotSealed = errors.New("the descriptor is not a memfd sealed against shrinking")

// sealedBytes returns the size of a memfd that can never make a mapping fault:
// one that cannot shrink, and needs no huge pages, which may run out.
func sealedBytes(fd int) (int64, error) {
	// Seals come first: asking for them cannot block on a foreign filesystem.
	if seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return 0, errNotSealed
	}
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(fd, &filesystem); err != nil || filesystem.Type != unix.TMPFS_MAGIC {
		return 0, errNotSealed
	}
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	return stat.Size, err
}

func mapShared(fd int, sizeBytes int64) ([]byte, error) {
	return offheap.Map(fd, int(sizeBytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// within reports whether a range fits in sizeBytes, without overflowing.
func within(offset, length, sizeBytes uint64) bool {
	return offset <= sizeBytes && length <= sizeBytes-offset
}
