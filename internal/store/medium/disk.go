package medium

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/offheap"
)

const (
	sectorBytes = 4096
	bounceBytes = 256 << 10
)

// disk is the backend of ordinary files and block devices. It bypasses the page
// cache, which would cost a copy and keep bytes that nobody will read.
type disk struct {
	file   *os.File
	counts *counts
	syncs  *groupSync
}

func (d *Device) attachDisk() error {
	fd := d.file.Fd()
	flags, err := unix.FcntlInt(fd, unix.F_GETFL, 0)
	if err == nil {
		_, err = unix.FcntlInt(fd, unix.F_SETFL, flags|unix.O_DIRECT)
	}
	// A filesystem without direct I/O is slower, and just as durable.
	if err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("set up direct I/O on %s: %w", d.info.Path, err)
	}
	syncs := newGroupSync(func() error {
		d.counts.syncs.Add(1)
		return fdatasync(int(fd))
	})
	// A process that was killed may have left writes in the disk's cache. What
	// recovery reads must not vanish later.
	if !d.readOnly {
		if err := fdatasync(int(fd)); err != nil {
			return fmt.Errorf("cannot sync %s: %w; check the disk, or choose another path", d.info.Path, err)
		}
	}
	d.info.Align = sectorBytes
	d.backend = &disk{file: d.file, counts: &d.counts, syncs: syncs}
	return nil
}

func fdatasync(fd int) error {
	for {
		if err := unix.Fdatasync(fd); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

var bounceBuffers = sync.Pool{New: func() any {
	b := make([]byte, bounceBytes+sectorBytes)
	return (*[bounceBytes]byte)(b[-offheap.Address(b)%sectorBytes:])
}}

// directBytes returns how much of p the disk can reach with no bounce buffer.
// A short transfer with a ragged end is bounced whole: the copy costs less than
// a second trip to the disk.
func directBytes(p []byte, offset int64) int {
	if offset%sectorBytes != 0 || offheap.Address(p)%sectorBytes != 0 || (len(p)%sectorBytes != 0 && len(p) <= bounceBytes) {
		return 0
	}
	return len(p) &^ (sectorBytes - 1)
}

func wholeSectors(length int) int { return (length + sectorBytes - 1) &^ (sectorBytes - 1) }

func (d *disk) read(p []byte, offset int64) error {
	direct := directBytes(p, offset)
	if err := d.readSectors(p[:direct], offset); err != nil || direct == len(p) {
		return err
	}
	p, offset = p[direct:], offset+int64(direct)
	d.counts.bounced.Add(uint64(len(p)))
	bounce := bounceBuffers.Get().(*[bounceBytes]byte)
	defer bounceBuffers.Put(bounce)
	for len(p) > 0 {
		skip := int(offset % sectorBytes)
		sectors := bounce[:min(bounceBytes, wholeSectors(skip+len(p)))]
		if err := d.readSectors(sectors, offset-int64(skip)); err != nil {
			return err
		}
		n := copy(p, sectors[skip:])
		p, offset = p[n:], offset+int64(n)
	}
	return nil
}

func (d *disk) readSectors(p []byte, offset int64) error {
	_, err := d.file.ReadAt(p, offset)
	if errors.Is(err, io.EOF) {
		return errors.New("the file has been cut short")
	}
	return withoutPath(err)
}

func (d *disk) write(p []byte, offset int64) error {
	defer d.syncs.wrote()
	direct := directBytes(p, offset)
	if _, err := d.file.WriteAt(p[:direct], offset); err != nil || direct == len(p) {
		return withoutPath(err)
	}
	p, offset = p[direct:], offset+int64(direct)
	d.counts.bounced.Add(uint64(len(p)))
	bounce := bounceBuffers.Get().(*[bounceBytes]byte)
	defer bounceBuffers.Put(bounce)
	for len(p) > 0 {
		n := copy(bounce[:], p)
		sectors := bounce[:wholeSectors(n)]
		clear(sectors[n:])
		if _, err := d.file.WriteAt(sectors, offset); err != nil {
			return withoutPath(err)
		}
		p, offset = p[n:], offset+int64(n)
	}
	return nil
}

func (d *disk) memory() []byte               { return nil }
func (d *disk) writeBack(int64, int64) error { return errors.New("the medium is not mapped") }
func (d *disk) fence() error                 { return d.syncs.wait() }
func (d *disk) close() error                 { return nil }

// withoutPath strips the name from an error of package os, for a caller that
// gives the name itself.
func withoutPath(err error) error {
	if pathError, ok := errors.AsType[*os.PathError](err); ok {
		return pathError.Err
	}
	return err
}
