package fusefs

import (
	"cmp"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/vfs"
)

// openForExec is the kernel's FMODE_EXEC, which it passes among the open flags.
const openForExec = 0x20

// open is what a file handle of the kernel names.
type open struct {
	file    *engine.File
	node    *node
	cached  bool // its I/O goes through the kernel's page cache
	appends bool
	writers writers
	ringUse atomic.Int32
}

// openTable hands out file handles. Finding one takes no lock.
type openTable struct {
	slots atomic.Pointer[[]atomic.Pointer[open]]

	mu   sync.Mutex
	free []uint64
}

func (t *openTable) get(fh uint64) *open { return (*t.slots.Load())[fh].Load() }

func (t *openTable) add(o *open) (fh uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.free) == 0 {
		t.grow()
	}
	fh, t.free = t.free[len(t.free)-1], t.free[:len(t.free)-1]
	(*t.slots.Load())[fh].Store(o)
	return fh
}

func (t *openTable) all() []atomic.Pointer[open] {
	if slots := t.slots.Load(); slots != nil {
		return *slots
	}
	return nil
}

func (t *openTable) grow() {
	old := t.all()
	slots := make([]atomic.Pointer[open], max(2*len(old), 64))
	for fh := range slots {
		if fh < len(old) {
			slots[fh].Store(old[fh].Load())
		} else {
			t.free = append(t.free, uint64(fh))
		}
	}
	t.slots.Store(&slots)
}

func (t *openTable) remove(fh uint64) *open {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.free = append(t.free, fh)
	return t.all()[fh].Swap(nil)
}

func (t *openTable) removeAll() (opens []*open) {
	for fh := range t.all() {
		if t.get(uint64(fh)) != nil {
			opens = append(opens, t.remove(uint64(fh)))
		}
	}
	return opens
}

func accessOf(flags uint32) vfs.Access {
	if flags&openForExec != 0 {
		return vfs.Execute
	}
	return engine.AccessOf(int(flags))
}

// registerOpen gives an open its file handle. Unless the file is new, the caller shares node.cached.changing.
func (fs *filesystem) registerOpen(o *open, opener fuse.Caller, out *fuse.OpenOut) {
	n := o.node
	o.file.NameBy(func() string { return fs.nodes.describe(n) })
	if n.addOpen(o); o.keepsRingsAway() {
		fs.keepRingsAway(o.node)
	}
	// A reader seldom waits for pages, so its thread will do.
	if o.cached && o.file.Writable() {
		o.node.noteUser(processOf(opener.Pid))
	} else {
		o.node.noteUser(opener.Pid)
	}
	if o.cached && !fs.writeback && o.node.cachedReaders.Add(1) == 1 {
		fs.dropAttributes(o.node) // they were given a second
	}
	out.Fh = fs.opens.add(o)
	if !o.cached {
		out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_PARALLEL_DIRECT_WRITES
	}
}

// openFile also reports whether the open may use the writeback cache, which must
// read the rest of a page that is written in part.
func (fs *filesystem) openFile(in *fuse.InHeader, h vfs.Handle, flags uint32) (o *open, attr vfs.Attr, err error) {
	o = &open{cached: fs.writeback, appends: flags&syscall.O_APPEND != 0}
	try := func(access vfs.Access) error {
		return fs.as(in, func(who vfs.Cred) (err error) {
			o.file, attr, err = fs.engine.Open(who, h, access)
			return err
		})
	}
	access := accessOf(flags)
	if fs.writeback && access == vfs.Write {
		if err = try(vfs.Read | vfs.Write); !refused(err) {
			return o, attr, err
		}
		o.cached = false
	}
	err = try(access)
	return o, attr, err
}

// retireIfLost keeps a new writer off a node whose pages belong to an expired
// session. The kernel writes dirty pages through its newest open, so they would
// land after all, on top of what other nodes have written since.
func (fs *filesystem) retireIfLost(n *node, o *open) bool {
	lost := n != nil && o.file.Writable() && n.hasLostWriter()
	if lost {
		fs.nodes.retire(n)
	}
	return lost
}

func (fs *filesystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	n, asked := fs.nodes.get(in.NodeId), fs.next()
	var o *open
	var attr vfs.Attr
	err := fs.checkListed(&in.InHeader, n)
	if err == nil {
		o, attr, err = fs.openFile(&in.InHeader, n.handle, in.Flags)
	}
	if err == nil {
		o.node, o.cached = n, o.cached || fs.cachesReads(n, o, attr)
		if err = fs.registerIfCurrent(o, attr, in.Caller, out); err != nil {
			_ = o.file.Close() // nothing was written
		}
	}
	fs.pathRetries.end(in.Pid)
	if vfs.Errno(err) == syscall.ESTALE {
		fs.pathRetries.begin(in.Pid, fs.nodes.nameOf(n), accessOf(in.Flags))
	}
	if err == nil {
		if err = fs.revalidate(n, attr, asked, o); err != nil {
			fs.close(fs.opens.remove(out.Fh))
		} else if !fs.writeback && !n.hasWriter() {
			out.OpenFlags |= fuse.FOPEN_KEEP_CACHE
		}
	}
	return fs.status(err)
}

