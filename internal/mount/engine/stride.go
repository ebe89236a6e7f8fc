package engine

import "github.com/crfs/crfs/internal/vfs"

// strideFinder recognises a rank that reads its own records of a shared file.
// A record may take several reads.
type strideFinder struct {
	earlier, latest span // records
}

// note is told of each read. It finds a stride as the third record begins.
func (s *strideFinder) note(read span) (stride vfs.Stride, found bool) {
	if read.start == s.latest.end {
		s.latest.end = read.end
		return stride, false
	}
	stride = vfs.Stride{Start: read.start, RecordBytes: s.latest.end - s.latest.start, StepBytes: read.start - s.latest.start}
	found = s.latest == span{s.earlier.start + stride.StepBytes, s.earlier.end + stride.StepBytes} &&
		stride.Valid() && read.end-read.start <= stride.RecordBytes
	s.earlier, s.latest = s.latest, read
	return stride, found
}

// view returns where a read lies among the bytes that the window reads ahead.
// Only a striped file is read by strides, since only its source fetches many
// records in one call.
func (f *File) view(read span) span {
	if f.striped == nil || read.empty() {
		return read
	}
	w := &f.window
	stride, found := w.strides.note(read)
	offset, inView := w.stride.Find(read.start, read.end)
	if found = found && f.servers() > 0; !inView || found && w.stride == (vfs.Stride{}) {
		f.dropWindow()
		if w.stride = (vfs.Stride{}); found {
			w.stride = stride
		}
		offset, _ = w.stride.Find(read.start, read.end)
		w.next = offset
	}
	return span{offset, offset + read.end - read.start}
}
