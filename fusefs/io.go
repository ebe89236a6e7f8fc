package fusefs

import (
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/mount/engine"
)

func (fs *filesystem) write(in *fuse.WriteIn, data []byte) (err error) {
	fs.counters.writes.Add(1)
	fs.counters.requestedBytes.Add(uint64(len(data)))
	o, offset := fs.opens.get(in.Fh), int64(in.Offset)
	if in.WriteFlags&fuse.WRITE_CACHE != 0 {
		return fs.writePages(o, data, offset)
	}
	o.writers.noteWrite(in.LockOwner)
	at := offset
	if in.Flags&syscall.O_APPEND != 0 && !fs.writeback {
		// The kernel's offset is a size that it does not refresh.
		at, err = o.file.Append(data)
	} else {
		err = fs.writeAt(o, data, offset)
	}
	if err != nil {
		return err
	}
	if fs.dropWrittenPages(o.node, at, len(data)); in.Flags&syscall.O_DSYNC != 0 {
		err = o.file.Sync()
	}
	if err == nil {
		o.node.cached.grow(offset + int64(len(data)))
	}
	return err
}

func (fs *filesystem) writeAt(o *open, data []byte, offset int64) error {
	if c := &o.node.cached; fs.writeback {
		c.changing.RLock()
		defer c.changing.RUnlock()
		defer c.mtimeOld.Store(true)
		defer c.grow(offset + int64(len(data)))
	}
	return o.file.WriteAt(data, offset)
}

// writePages writes back cached pages, which the kernel may send through any open.
func (fs *filesystem) writePages(o *open, data []byte, offset int64) error {
	o.node.pagesWritten.Store(true)
	for _, other := range o.node.allOpens() {
		other.checkMappers() // one that is exiting waits for this write, so it is still there
	}
	if err := fs.writeAt(o, data, offset); err != nil || fs.writeback {
		return err
	}
	// This answer is all that munmap and exit wait for. With the writeback cache
	// they also set the file's time, which waits for its writes.
	defer o.node.mappedWrites.Store(true)
	return o.file.Send()
}

func (fs *filesystem) read(in *fuse.ReadIn, scratch []byte) (*engine.Loan, error) {
	fs.counters.reads.Add(1)
	o := fs.opens.get(in.Fh)
	if in.ReadFlags&fuse.READ_LOCKOWNER == 0 {
		if o.node.paged.Store(true); o.file.Writable() {
			o.noteMapper(in.Pid)
		} else if first := o.node.firstCachedReader(); first != nil && first != o {
			// The pages are shared, so the read-ahead for them must be too.
			if loan, err := first.file.Lend(scratch[:in.Size], int64(in.Offset)); err == nil {
				return loan, nil
			}
		}
	}
	return o.file.Lend(scratch[:in.Size], int64(in.Offset))
}

func (fs *filesystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	o := fs.opens.get(in.Fh)
	err := o.file.Sync()
	if err != nil {
		fs.settleRings(o.node, ringWork{}) // so that the next write fails too
	}
	return fs.status(err)
}

func (fs *filesystem) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	o := fs.opens.get(in.Fh)
	o.node.cached.changing.RLock()
	defer o.node.cached.changing.RUnlock()
	_, err := o.file.Allocate(in.Mode, int64(in.Offset), int64(in.Length))
	if fs.writeback {
		o.node.cached.mtimeOld.Store(true)
	}
	if err == nil && in.Mode&unix.FALLOC_FL_KEEP_SIZE == 0 {
		o.node.cached.grow(int64(in.Offset + in.Length))
	}
	return fs.status(err)
}

func (fs *filesystem) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	o := fs.opens.get(in.Fh)
	if o.node.hasWriter() {
		// The kernel asks without writing its dirty pages, which would pass for holes.
		fs.dropPages(o.node)
	}
	offset, err := o.file.Find(int64(in.Offset), int(in.Whence))
	out.Offset = uint64(offset)
	return fs.status(err)
}
