package journal

import (
	"encoding/binary"

	"github.com/crfs/crfs/internal/sys/crc32c"
)

// Header begins a frame, which is the checksummed unit of the journal, of a metadata
// snapshot and of the mark. Its numbers are little-endian.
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
type Header struct {
	Length   int64
	Position int64
	Sequence uint64
	Link     int64
}

// The sizes of the format.
const (
	HeaderBytes = 32
	LineBytes   = 64      // frames start on multiples of this
	blockBytes  = 4 << 10 // or of this, on a disk
)

// Kind keeps a frame from passing for one of another use.
type Kind uint32

// The numbers are part of the format.
const (
	RecordFrame Kind = iota + 1
	MetaSnapshotFrame
	markFrame
)

func frameSum(frame []byte, salt uint64, kind Kind) uint32 {
	return crc32c.Extend(uint32(salt)^uint32(kind), frame[4:]) ^ uint32(salt>>32)
}

// FinishFrame fills in the header, for which frame begins with room.
func FinishFrame(frame []byte, salt uint64, kind Kind, h Header) {
	binary.LittleEndian.PutUint32(frame[4:], uint32(len(frame)-HeaderBytes))
	binary.LittleEndian.PutUint64(frame[8:], uint64(h.Position))
	binary.LittleEndian.PutUint64(frame[16:], h.Sequence)
	binary.LittleEndian.PutUint64(frame[24:], uint64(h.Link))
	binary.LittleEndian.PutUint32(frame, frameSum(frame, salt, kind))
}

// PeekFrame returns a header that has not been checked.
func PeekFrame(p []byte) Header {
	return Header{
		Length:   int64(binary.LittleEndian.Uint32(p[4:])),
		Position: int64(binary.LittleEndian.Uint64(p[8:])),
		Sequence: binary.LittleEndian.Uint64(p[16:]),
		Link:     int64(binary.LittleEndian.Uint64(p[24:])),
	}
}

// DecodeFrame returns the frame with which p begins, if there is a whole one.
func DecodeFrame(p []byte, salt uint64, kind Kind) (h Header, payload []byte, ok bool) {
	if len(p) < HeaderBytes {
		return h, nil, false
	}
	if h = PeekFrame(p); h.Length > int64(len(p)-HeaderBytes) {
		return h, nil, false
	}
	p = p[:HeaderBytes+h.Length]
	return h, p[HeaderBytes:], binary.LittleEndian.Uint32(p) == frameSum(p, salt, kind)
}

// WriteMark notes that the journal is durable through a record. Recovery that
// ends sooner has met damage, not a torn end.
func (g Ring) WriteMark(durable uint64) error {
	frame := make([]byte, HeaderBytes)
	FinishFrame(frame, g.Salt, markFrame, Header{Sequence: durable})
	return g.Medium.WriteAt(frame, g.MarkOffset)
}

// readMark fails for a mark that was torn, as it may be by any crash.
func (g Ring) readMark() (durable uint64, ok bool) {
	frame := make([]byte, HeaderBytes)
	if g.Medium.ReadAt(frame, g.MarkOffset) != nil {
		return 0, false
	}
	if h, _, ok := DecodeFrame(frame, g.Salt, markFrame); ok {
		return h.Sequence, true
	}
	return 0, false
}
