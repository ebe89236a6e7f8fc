package fusefs

import (
	"context"
	"slices"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

// releaseLag is how long a flock that must not block waits all the same. The
// kernel tells of a last close only after close(2) has returned, so a lock may
// outlive its file for a moment.
const releaseLag = 100 * time.Millisecond

var lockTypes = [...]uint32{vfs.Unlocked: syscall.F_UNLCK, vfs.Shared: syscall.F_RDLCK, vfs.Exclusive: syscall.F_WRLCK}

func lockOf(in *fuse.LkIn) vfs.Lock {
	return vfs.Lock{
		Type:  vfs.LockType(slices.Index(lockTypes[:], in.Lk.Typ)),
		Flock: in.LkFlags&fuse.LK_FLOCK != 0,
		Owner: in.Owner, PID: in.Lk.Pid,
		First: int64(in.Lk.Start), Last: int64(in.Lk.End),
	}
}

func (fs *filesystem) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	lock, err := fs.opens.get(in.Fh).file.TestLock(lockOf(in))
	out.Lk = fuse.FileLock{Typ: lockTypes[lock.Type], Start: uint64(lock.First), End: uint64(lock.Last), Pid: lock.PID}
	return fs.status(err)
}

func (fs *filesystem) SetLk(_ <-chan struct{}, in *fuse.LkIn) fuse.Status {
	patience := time.Duration(0)
	if lockOf(in).Flock {
		patience = releaseLag
	}
	ctx, stop := context.WithTimeout(fs.calls.context(in.Unique), patience)
	defer stop()
	if status := fs.setLock(ctx, in); status != fuse.EINTR {
		return status
	}
	return fuse.EAGAIN
}

func (fs *filesystem) SetLkw(_ <-chan struct{}, in *fuse.LkIn) fuse.Status {
	return fs.setLock(fs.calls.context(in.Unique), in)
}

func (fs *filesystem) setLock(ctx context.Context, in *fuse.LkIn) fuse.Status {
	o, lock := fs.opens.get(in.Fh), lockOf(in)
	if lock.Type != vfs.Exclusive && (fs.writeback || o.node.paged.Load() && o.node.hasWriter()) {
		fs.dropPages(o.node) // the next holder must see them
		fs.calls.awaitPages(o.node.id)
	}
	err := o.file.AwaitLock(lock, ctx.Done())
	if err == nil && lock.Type != vfs.Unlocked {
		err = fs.revalidateLocked(o)
	}
	return fs.status(err)
}
