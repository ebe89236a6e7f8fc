package persist

import (
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/crfs/crfs/internal/store/medium"
)

const (
	// markEveryBytes bounds how far the mark lags, and so how far recovery
	// must look for frames beyond a bad one.
	markEveryBytes = 2 << 20
	// maxPendingBytes bounds the records that nobody is waiting for.
	maxPendingBytes = 256 << 10
)

// journal is a ring of frames. A frame's payload is records, each a 32-bit
// length and then ops. Records gather in memory, and whoever first needs one
// durable writes them all as one frame. A frame is begun only when the one
// before it is durable, so only the last can be torn.
type journal struct {
	medium    medium.Medium
	salt      uint64
	sizeBytes int64
	align     int64

	durable atomic.Uint64 // the last record that is

	mu       sync.Mutex
	changed  sync.Cond
	last     uint64 // the last record appended
	pending  []byte // the next frame
	spare    []byte
	unfenced bool // pending points to data that may not be durable
	writing  bool
	tail     int64 // the position from which frames are still needed
	head     int64 // the position of the next frame
	marked   uint64
	markedAt int64
	err      error // final

	frames, writtenBytes uint64
}

func frameAlign(m medium.Medium) int64 {
	if m.Info().Align <= lineBytes {
		return lineBytes
	}
	return blockBytes
}

func newJournal(m medium.Medium, sb *superblock, head int64, last uint64) *journal {
	j := &journal{
		medium: m, salt: sb.Salt, sizeBytes: sb.Layout.JournalBytes, align: frameAlign(m),
		last: last, tail: sb.Snapshot.Position, markedAt: -markEveryBytes,
		pending: make([]byte, frameHeaderBytes), spare: make([]byte, frameHeaderBytes),
	}
	j.head = roundUp(head, j.align)
	j.changed.L = &j.mu
	j.durable.Store(last)
	return j
}

// hasRoom reports whether a record fits, however the frames come to be cut.
func (j *journal) hasRoom(recordBytes int) (bool, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	need := int64(recordBytes) + 2*(j.align+frameHeaderBytes)
	if frameHeaderBytes+need > j.sizeBytes {
		return false, fmt.Errorf("a change of %d bytes does not fit the journal: %w", recordBytes, syscall.ENOSPC)
	}
	return j.head+int64(len(j.pending))+need <= j.tail+j.sizeBytes, j.err
}

func (j *journal) roomBytes() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.tail + j.sizeBytes - j.head - int64(len(j.pending))
}

// append adds a record. It reports whether so much is pending that the caller
// should commit, and whether it is time for a snapshot.
func (j *journal) append(record []byte, unfenced bool) (heavy, halfFull bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.pending = append(binary.LittleEndian.AppendUint32(j.pending, uint32(len(record))), record...)
	j.unfenced = j.unfenced || unfenced
	j.last++
	return int64(len(j.pending)) > min(maxPendingBytes, j.sizeBytes/8), j.head-j.tail > j.sizeBytes/2
}

// commit returns once a record is durable.
func (j *journal) commit(sequence uint64) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	for j.durable.Load() < sequence {
		switch {
		case j.err != nil:
			return j.err
		case j.writing:
			j.changed.Wait()
		default:
			j.lead()
		}
	}
	return nil
}

// lead writes the pending frame. It lets go of the lock meanwhile, so the next
// one fills.
func (j *journal) lead() {
	frame, unfenced, last, durable := j.pending, j.unfenced, j.last, j.durable.Load()
	h := frameHeader{position: j.head, sequence: durable + 1, link: int64(last - durable)}
	mark := j.head-j.markedAt >= markEveryBytes
	if mark {
		j.marked, j.markedAt = durable, j.head
	}
	j.pending, j.unfenced = j.spare[:frameHeaderBytes], false
	j.head += roundUp(int64(len(frame)), j.align)
	j.exclusively(func() error {
		if unfenced {
			if err := j.medium.Fence(); err != nil {
				return err
			}
		}
		if mark {
			if err := writeMark(j.medium, j.salt, durable); err != nil {
				return err
			}
		}
		return j.writeFrame(frame, h)
	})
	if j.spare = frame; j.err == nil {
		j.durable.Store(last)
		j.frames++
		j.writtenBytes += uint64(j.head - h.position)
	}
}

func (j *journal) exclusively(write func() error) {
	j.writing = true
	j.mu.Unlock()
	err := write()
	j.mu.Lock()
	j.writing = false
	j.failLocked(err)
	j.changed.Broadcast()
}

func (j *journal) writeFrame(frame []byte, h frameHeader) error {
	finishFrame(frame, j.salt, journalFrame, h)
	offset := h.position % j.sizeBytes
	fits := min(int64(len(frame)), j.sizeBytes-offset)
	if err := j.medium.WriteAt(frame[:fits], journalStart+offset); err != nil {
		return err
	}
	if wrapped := frame[fits:]; len(wrapped) > 0 {
		if err := j.medium.WriteAt(wrapped, journalStart); err != nil {
			return err
		}
	}
	return j.medium.Fence()
}

// sync makes every record durable.
func (j *journal) sync() error {
	j.mu.Lock()
	last, err := j.last, j.err
	j.mu.Unlock()
	if err != nil {
		return err
	}
	return j.commit(last)
}

// settle makes every record durable and brings the mark up to date.
func (j *journal) settle() error {
	if err := j.sync(); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	for j.writing {
		j.changed.Wait()
	}
	if durable := j.durable.Load(); j.err == nil && j.marked < durable {
		j.marked, j.markedAt = durable, j.head
		j.exclusively(func() error {
			if err := writeMark(j.medium, j.salt, durable); err != nil {
				return err
			}
			return j.medium.Fence()
		})
	}
	return j.err
}

// position returns where the next frame will go.
func (j *journal) position() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.head
}

// trim gives up the frames before a position.
func (j *journal) trim(position int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.tail = position
}

// fail ends all writing, and returns the error that every change now gets.
func (j *journal) fail(cause error) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failLocked(cause)
	return j.err
}

func (j *journal) failLocked(cause error) {
	if cause != nil && j.err == nil {
		// The cause's own errno, such as the backing disk's ENOSPC, would tell
		// an application that trying again may help.
		j.err = fmt.Errorf("the store takes no more changes until it is reopened: %s: %w", cause.Error(), syscall.EIO)
	}
}

func (j *journal) failure() error { return j.fail(nil) }

func (j *journal) halfFull() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.head-j.tail > j.sizeBytes/2
}
