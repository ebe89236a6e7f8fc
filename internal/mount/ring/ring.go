package ring

import (
	"encoding/binary"
	"errors"
	"math"
	"sync/atomic"
	"unsafe"
)

// ErrCorrupt means that a ring holds what the library never writes.
var ErrCorrupt = errors.New("the process has overwritten its ring of writes")

// Ring is for one goroutine at a time.
type Ring struct {
	Token uint64

	memory     []byte
	tail, head uint64 // this end's own copies
	final      bool   // head is that of the revocation

	next  Record // the one at tail, if known
	known bool
}

// Record is one write. Its Data lies in the ring.
type Record struct {
	Offset int64
	Data   []byte
	time   int64
}

func (r *Ring) word(at int) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&r.memory[at])) }

// Reset empties the ring and opens it to its producer.
func (r *Ring) Reset() {
	r.tail, r.head, r.final, r.known = 0, 0, false, false
	r.word(tailAt).Store(0)
	r.word(headAt).Store(0)
}

// Revoke closes the ring to its producer. What it holds is still to be taken.
func (r *Ring) Revoke() {
	if head := r.word(headAt).Or(revoked); !r.final {
		r.head, r.final = head&position, true
	}
}

// Sleep has the producer wake the mount at its next record. It fails unless the
// ring is empty.
func (r *Ring) Sleep() bool {
	return r.word(headAt).CompareAndSwap(r.tail, r.tail|asleep) || r.word(headAt).Load() == r.tail|asleep
}

// peek finds the record at tail, if there is one.
func (r *Ring) peek() (bool, error) {
	if r.known || r.head == r.tail {
		return r.known, nil
	}
	held, at := r.head-r.tail, r.tail%dataBytes
	if held > dataBytes || held%recordBytes != 0 {
		return false, ErrCorrupt
	}
	// Each field is read once, since the producer can change it after its check.
	header := [recordBytes]byte(r.memory[headerBytes+at:])
	offset, length := int64(binary.NativeEndian.Uint64(header[0:])), binary.NativeEndian.Uint64(header[16:])
	if length > min(held, dataBytes-at)-recordBytes || offset < 0 || offset > math.MaxInt64-int64(length) {
		return false, ErrCorrupt
	}
	r.next = Record{Offset: offset, Data: r.memory[headerBytes+at+recordBytes:][:length], time: int64(binary.NativeEndian.Uint64(header[8:]))}
	r.known = true
	return true, nil
}

func (r *Ring) advance() {
	r.tail += (2*recordBytes - 1 + uint64(len(r.next.Data))) / recordBytes * recordBytes
	r.known = false
	r.word(tailAt).Store(r.tail)
}

// Take calls apply for every write that had returned when it was called, from
// all the rings of one file, in the order in which they were made. At an error
// it says which ring was the cause, and leaves that one revoked and empty.
func Take(rings []*Ring, apply func(ring int, record Record) error) (culprit int, err error) {
	// A later record may depend on one that another ring has yet to show.
	limit := int64(math.MaxInt64)
	if len(rings) > 1 {
		limit = Now()
	}
	for _, r := range rings {
		if !r.final {
			r.head = r.word(headAt).Load() & position
		}
	}
	for {
		first := -1
		for i, r := range rings {
			found, err := r.peek()
			if err != nil {
				return i, r.abandon(err)
			}
			// A revoked ring has no next time, and only a false record can be late in it.
			if found && (r.next.time <= limit || r.final) && (first < 0 || r.next.time < rings[first].next.time) {
				first = i
			}
		}
		if first < 0 {
			return 0, nil
		}
		if err := apply(first, rings[first].next); err != nil {
			return first, rings[first].abandon(err)
		}
		rings[first].advance()
	}
}

func (r *Ring) abandon(cause error) error {
	r.Revoke()
	r.head, r.known = r.tail, false
	return cause
}
