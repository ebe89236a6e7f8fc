package vfs

import (
	"iter"
	"math"
)

// Striped is a [File] whose data may be spread over servers, so that it takes
// more transfers at once to keep them all busy.
type Striped interface {
	// Servers returns how many its transfers go to, or 0 if it is not spread.
	Servers() int
	Stream(Stride) Stream
}

// Stream reads ahead, and may rely on where its earlier reads found the data. So
// it is as stale as they are, and must be dropped with them. It is safe for concurrent use.
type Stream interface {
	TryRead(into []byte, offset int64) (int, error)
}

// Stride is a view of a file that has only one rank's records, back to back.
// The zero value has the whole file.
type Stride struct {
	Start       int64 // of the first record
	RecordBytes int64
	StepBytes   int64 // from the start of a record to that of the next
}

// Valid reports whether the other methods may be called.
func (s Stride) Valid() bool {
	return s == Stride{} || s.Start >= 0 && s.RecordBytes > 0 && s.StepBytes > s.RecordBytes && s.Start <= math.MaxInt64-s.RecordBytes
}

// Size returns how much of a file the view has.
func (s Stride) Size(fileBytes int64) int64 {
	if s == (Stride{}) {
		return fileBytes
	}
	rest := max(0, fileBytes-s.Start)
	return rest/s.StepBytes*s.RecordBytes + min(rest%s.StepBytes, s.RecordBytes)
}

// Find returns the offset in the view of a file's bytes from start to end, if it has them all.
func (s Stride) Find(start, end int64) (offset int64, found bool) {
	offset = s.Size(start)
	return offset, s.Size(end)-offset == end-start
}

// Ranges yields the ranges of the file that make up some of the view, each with its offset in the view.
func (s Stride) Ranges(offset int64, length int) iter.Seq2[int64, Range] {
	return func(yield func(int64, Range) bool) {
		if s == (Stride{}) || offset < 0 {
			yield(offset, Range{offset, length})
			return
		}
		for end := offset + min(int64(length), s.Size(math.MaxInt64)-offset); offset < end; {
			within := offset % s.RecordBytes
			r := Range{s.Start + offset/s.RecordBytes*s.StepBytes + within, int(min(s.RecordBytes-within, end-offset))}
			if !yield(offset, r) {
				return
			}
			offset += int64(r.Length)
		}
	}
}
