package ring

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"runtime"
	"slices"
	"sync"
	"testing"
	"unsafe"

	"github.com/crfs/crfs/internal/testenv"
)

func newRing() *Ring {
	words := make([]uint64, sizeBytes/8)
	return &Ring{memory: unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), sizeBytes)}
}

func header(offset, time int64, length uint64) []byte {
	return slices.Concat(binary.NativeEndian.AppendUint64(nil, uint64(offset)), binary.NativeEndian.AppendUint64(nil, uint64(time)),
		binary.NativeEndian.AppendUint64(nil, length), make([]byte, 8))
}

// produce adds one record as the library does. It returns how much of data that
// holds, or false if the ring is full or revoked.
func produce(r *Ring, offset, time int64, data []byte) (int, bool) {
	head := r.word(headAt).Load()
	start := head & position
	at := int(start % dataBytes)
	length := min(len(data), dataBytes-at-recordBytes)
	end := start + uint64(2*recordBytes-1+length)/recordBytes*recordBytes
	if head&revoked != 0 || end-r.word(tailAt).Load() > dataBytes {
		return 0, false
	}
	copy(r.memory[headerBytes+at:], slices.Concat(header(offset, time, uint64(length)), data[:length]))
	return length, r.word(headAt).CompareAndSwap(head, end)
}

// offsets takes all that the rings hold.
func offsets(t *testing.T, rings ...*Ring) (taken []int64) {
	t.Helper()
	if _, err := Take(rings, func(_ int, record Record) error { taken = append(taken, record.Offset); return nil }); err != nil {
		t.Fatal(err)
	}
	return taken
}

func TestRingsTogetherGiveTheFileThatWasWritten(t *testing.T) {
	const fileBytes = 1 << 20
	random, rings := testenv.Rand(t), []*Ring{newRing(), newRing(), newRing()}
	source, want, got := testenv.Bytes(1, fileBytes), make([]byte, fileBytes), make([]byte, fileBytes)
	take := func() {
		_, err := Take(rings, func(_ int, record Record) error { copy(got[record.Offset:], record.Data); return nil })
		if err != nil || !bytes.Equal(got, want) {
			t.Fatalf("the file differs, or: %v", err)
		}
	}
	for time := range int64(3000) {
		length := random.IntN(1 << random.IntN(19))
		offset, data := random.IntN(fileBytes-length), source[random.IntN(fileBytes-length):][:length]
		if n, ok := produce(rings[random.IntN(len(rings))], int64(offset), time, data); ok {
			copy(want[offset:], data[:n])
		} else {
			take()
		}
	}
	if take(); rings[0].tail < 2*dataBytes {
		t.Error("a ring did not wrap around")
	}
}

func TestALateRecordWaitsUnlessItsRingIsRevoked(t *testing.T) {
	a, b := newRing(), newRing()
	produce(a, 1, math.MaxInt64, nil)
	produce(b, 2, 0, nil)
	before := offsets(t, a, b)
	a.Revoke()
	if after := offsets(t, a, b); !slices.Equal(before, []int64{2}) || !slices.Equal(after, []int64{1}) {
		t.Errorf("took %v, and then %v", before, after)
	}
}

func TestARevocationLosesNoRecordThatWasAccepted(t *testing.T) {
	random, r := testenv.Rand(t), newRing()
	for range 200 {
		r.Reset()
		var producer sync.WaitGroup
		accepted, taken := 0, 0
		producer.Go(func() {
			for ; r.word(headAt).Load()&revoked == 0; runtime.Gosched() {
				if _, ok := produce(r, 0, 0, []byte("x")); ok {
					accepted++
				}
			}
		})
		for goal := random.IntN(100); taken < goal; runtime.Gosched() {
			taken += len(offsets(t, r))
		}
		r.Revoke()
		taken += len(offsets(t, r))
		if producer.Wait(); taken != accepted {
			t.Fatalf("took %d records of %d", taken, accepted)
		}
	}
}

func TestOnlyAnEmptyRingSleeps(t *testing.T) {
	r := newRing()
	produce(r, 0, 0, nil)
	if r.Sleep() {
		t.Error("it sleeps on a record")
	}
	offsets(t, r)
	if first, second := r.Sleep(), r.Sleep(); !first || !second || r.word(headAt).Load()&asleep == 0 {
		t.Error("it does not sleep when it is empty")
	}
}

