package persist

import (
	"encoding/binary"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/sys/crc32c"
)

// A frame is the checksummed unit of the journal, of a snapshot and of the
// mark. Its numbers are little-endian.
//
//	0        4        8          16         24     32
//	| CRC32C | length | position | sequence | link | payload ...
//
// The checksum covers all that follows it, and starts from the store's salt
// and the frame's kind. The length is the payload's.
//
//	kind      position              sequence          link
//	journal   bytes since Format    first record's    count of records
//	snapshot  number of the block   snapshot's ID     address of the next zone
//	mark      0                     last durable      0
type frameHeader struct {
	length   int64
	position int64
	sequence uint64
	link     int64
}

const (
	frameHeaderBytes = 32
	lineBytes        = 64 // frames start on multiples of this
)

type frameKind uint32

const (
	journalFrame frameKind = iota + 1
	snapshotFrame
	markFrame
)

func frameSum(frame []byte, salt uint64, kind frameKind) uint32 {
	return crc32c.Extend(uint32(salt)^uint32(kind), frame[4:]) ^ uint32(salt>>32)
}

// finishFrame fills in the header, for which frame begins with room.
func finishFrame(frame []byte, salt uint64, kind frameKind, h frameHeader) {
	binary.LittleEndian.PutUint32(frame[4:], uint32(len(frame)-frameHeaderBytes))
	binary.LittleEndian.PutUint64(frame[8:], uint64(h.position))
	binary.LittleEndian.PutUint64(frame[16:], h.sequence)
	binary.LittleEndian.PutUint64(frame[24:], uint64(h.link))
	binary.LittleEndian.PutUint32(frame, frameSum(frame, salt, kind))
}

func peekFrame(p []byte) frameHeader {
	return frameHeader{
		length:   int64(binary.LittleEndian.Uint32(p[4:])),
		position: int64(binary.LittleEndian.Uint64(p[8:])),
		sequence: binary.LittleEndian.Uint64(p[16:]),
		link:     int64(binary.LittleEndian.Uint64(p[24:])),
	}
}

// decodeFrame returns the frame with which p begins, if there is a whole one.
func decodeFrame(p []byte, salt uint64, kind frameKind) (h frameHeader, payload []byte, ok bool) {
	if len(p) < frameHeaderBytes {
		return h, nil, false
	}
	if h = peekFrame(p); h.length > int64(len(p)-frameHeaderBytes) {
		return h, nil, false
	}
	p = p[:frameHeaderBytes+h.length]
	return h, p[frameHeaderBytes:], binary.LittleEndian.Uint32(p) == frameSum(p, salt, kind)
}

// writeMark notes that the journal is durable through a record. Recovery that
// ends sooner has met damage, not a torn end.
func writeMark(m medium.Medium, salt, durable uint64) error {
	frame := make([]byte, frameHeaderBytes)
	finishFrame(frame, salt, markFrame, frameHeader{sequence: durable})
	return m.WriteAt(frame, markOffset)
}

// readMark fails for a mark that was torn, as it may be by any crash.
func readMark(m medium.Medium, salt uint64) (durable uint64, ok bool) {
	frame := make([]byte, frameHeaderBytes)
	if m.ReadAt(frame, markOffset) != nil {
		return 0, false
	}
	if h, _, ok := decodeFrame(frame, salt, markFrame); ok {
		return h.sequence, true
	}
	return 0, false
}
