package medium

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/medium/pmem"
)

// ErrInUse means that another process has the medium open.
var ErrInUse = errors.New("in use by another process")

// Options says how to open a medium.
type Options struct {
	// SizeBytes is the size to give a file that is missing or empty. It is
	// rounded down to 4 KiB. If it is zero, a missing file is an error that
	// wraps fs.ErrNotExist. What exists already keeps its size.
	SizeBytes int64
	// ReadOnly admits other readers, but no writer.
	ReadOnly bool
}

// Open opens and locks the file or device at path, and picks the fastest way
// of making bytes durable on it. It changes no byte of what exists.
func Open(path string, options Options) (*Device, error) {
	file, created, err := openLocked(path, options)
	if err != nil {
		return nil, err
	}
	d := &Device{file: file, readOnly: options.ReadOnly, info: Info{Path: path, Created: created}}
	if err := d.attach(options); err != nil {
		if created {
			err = errors.Join(err, os.Remove(path))
		}
		return nil, errors.Join(err, release(file))
	}
	return d, nil
}

func openLocked(path string, options Options) (file *os.File, created bool, err error) {
	flags := os.O_RDWR
	if options.ReadOnly {
		flags = os.O_RDONLY
	}
	switch stat, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist) && options.SizeBytes != 0 && !options.ReadOnly:
		if onDevfs(filepath.Dir(path)) {
			return nil, false, fmt.Errorf("there is no device %s: check the name with lsblk or daxctl list", path)
		}
		if target, err := os.Readlink(path); err == nil {
			return nil, false, fmt.Errorf("%s is a link to %s, which does not exist: check the link, or name the store itself", path, target)
		}
		flags, created = flags|os.O_CREATE|os.O_EXCL, true
	case err != nil:
		return nil, false, explainOpen(path, err, false)
	case stat.Mode().Type() == fs.ModeDevice && !options.ReadOnly:
		flags |= os.O_EXCL // the kernel then refuses a device that is mounted
	case stat.Mode().Type()&^(fs.ModeDevice|fs.ModeCharDevice) != 0:
		return nil, false, errNotAMedium(path)
	}
	if file, err = os.OpenFile(path, flags, 0o600); err != nil {
		return nil, false, explainOpen(path, err, created)
	}
	if err := lock(file, options.ReadOnly); err != nil {
		if created && !errors.Is(err, unix.EWOULDBLOCK) {
			_ = os.Remove(path) // it is empty
		}
		return nil, false, errors.Join(explainOpen(path, err, false), file.Close())
	}
	return file, created, nil
}

// lock keeps a writer apart from everyone else. The flock of a block device is
// udev's: it holds one whenever it probes, and ignores a device for as long as
// another holds it exclusively. So a writer there takes a record lock instead.
// Readers take both, because the first release knows only flock.
func lock(file *os.File, readOnly bool) error {
	stat, err := file.Stat()
	if err != nil {
		return err
	}
	how, record := unix.LOCK_EX, unix.Flock_t{Type: unix.F_WRLCK}
	if readOnly {
		how, record.Type = unix.LOCK_SH, unix.F_RDLCK
	}
	if stat.Mode().Type() == fs.ModeDevice {
		if err := unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &record); err != nil || !readOnly {
			return err
		}
	}
	return unix.Flock(int(file.Fd()), how|unix.LOCK_NB)
}

// onDevfs tells a mistyped device name from a file to create, which would land
// in memory while its owner believed it to be on a device.
func onDevfs(dir string) bool {
	var dev, here, root unix.Stat_t
	return unix.Stat("/dev", &dev) == nil && unix.Stat(dir, &here) == nil && unix.Stat("/", &root) == nil &&
		here.Dev == dev.Dev && dev.Dev != root.Dev
}

func explainOpen(path string, err error, creating bool) error {
	switch err = withoutPath(err); {
	case errors.Is(err, unix.EWOULDBLOCK), errors.Is(err, fs.ErrExist):
		return fmt.Errorf("%s is %w: stop the crfsd or crfs mount that has it, or choose another store", path, ErrInUse)
	case errors.Is(err, unix.EBUSY):
		return fmt.Errorf("%s is mounted or %w: release it, or choose another device", path, ErrInUse)
	case errors.Is(err, unix.ENOSYS), errors.Is(err, unix.ENOLCK):
		return fmt.Errorf("cannot lock %s: %w; mount its filesystem with locks (on Lustre, -o flock), or choose another path", path, err)
	case errors.Is(err, fs.ErrNotExist) && creating:
		return fmt.Errorf("cannot create %s: %w; create the directory %s first", path, err, filepath.Dir(path))
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("cannot open %s: %w; check the path, or create a store there with --size", path, err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("cannot open %s: %w; run as its owner, or choose another path", path, err)
	default:
		return fmt.Errorf("cannot open %s: %w; choose another path", path, err)
	}
}

func errNotAMedium(path string) error {
	return fmt.Errorf("%s cannot hold a store: name a file, a block device or a devdax device", path)
}

// release unlocks before it closes, because a child that is between fork and
// exec shares the lock and would keep it.
func release(file *os.File) error {
	_ = unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK}) // only a block device has one
	return errors.Join(unix.Flock(int(file.Fd()), unix.LOCK_UN), file.Close())
}

