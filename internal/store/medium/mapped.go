package medium

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/medium/pmem"
	"github.com/crfs/crfs/internal/sys/offheap"
)

const (
	// streamFromBytes is where bypassing the cache starts to pay on memory that
	// needs no flush: it spares reading each line before overwriting it.
	streamFromBytes = 32 << 10
	// prefaultStepBytes bounds how long the address space stays locked.
	prefaultStepBytes = 2 << 20
)

// mapped is the backend of devdax, fsdax and tmpfs.
//
// SFENCE orders only the stores of the processor that runs it, and a goroutine
// may move at any moment. So each write ends with a fence of its own, and
// nothing is left for Fence to do.
type mapped struct {
	bytes      []byte
	mapping    *offheap.Mapping
	persistent bool
	mustFlush  bool // the caches are lost with the power

	firstWrite  sync.Once
	prefaulting sync.WaitGroup
	closing     atomic.Bool
}

func (d *Device) attachMapped(flags int, mustFlush bool) error {
	protection := unix.PROT_READ | unix.PROT_WRITE
	if d.readOnly {
		protection, d.info.Registrable = unix.PROT_READ, false
	}
	bytes, err := unix.Mmap(int(d.file.Fd()), 0, int(d.info.SizeBytes), protection, flags)
	if err != nil {
		return fmt.Errorf("cannot map %s: %w; check the limit on address space (ulimit -v)", d.info.Path, err)
	}
	_ = unix.Madvise(bytes, unix.MADV_HUGEPAGE) // a hint, which many kernels decline
	d.info.Align = pmem.LineBytes
	d.backend = &mapped{bytes: bytes, mapping: offheap.Adopt(bytes), persistent: d.info.Persistent, mustFlush: mustFlush}
	return nil
}

// prefault fills the page tables in the background, so that neither start-up
// nor writes wait for page faults. It begins at the first write, when the file
// is known to be a store.
func (m *mapped) prefault() {
	m.prefaulting.Go(func() {
		for rest := m.bytes; len(rest) > 0 && !m.closing.Load(); {
			step := min(len(rest), prefaultStepBytes)
			if err := unix.Madvise(rest[:step], unix.MADV_POPULATE_WRITE); err != nil && !errors.Is(err, unix.EINTR) {
				return // writes take their own faults, and report what is wrong
			}
			rest = rest[step:]
		}
	})
}

func (m *mapped) memory() []byte { return m.bytes }

func (m *mapped) read(p []byte, offset int64) error {
	return offheap.Guard(func() { copy(p, m.bytes[offset:]) })
}

func (m *mapped) write(p []byte, offset int64) error {
	m.firstWrite.Do(m.prefault)
	lines := m.bytes[offset:][:(len(p)+pmem.LineBytes-1)&^(pmem.LineBytes-1)]
	return offheap.Guard(func() {
		if m.persistent || len(p) >= streamFromBytes {
			pmem.Copy(lines, p)
		} else {
			clear(lines[copy(lines, p):])
		}
	})
}

func (m *mapped) writeBack(offset, length int64) error {
	if !m.persistent {
		return nil
	}
	if !m.mustFlush {
		pmem.StoreFence()
		return nil
	}
	return offheap.Guard(func() { pmem.Flush(m.bytes[offset : offset+length]) })
}

func (m *mapped) fence() error { return nil }

func (m *mapped) close() error {
	m.closing.Store(true)
	m.firstWrite.Do(func() {})
	m.prefaulting.Wait()
	return errors.Join(m.mapping.Close(), unix.Munmap(m.bytes))
}
