// Package medium is what a store lives on: persistent memory, a disk, tmpfs,
// or a simulation that loses whatever was not fenced.
//
// A write is durable once a Fence that began after it has returned. Until then
// a crash may keep any part of it, torn at 8 bytes.
package medium

import "fmt"

// Medium is a fixed number of bytes. It is safe for concurrent use on ranges
// that do not overlap. After a failed write or fence, every later one fails:
// a retry could succeed with the data gone.
type Medium interface {
	Info() Info
	// ReadAt fills p. It takes any alignment, but on a disk is fastest where
	// offset, length and address are multiples of Info.Align.
	ReadAt(p []byte, offset int64) error
	// WriteAt borrows p. The offset is a multiple of Info.Align, and the rest
	// of the last unit of that size is overwritten with zeros.
	WriteAt(p []byte, offset int64) error
	// Memory returns the medium's bytes, or nil if it is not mapped. Touch
	// them only under offheap.Guard.
	Memory() []byte
	// WriteBack counts bytes that were stored through Memory as written.
	WriteBack(offset, length int64) error
	// Fence makes durable every WriteAt and WriteBack that has returned, on
	// any goroutine. Concurrent fences share their work.
	Fence() error
	Close() error
}

// LabelBytes is how much of the start of a medium is not the store's. A server
// that has a mirror records there what its copy is worth.
const LabelBytes = 8192

// LabelMagic starts each copy of such a record.
const LabelMagic = "crfs-lb1"

// Range is some bytes of a medium.
type Range struct{ Offset, Length int64 }

// End returns the offset that follows r.
func (r Range) End() int64 { return r.Offset + r.Length }

// Span returns the range of so many bytes at an offset.
func Span(offset, length int64) Range { return Range{offset, length} }

// Overlap returns what two ranges have in common, which may be empty.
func Overlap(a, b Range) Range {
	offset := max(a.Offset, b.Offset)
	return Range{offset, max(0, min(a.End(), b.End())-offset)}
}

// RoundUp rounds to a multiple of unit, which is a power of two.
func RoundUp(n, unit int64) int64 { return (n + unit - 1) &^ (unit - 1) }

// Repairer is a [Medium] that has a second copy.
type Repairer interface {
	// Repair fetches a range from the other copy and, if valid accepts those
	// bytes, makes them durable here. Nothing may write the range meanwhile.
	Repair(offset, length int64, valid func(other []byte) bool) error
}

// The formats of a store: that of the first release, and the latest that this program opens.
const (
	FirstFormat  = 1
	NewestFormat = 2
)

// Paired is a [Medium] whose second copy another server, perhaps an older one, must be able to open.
type Paired interface {
	Repairer
	// RepairOther sees to it that the other copy, if it is current, has good at an
	// offset, as this one does. Nothing may write the range meanwhile.
	RepairOther(good []byte, offset int64) (repaired bool, err error)
	// SetFormat says, before the first write, which format the store has.
	SetFormat(format uint32)
	// RaiseFormat is SetFormat for a store in use. It fails unless the other
	// copy is current, and its server opens that format.
	RaiseFormat(format uint32) bool
}

// Kind is a family of media.
type Kind string

// The kinds of media.
const (
	DevDAX Kind = "devdax"
	FSDAX  Kind = "fsdax"
	File   Kind = "file"
	Block  Kind = "block"
	Tmpfs  Kind = "tmpfs"
)

// Info describes a medium.
type Info struct {
	Path      string
	Kind      Kind
	SizeBytes int64
	// Align is the unit of writing: a cache line, or 4 KiB on a disk. Two
	// writes never share one.
	Align int64
	// Survives says what durable bytes outlive, such as "power loss".
	Survives string
	// Registrable says that an RDMA device may be given Memory.
	Registrable bool
	// Persistent says that the kernel takes Memory for pmem, which a peer's FLUSH
	// makes as durable as it can be, with no WriteBack here.
	Persistent bool
	// Unreserved says that a write may need free space in the file's filesystem.
	Unreserved bool
	// Created says that Open made the file.
	Created bool
}

// CheckRange returns an error unless the medium holds the whole range.
func (i Info) CheckRange(offset, length int64) error {
	if offset < 0 || length < 0 || length > i.SizeBytes-offset {
		return fmt.Errorf("%d bytes at offset %d lie outside %s, which holds %d", length, offset, i.Path, i.SizeBytes)
	}
	return nil
}

// CheckWrite is CheckRange for a write, which must also be aligned.
func (i Info) CheckWrite(offset, length int64) error {
	if offset%i.Align != 0 {
		return fmt.Errorf("a write at offset %d of %s is not aligned to %d bytes", offset, i.Path, i.Align)
	}
	return i.CheckRange(offset, length)
}

// Units returns the whole units of writing that cover a range.
func (i Info) Units(offset, length int64) Range {
	start := offset &^ (i.Align - 1)
	return Range{Offset: start, Length: (offset+length+i.Align-1)&^(i.Align-1) - start}
}
