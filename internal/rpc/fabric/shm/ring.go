package shm

import (
	"unsafe"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// ring is a circle of records with one producer and one consumer. Its size is a
// power of two. A record starts on a cache line, so only its bytes can wrap:
//
//	| record | inline bytes | padding to a cache line |
type ring struct {
	*ringControl
	data []byte
}

type record struct {
	kind        recordKind
	inlineBytes uint32 // the message, or the head of a write
	immediate   uint32
	// remote is the acceptor's memory. In a notice only its length is set.
	remote fabric.Remote
	// local is the dialler's memory, granted for this one operation.
	local fabric.Remote
}

type recordKind uint32

const (
	recordMessage recordKind = iota + 1
	recordNotice             // the acceptor has done a WRITE with immediate

	// The dialler's operations, for the acceptor to carry out.
	recordRead
	recordWrite
	recordWriteImmediate
	recordFlushVisible
	recordFlushPersistent
)

const recordHeaderBytes = int(unsafe.Sizeof(record{}))

func recordBytes(inlineBytes int) int {
	return (recordHeaderBytes + inlineBytes + cacheLineBytes - 1) &^ (cacheLineBytes - 1)
}

func (r ring) index(position uint64) int { return int(position) & (len(r.data) - 1) }

func (r ring) recordAt(position uint64) *record {
	return (*record)(unsafe.Pointer(&r.data[r.index(position)]))
}

// put copies src to position, and returns the position after it.
func (r ring) put(position uint64, src []byte) uint64 {
	n := copy(r.data[r.index(position):], src)
	copy(r.data, src[n:])
	return position + uint64(len(src))
}

// get fills dst from position.
func (r ring) get(dst []byte, position uint64) {
	n := copy(dst, r.data[r.index(position):])
	copy(dst[n:], r.data)
}
