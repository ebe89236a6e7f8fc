package vfs

import (
	"fmt"
	"math"
	"syscall"

	"github.com/crfs/crfs/internal/sys/crc32c"
)

// Limits on one Write or Read.
const (
	MaxRunBytes   = 64 << 10 // the most that one checksum covers
	MaxBatchRuns  = 4096
	MaxBatchBytes = 4 << 20
)

// Run is a stretch of a file and the checksum that its writer made of it.
type Run struct {
	Offset int64
	Length uint32 // 1 to MaxRunBytes
	Sum    uint32
}

// End returns the offset that follows the run.
func (r Run) End() int64 { return r.Offset + int64(r.Length) }

// Batch is many writes to one file. Data holds the runs' bytes back to back.
// Where runs overlap, the later one wins.
type Batch struct {
	Runs []Run
	Data []byte
	// Time is when the last of the writes was made, or 0 for now. A source that
	// can gives it to the file, in place of the time of arrival.
	Time Time
}

// Sum returns the CRC32C of data.
func Sum(data []byte) uint32 { return crc32c.Extend(0, data) }

// NewBatch returns the batch that writes data at offset.
func NewBatch(data []byte, offset int64) Batch {
	runs := make([]Run, 0, len(data)/MaxRunBytes+2)
	for rest := data; len(rest) > 0; {
		// Runs end on multiples of their limit, so aligned reads check whole runs.
		length := min(len(rest), MaxRunBytes-int(offset&(MaxRunBytes-1)))
		runs = append(runs, Run{Offset: offset, Length: uint32(length), Sum: Sum(rest[:length])})
		rest, offset = rest[length:], offset+int64(length)
	}
	return Batch{Runs: runs, Data: data}
}

// CheckRuns reports whether runs keep the limits and describe exactly
// dataBytes bytes. It needs no data, so it can precede the transfer.
func CheckRuns(runs []Run, dataBytes int) error {
	if len(runs) > MaxBatchRuns || dataBytes > MaxBatchBytes {
		return fmt.Errorf("a write of %d bytes in %d runs passes the limit of %d in %d: %w",
			dataBytes, len(runs), MaxBatchBytes, MaxBatchRuns, syscall.EINVAL)
	}
	total := 0
	for _, run := range runs {
		if run.Offset < 0 || run.Length == 0 || run.Length > MaxRunBytes {
			return fmt.Errorf("a run of %d bytes at offset %d: %w", run.Length, run.Offset, syscall.EINVAL)
		}
		if run.Offset > math.MaxInt64-int64(run.Length) {
			return syscall.EFBIG
		}
		total += int(run.Length)
	}
	if total != dataBytes {
		return fmt.Errorf("runs describe %d bytes but %d came: %w", total, dataBytes, syscall.EINVAL)
	}
	return nil
}

// Verify checks the batch's shape and every checksum.
func (b Batch) Verify() error {
	if err := CheckRuns(b.Runs, len(b.Data)); err != nil {
		return err
	}
	data := b.Data
	for _, run := range b.Runs {
		if Sum(data[:run.Length]) != run.Sum {
			return fmt.Errorf("%d bytes at offset %d: %w", run.Length, run.Offset, ErrChecksum)
		}
		data = data[run.Length:]
	}
	return nil
}