// registerIfCurrent fails with ESTALE, upon which the kernel walks the path again, if
// the open belongs on a newer node.
func (fs *filesystem) registerIfCurrent(o *open, attr vfs.Attr, opener fuse.Caller, out *fuse.OpenOut) error {
	canRetry := fs.pathRetries.of(opener.Pid) == nil
	if fs.retireIfLost(o.node, o) {
		return syscall.ESTALE
	}
	if fs.writeback {
		if err := o.node.whileClosed(func() error { return fs.restoreForOpen(o, attr, canRetry) }); err != nil {
			return err
		}
	}
	o.node.cached.changing.RLock()
	defer o.node.cached.changing.RUnlock()
	// Writers on two inodes of one file would overwrite each other's pages.
	if fs.writeback && canRetry && o.file.Writable() && fs.nodes.current(o.node.handle) != o.node {
		return syscall.ESTALE
	}
	fs.registerOpen(o, opener, out)
	return nil
}

func (fs *filesystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	defer fs.pathRetries.end(in.Pid)
	for range maxRaces {
		asked := fs.now()
		o, entry, err := fs.createNew(in, name)
		if vfs.Errno(err) == syscall.EEXIST && in.Flags&syscall.O_EXCL == 0 {
			// Another node has made the name since the kernel looked.
			asked = whenever
			if o, entry, err = fs.openExisting(in, name); vfs.Errno(err) == syscall.ENOENT {
				continue
			}
		}
		if err == nil {
			o.node = fs.replyEntry(&in.InHeader, name, entry, asked, &out.EntryOut)
			o.node.cached.changing.RLock()
			fs.registerOpen(o, in.Caller, &out.OpenOut)
			o.node.cached.changing.RUnlock()
		}
		return fs.status(err)
	}
	return fuse.Status(syscall.ESTALE)
}

func (fs *filesystem) createNew(in *fuse.CreateIn, name string) (o *open, entry vfs.Entry, err error) {
	o = &open{cached: fs.writeback, appends: in.Flags&syscall.O_APPEND != 0}
	access := accessOf(in.Flags)
	if fs.writeback {
		access |= vfs.Read
	}
	err = fs.asSetting(in.Mode, &in.InHeader, func(who vfs.Cred) (err error) {
		o.file, entry, err = fs.engine.Create(who, fs.handle(in.NodeId), name, fs.newMode(in.Mode&permBits, in.Umask), access)
		return err
	})
	return o, entry, err
}

// openExisting does all that the kernel skips for a file that it takes for new.
// It fails with ENOENT if the file has gone again.
func (fs *filesystem) openExisting(in *fuse.CreateIn, name string) (o *open, entry vfs.Entry, err error) {
	who := fs.groups.exact(in.Caller)
	if entry, err = fs.engine.Lookup(who, fs.handle(in.NodeId), name); err != nil {
		return nil, entry, err
	}
	defer func() {
		if err != nil {
			fs.engine.Forget(entry.Handle, 1)
		}
	}()
	if entry.Attr.Type() != syscall.S_IFREG {
		return nil, entry, syscall.ESTALE // the kernel walks the path again
	}
	o, entry.Attr, err = fs.openFile(&in.InHeader, entry.Handle, in.Flags)
	if vfs.Errno(err) == syscall.ESTALE {
		return nil, entry, syscall.ENOENT
	}
	if err == nil && in.Flags&syscall.O_TRUNC != 0 {
		if entry.Attr, err = fs.engine.SetAttr(who, entry.Handle, vfs.Change{Fields: vfs.SetSize}); err != nil {
			_ = o.file.Close() // nothing was written
		}
	}
	if err == nil {
		fs.retireIfLost(fs.nodes.current(entry.Handle), o)
	}
	return o, entry, err
}

// noteCloser looks at the process that closes a descriptor, before Flush can wait.
func (fs *filesystem) noteCloser(in *fuse.FlushIn) {
	if o := fs.opens.get(in.Fh); o.file.Writable() {
		closer := exitStateOf(in.Pid)
		if o.noteClose(in, closer); closer == killed {
			fs.calls.noteDying(in.Pid, time.Now())
		}
	}
}

// Flush is each close(2) of a descriptor.
func (fs *filesystem) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	o := fs.opens.get(in.Fh)
	fs.revokeRingsOf(o) // the descriptor may be another file's by the next write
	flushErr := o.flush()
	if flushErr != nil {
		fs.settleRings(o.node, ringWork{}) // so that the next write of any other open fails too
	}
	return fs.status(cmp.Or(flushErr, o.file.DropPOSIXLocks(in.LockOwner)))
}

// Release comes some time after the last descriptor and mapping have gone.
func (fs *filesystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	fh := in.Fh
	fs.calls.whenUnused(in.NodeId, func() { fs.close(fs.opens.remove(fh)) })
}

func (fs *filesystem) close(o *open) {
	fs.revokeRingsOf(o)
	o.checkMappers()
	o.releaseMappers()
	flushErr := o.flush() // a mapping may have been written since close(2)
	if err := cmp.Or(flushErr, o.file.Close()); err != nil {
		fs.logger.Warn("a file was closed with an error", "path", fs.nodes.describe(o.node), "error", err)
	}
	if o.cached && !fs.writeback {
		o.node.cachedReaders.Add(-1)
	}
	if o.node.removeOpen(o) {
		fs.dropHiddenName(o.node)
	}
}
