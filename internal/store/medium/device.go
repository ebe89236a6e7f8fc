package medium

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Device is a [Medium] on a real file or device. It checks arguments, keeps
// count and remembers failures; a backend moves the bytes.
type Device struct {
	info     Info
	file     *os.File
	backend  backend
	readOnly bool
	failure  atomic.Pointer[error]
	closed   atomic.Bool
	counts   counts
}

var _ Medium = (*Device)(nil)

type backend interface {
	read(p []byte, offset int64) error
	write(p []byte, offset int64) error
	memory() []byte
	writeBack(offset, length int64) error
	fence() error
	close() error
}

type counts struct{ read, written, bounced, fences, syncs atomic.Uint64 }

// Stats counts a Device's work.
type Stats struct {
	ReadBytes    uint64 `json:"read_bytes_total" help:"Bytes copied from the medium."`
	WrittenBytes uint64 `json:"written_bytes_total" help:"Bytes written to the medium."`
	BouncedBytes uint64 `json:"bounced_bytes_total" help:"Bytes copied once more because a buffer was not aligned for direct I/O."`
	Fences       uint64 `json:"fences_total" help:"Requests to make writes durable."`
	Syncs        uint64 `json:"syncs_total" help:"Calls of fdatasync, which concurrent fences share."`
}

// Stats returns the counts so far.
func (d *Device) Stats() Stats {
	c := &d.counts
	return Stats{c.read.Load(), c.written.Load(), c.bounced.Load(), c.fences.Load(), c.syncs.Load()}
}

// Info describes the device.
func (d *Device) Info() Info { return d.info }

// Memory implements [Medium].
func (d *Device) Memory() []byte { return d.backend.memory() }

// ReadAt implements [Medium]. It goes on working after a write has failed.
func (d *Device) ReadAt(p []byte, offset int64) error {
	if d.closed.Load() {
		return os.ErrClosed
	}
	if err := d.info.CheckRange(offset, int64(len(p))); err != nil {
		return err
	}
	if err := d.backend.read(p, offset); err != nil {
		return fmt.Errorf("read %s at offset %d: %w", d.info.Path, offset, err)
	}
	d.counts.read.Add(uint64(len(p)))
	return nil
}

// WriteAt implements [Medium].
func (d *Device) WriteAt(p []byte, offset int64) error {
	if err := d.writable(d.info.CheckWrite(offset, int64(len(p)))); err != nil {
		return err
	}
	d.counts.written.Add(uint64(len(p)))
	return d.remember("write", d.backend.write(p, offset))
}

// WriteBack implements [Medium].
func (d *Device) WriteBack(offset, length int64) error {
	if err := d.writable(d.info.CheckRange(offset, length)); err != nil {
		return err
	}
	d.counts.written.Add(uint64(length))
	return d.remember("write back", d.backend.writeBack(offset, length))
}

// Fence implements [Medium].
func (d *Device) Fence() error {
	if err := d.failed(); err != nil {
		return err
	}
	d.counts.fences.Add(1)
	return d.remember("sync", d.backend.fence())
}

func (d *Device) writable(badArgument error) error {
	switch {
	case badArgument != nil:
		return badArgument
	case d.readOnly:
		return fmt.Errorf("%s was opened only for reading: %w", d.info.Path, unix.EROFS)
	default:
		return d.failed()
	}
}

func (d *Device) failed() error {
	if d.closed.Load() {
		return os.ErrClosed
	}
	if failure := d.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// remember makes the first failure the answer to every later write and fence.
func (d *Device) remember(operation string, err error) error {
	if err == nil {
		return nil
	}
	failure := fmt.Errorf("%s %s: %w", operation, d.info.Path, err)
	d.failure.CompareAndSwap(nil, &failure)
	return failure
}

// Close releases the medium to other processes. It is not a Fence.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return os.ErrClosed
	}
	return errors.Join(d.backend.close(), release(d.file))
}
