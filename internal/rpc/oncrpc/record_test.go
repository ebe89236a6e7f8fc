package oncrpc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"
	"testing/iotest"
)

// FuzzRecords compares the reader with a plain statement of record marking.
func FuzzRecords(f *testing.F) {
	f.Add(unhex("80000004 01020304 80000000"))
	f.Add(unhex("00000001 01 00000000 80000002 0203 80000009 01"))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		records := newRecordReader(iotest.HalfReader(bytes.NewReader(stream)))
		for {
			want, rest, whole := firstRecord(stream)
			var got []byte
			err := records.next()
			if err == nil {
				got, _, err = records.readBody(nil, MaxBodyBytes, nil)
			}
			if len(stream) > maxFragments || !whole && err != nil {
				return
			}
			if !whole || err != nil || !bytes.Equal(got, want) {
				t.Fatalf("got %x, %v; want %x, whole %t", got, err, want, whole)
			}
			stream = rest
		}
	})
}

func firstRecord(stream []byte) (record, rest []byte, whole bool) {
	for len(stream) >= 4 {
		mark := binary.BigEndian.Uint32(stream)
		end := 4 + int(mark&^lastFragment)
		if end > len(stream) {
			break
		}
		if record, stream = append(record, stream[4:end]...), stream[end:]; mark&lastFragment != 0 {
			return record, stream, true
		}
	}
	return nil, nil, false
}

func TestEndlessEmptyFragmentsAreRefused(t *testing.T) {
	records := newRecordReader(bytes.NewReader(make([]byte, 8*maxFragments)))
	if err := errors.Join(records.next(), records.skip()); !errors.Is(err, ErrMalformed) {
		t.Errorf("got %v", err)
	}
}