// attach finds out what the file is, and gives it a backend.
func (d *Device) attach(options Options) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(d.file.Fd()), &stat); err != nil {
		return fmt.Errorf("examine %s: %w", d.info.Path, err)
	}
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFCHR:
		return d.attachDevDAX(stat.Rdev)
	case unix.S_IFBLK:
		return d.attachBlock()
	}
	size := stat.Size
	if size == 0 && options.SizeBytes != 0 && !options.ReadOnly {
		size = options.SizeBytes &^ (sectorBytes - 1)
		if err := allocate(d.file, size); err != nil {
			return err
		}
	}
	if err := d.setSize(size); err != nil {
		return err
	}
	return d.attachFile()
}

func (d *Device) setSize(sizeBytes int64) error {
	if d.info.SizeBytes = sizeBytes &^ (sectorBytes - 1); d.info.SizeBytes == 0 {
		return fmt.Errorf("%s is not a crfs store, as it holds only %d bytes: name a new file and give --size", d.info.Path, sizeBytes)
	}
	return nil
}

func (d *Device) attachFile() error {
	if inMemory(d.file) {
		d.info.Kind, d.info.Survives, d.info.Registrable = Tmpfs, survivesCrash, true
		return d.attachMapped(unix.MAP_SHARED, false)
	}
	d.info.Survives = survives(thisHost.volatileFile(d.info.Path))
	if pmem.Supported && mapsSynchronously(d.file) {
		d.info.Kind, d.info.Persistent = FSDAX, true
		return d.attachMapped(mapSync, !pmem.CachesPersist())
	}
	d.info.Kind, d.info.Unreserved = File, !ownsItsBlocks(d.file, d.info.SizeBytes)
	return d.attachDisk()
}

// mapSync has the filesystem make its own metadata durable at each page fault.
// Plain MAP_SHARED would ignore MAP_SYNC where it cannot be honoured.
const mapSync = unix.MAP_SHARED_VALIDATE | unix.MAP_SYNC

func mapsSynchronously(file *os.File) bool {
	probe, err := unix.Mmap(int(file.Fd()), 0, sectorBytes, unix.PROT_READ, mapSync)
	return err == nil && unix.Munmap(probe) == nil
}

func inMemory(file *os.File) bool { return isMemory(filesystemOf(file)) }

func isMemory(filesystem int64) bool {
	return filesystem == unix.TMPFS_MAGIC || filesystem == unix.RAMFS_MAGIC
}

func (d *Device) attachBlock() error {
	size, err := d.file.Seek(0, io.SeekEnd)
	if err != nil {
		return fmt.Errorf("measure %s: %w", d.info.Path, err)
	}
	if err := d.setSize(size); err != nil {
		return err
	}
	if block, err := unix.IoctlGetUint32(int(d.file.Fd()), unix.BLKSSZGET); err == nil && block > sectorBytes {
		return fmt.Errorf("%s has blocks of %d bytes: format it with blocks of at most %d", d.info.Path, block, sectorBytes)
	}
	d.info.Kind, d.info.Survives = Block, survives(thisHost.volatileFile(d.info.Path))
	return d.attachDisk()
}

func (d *Device) attachDevDAX(device uint64) error {
	sysfs := fmt.Sprintf("/sys/dev/char/%d:%d/", unix.Major(device), unix.Minor(device))
	if subsystem, err := os.Readlink(sysfs + "subsystem"); err != nil || filepath.Base(subsystem) != "dax" {
		return errNotAMedium(d.info.Path)
	}
	text, err := os.ReadFile(sysfs + "size")
	if err != nil {
		return fmt.Errorf("measure %s: %w", d.info.Path, err)
	}
	size, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return fmt.Errorf("measure %s: %w", d.info.Path, err)
	}
	if err := d.setSize(size); err != nil {
		return err
	}
	d.info.Kind, d.info.Registrable = DevDAX, true
	place := thisHost.device("char", device)
	volatile := thisHost.volatileDAX(place)
	if volatile == "" && !pmem.Supported {
		volatile = "crfs cannot flush this processor's caches"
	}
	// Memory that poses as an NVDIMM is flushed like one: it may outlast a reboot.
	d.info.Survives, d.info.Persistent = survives(volatile), pmem.Supported && nvdimmRegion.MatchString(place)
	return d.attachMapped(unix.MAP_SHARED, d.info.Persistent && !pmem.CachesPersist())
}