func TestNonsenseCostsOnlyItsOwnRing(t *testing.T) {
	refusal := errors.New("refused")
	for name, c := range map[string]struct {
		tail, head uint64
		record     []byte
		want       error
	}{
		"head too far":       {0, dataBytes + 32, header(0, 0, 0), ErrCorrupt},
		"head behind":        {64, 32, header(0, 0, 0), ErrCorrupt},
		"head unaligned":     {0, 33, header(0, 0, 0), ErrCorrupt},
		"longer than head":   {0, 64, header(0, 0, 33), ErrCorrupt},
		"length overflows":   {0, 64, header(0, 0, math.MaxUint64), ErrCorrupt},
		"wraps around":       {dataBytes - 32, dataBytes + 32, header(0, 0, 1), ErrCorrupt},
		"negative offset":    {0, 64, header(-1, 0, 1), ErrCorrupt},
		"end overflows":      {0, 64, header(math.MaxInt64, 0, 1), ErrCorrupt},
		"the caller refuses": {0, 64, header(0, 0, 1), refusal},
	} {
		good, bad := newRing(), newRing()
		produce(good, 7, 1, []byte("x"))
		bad.tail = c.tail
		bad.word(headAt).Store(c.head)
		copy(bad.memory[headerBytes+c.tail:], c.record)
		culprit, err := Take([]*Ring{good, bad}, func(int, Record) error { return refusal })
		if culprit != 1 || !errors.Is(err, c.want) || bad.word(headAt).Load()&revoked == 0 {
			t.Errorf("%s: ring %d gave %v", name, culprit, err)
		}
		if rest := offsets(t, good, bad); !slices.Equal(rest, []int64{7}) {
			t.Errorf("%s: then came %v", name, rest)
		}
	}
}

// The memory changes again while it is being read.
func FuzzTake(f *testing.F) {
	two := slices.Concat(header(0, 1, 5), make([]byte, 32), header(9, 2, 0))
	f.Add(uint64(0), uint64(96), uint64(96), two, []byte{}, false)
	f.Add(uint64(dataBytes-64), uint64(96), uint64(0), two, header(-1, 0, 1), true)
	f.Add(uint64(position-31), uint64(dataBytes), uint64(revoked), header(1, math.MaxInt64, dataBytes-32), two, true)
	bad, good := newRing(), newRing()
	f.Fuzz(func(t *testing.T, tail, held, laterHeld uint64, first, later []byte, revoke bool) {
		tail = tail & position / recordBytes * recordBytes
		data := bad.memory[headerBytes:]
		fill := func(held uint64, with []byte) {
			bad.word(headAt).Store(tail + held)
			copy(data, with[copy(data[tail%dataBytes:], with):])
		}
		clear(data)
		bad.Reset()
		good.Reset()
		bad.tail = tail
		fill(held, first)
		produce(good, 7, 1, []byte("good"))
		if revoke {
			bad.Revoke()
		}
		goodRecords, badBytes := 0, 0
		apply := func(ring int, record Record) error {
			if ring == 1 {
				if goodRecords++; record.Offset != 7 || string(record.Data) != "good" {
					t.Fatalf("the other ring gave %+v", record)
				}
				return nil
			}
			if badBytes += recordBytes + len(record.Data); badBytes > 2*dataBytes || record.Offset < 0 || record.Offset+int64(len(record.Data)) < 0 {
				t.Fatalf("after %d bytes came %d at %d", badBytes, len(record.Data), record.Offset)
			}
			if badBytes == recordBytes+len(record.Data) {
				fill(laterHeld, later)
			}
			return nil
		}
		for range 2 {
			if culprit, err := Take([]*Ring{bad, good}, apply); err != nil && (culprit != 0 || !errors.Is(err, ErrCorrupt)) {
				t.Fatalf("ring %d gave %v", culprit, err)
			}
		}
		if goodRecords != 1 {
			t.Fatalf("the other ring's record came %d times", goodRecords)
		}
	})
}
