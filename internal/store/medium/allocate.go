package medium

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// fallocWriteZeroes is FALLOC_FL_WRITE_ZEROES, from Linux 6.17. Where the disk
// can zero blocks without writing them, it gives extents that count as written.
// The first write to any other preallocated extent changes the filesystem's
// metadata, so that the fdatasync after it must commit a journal too.
const fallocWriteZeroes = 0x80

// allocate durably gives an empty file all its blocks, or leaves it empty.
func allocate(file *os.File, sizeBytes int64) error {
	if sizeBytes <= 0 {
		return fmt.Errorf("the size is too small for a store at %s: give a --size such as 1G", file.Name())
	}
	// btrfs would otherwise put each rewrite in new blocks, and so run out of them.
	// It takes the flag only while the file is empty. ownsItsBlocks sees a refusal.
	if flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS); err == nil && filesystemOf(file) == unix.BTRFS_SUPER_MAGIC {
		_ = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, int(flags|noCopyOnWrite))
	}
	return lengthen(file, 0, 0, sizeBytes)
}

const (
	noCopyOnWrite = 0x00800000 // FS_NOCOW_FL
	zfsMagic      = 0x2fc12fc1
)

func filesystemOf(file *os.File) int64 {
	var stat unix.Statfs_t
	_ = unix.Fstatfs(int(file.Fd()), &stat) // then it is none that is known here
	return stat.Type
}

// ownsItsBlocks reports whether the file can be rewritten on a full filesystem.
func ownsItsBlocks(file *os.File, sizeBytes int64) bool {
	switch filesystemOf(file) {
	case zfsMagic: // it never writes in place, and its fallocate only checks for room
		return false
	case unix.BTRFS_SUPER_MAGIC:
		if flags, err := unix.IoctlGetUint32(int(file.Fd()), unix.FS_IOC_GETFLAGS); err != nil || flags&noCopyOnWrite == 0 {
			return false
		}
	}
	var stat unix.Stat_t
	return unix.Fstat(int(file.Fd()), &stat) == nil && stat.Blocks*512 >= sizeBytes
}

// Extend durably lengthens a file, and gives it blocks from an offset on, where it may
// lose what it held. A device must have the size already. Nothing may use d meanwhile.
func (d *Device) Extend(from, sizeBytes int64) error {
	if err := d.writable(nil); err != nil || sizeBytes <= from {
		return err
	}
	if d.info.Kind == Block || d.info.Kind == DevDAX {
		if sizeBytes > d.info.SizeBytes {
			return fmt.Errorf("the device holds %s: enlarge it first, or give a smaller --size", humanize.IBytes(uint64(d.info.SizeBytes)))
		}
		return nil
	}
	if err := lengthen(d.file, from, d.info.SizeBytes, sizeBytes); err != nil || sizeBytes <= d.info.SizeBytes {
		return err
	}
	old := d.backend
	if err := cmp.Or(d.setSize(sizeBytes), d.attachFile()); err != nil {
		return d.remember("reopen", err)
	}
	return old.close()
}

// lengthen durably gives a file blocks from an offset on, or leaves it at its old size.
func lengthen(file *os.File, from, oldBytes, sizeBytes int64) error {
	// Asking first keeps a hopeless size from filling the disk for a moment,
	// or from waking the OOM killer.
	if free, known := freeBytes(file); known && uint64(sizeBytes-from) > free {
		return fmt.Errorf("a store of %s does not fit at %s, where %s is free (%w): give a smaller --size, or another path",
			humanize.IBytes(uint64(sizeBytes)), file.Name(), humanize.IBytes(free), unix.ENOSPC)
	}
	err := reserveBlocks(file, from, oldBytes, sizeBytes)
	if err == nil {
		err = syncWithName(file)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("cannot allocate %s for %s: %w; give a smaller --size, or another path",
			humanize.IBytes(uint64(sizeBytes)), file.Name(), err), file.Truncate(oldBytes))
	}
	return nil
}

func reserveBlocks(file *os.File, from, oldBytes, sizeBytes int64) error {
	fd := int(file.Fd())
	if unix.Fallocate(fd, fallocWriteZeroes, from, sizeBytes-from) == nil {
		return nil
	}
	// In steps, because tmpfs undoes the whole of a call that a signal interrupts.
	const stepBytes = 64 << 20
	for offset := from; offset < sizeBytes; {
		switch err := unix.Fallocate(fd, 0, offset, min(stepBytes, sizeBytes-offset)); {
		case err == nil:
			offset += stepBytes
		case errors.Is(err, unix.EOPNOTSUPP):
			return file.Truncate(max(oldBytes, sizeBytes))
		case !errors.Is(err, unix.EINTR):
			return err
		}
	}
	return nil
}

func syncWithName(file *os.File) error {
	dir, err := os.Open(filepath.Dir(file.Name()))
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), dir.Sync(), dir.Close())
}

func freeBytes(file *os.File) (free uint64, known bool) {
	var stat unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &stat) == nil && stat.Blocks > 0 {
		free, known = stat.Bavail*uint64(stat.Bsize), true
	}
	if inMemory(file) {
		if memory, ok := availableMemoryBytes(); ok && (!known || memory < free) {
			return memory, true
		}
	}
	return free, known
}

func availableMemoryBytes() (available uint64, known bool) {
	text, _ := os.ReadFile("/proc/meminfo") // without it nothing is known
	for line := range strings.Lines(string(text)) {
		var name string
		var kibibytes uint64
		if _, err := fmt.Sscan(line, &name, &kibibytes); err == nil && (name == "MemAvailable:" || name == "SwapFree:") {
			available += kibibytes << 10
			known = known || name == "MemAvailable:"
		}
	}
	return available, known
}
