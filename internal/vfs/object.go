package vfs

import (
	"errors"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/sys/crc32c"
)

// ServerID numbers a server within its cluster.
type ServerID uint32

// NameServer is the ID of the server that holds the namespace.
const NameServer ServerID = 0

// ObjectID names what one data server was once given to store. No ID is used
// twice, so an order to delete one can never come too late.
type ObjectID uint64

// Copy is an object as one data server holds it.
type Copy struct {
	Server ServerID
	ID     ObjectID
}

// MaxCopies bounds the copies of one object.
const MaxCopies = 8

// Protection is how a file's data is kept.
type Protection struct {
	Copies int  // each in a failure domain of its own
	Lazy   bool // a write waits only for the first
}

// Awaited returns how many copies a write waits for.
func (p Protection) Awaited() int {
	if p.Lazy {
		return 1
	}
	return max(p.Copies, 1)
}

// Part is consecutive bytes of an object, from Skip on, which are the given
// ranges of a file. One with no copies must be read from the name server.
type Part struct {
	Copies []Copy
	Skip   int
	Ranges []Range
}

// Range is consecutive bytes of a file.
type Range struct {
	Offset int64
	Length int
}

// Length returns how many bytes the part has.
func (p Part) Length() (bytes int) {
	for _, r := range p.Ranges {
		bytes += r.Length
	}
	return bytes
}

var (
	// ErrNoObject means that a data server lacks an object, or part of one.
	ErrNoObject = errors.New("the data server does not have the object")
	// ErrAway defers a call that needs a data server which does not answer.
	ErrAway error = awayError{}
)

type awayError struct{}

func (awayError) Error() string   { return "waiting for a data server" }
func (awayError) Unwrap() []error { return []error{ErrLater, syscall.EHOSTUNREACH} }

// IsAway recognises ErrAway, even after it has crossed the wire.
func IsAway(err error) bool { return errors.Is(err, ErrLater) && errors.Is(err, syscall.EHOSTUNREACH) }

// SmallFileBytes is the size up to which a file stays on the name server.
const SmallFileBytes = 128 << 10

// Small reports whether runs could all belong to a small file.
func Small(runs []Run) bool {
	return !slices.ContainsFunc(runs, func(run Run) bool { return run.End() > SmallFileBytes })
}

// Join merges each run that follows its predecessor in the file into it, so
// the results may be longer than MaxRunBytes.
func Join(runs []Run) (joined []Run) {
	var shifter crc32c.Shifter
	for _, run := range runs {
		if n := len(joined); n > 0 && joined[n-1].End() == run.Offset {
			last := &joined[n-1]
			last.Length, last.Sum = last.Length+run.Length, shifter.Shift(last.Sum, int64(run.Length))^run.Sum
		} else {
			joined = append(joined, run)
		}
	}
	return joined
}

// Total returns the length and checksum of the runs' bytes, back to back.
func Total(runs []Run) (length int64, sum uint32) {
	var shifter crc32c.Shifter
	for _, run := range runs {
		length, sum = length+int64(run.Length), shifter.Shift(sum, int64(run.Length))^run.Sum
	}
	return length, sum
}
