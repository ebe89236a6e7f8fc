package nfsclient

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	maxTransferBytes = 1 << 20
	// maxParallel bounds the calls in flight for one Read or Write.
	maxParallel = 16
)

// file is an open. The server checks its opener's rights again on every call,
// and by custom lets the owner pass whatever the mode has become.
type file struct {
	fs     *FS
	handle vfs.Handle
	who    vfs.Cred
	access vfs.Access
	closed atomic.Bool
}

// Create implements vfs.FS.
func (f *FS) Create(who vfs.Cred, dir vfs.Handle, name string, perm uint32, access vfs.Access) (vfs.File, vfs.Entry, error) {
	entry, err := f.Make(who, dir, name, vfs.Spec{Mode: syscall.S_IFREG | perm&permBits})
	if err != nil {
		return nil, vfs.Entry{}, err
	}
	return f.newFile(who, entry.Handle, access), entry, nil
}

// Open implements vfs.FS.
func (f *FS) Open(who vfs.Cred, h vfs.Handle, access vfs.Access) (vfs.File, vfs.Attr, error) {
	// It counts as open first, so that no unlink slips in after the check.
	opened := f.newFile(who, h, access)
	attr, err := opened.check()
	if err != nil {
		return nil, vfs.Attr{}, errors.Join(err, opened.Close(vfs.Complete))
	}
	return opened, attr, nil
}

func (f *FS) newFile(who vfs.Cred, h vfs.Handle, access vfs.Access) *file {
	shared := f.opens.lock(h)
	defer f.opens.unlock(shared)
	shared.opens++
	who.Groups = slices.Clone(who.Groups)
	return &file{fs: f, handle: h, who: who, access: access}
}

// check asks the server, since only it knows of squashing and access lists.
func (f *file) check() (vfs.Attr, error) {
	var needed nfs3.Rights
	if f.access&vfs.Read != 0 {
		needed |= nfs3.MayRead
	}
	if f.access&vfs.Write != 0 {
		needed |= nfs3.MayModify
	}
	if f.access&vfs.Execute != 0 {
		needed |= nfs3.MayExecute
	}
	var result nfs3.AccessResult
	if err := f.fs.call(f.who, nfs3.ProcAccess, &nfs3.AccessArgs{Handle: f.handle, Rights: needed}, &result); err != nil {
		return vfs.Attr{}, err
	}
	attr, err := f.fs.attr(f.who, f.handle, result.Attr)
	switch {
	case err != nil:
	case attr.Type() == syscall.S_IFDIR:
		err = syscall.EISDIR
	case attr.Type() != syscall.S_IFREG:
		err = syscall.EINVAL
	case result.Rights&needed != needed:
		err = syscall.EACCES
	}
	return attr, err
}

// allows returns EBADF unless the file is open for one of the kinds of access.
func (f *file) allows(access vfs.Access) error {
	if f.access&access == 0 || f.closed.Load() {
		return syscall.EBADF
	}
	return nil
}

func (f *file) Close(vfs.Outcome) error {
	if f.closed.Swap(true) {
		return nil
	}
	shared := f.fs.opens.lock(f.handle)
	defer f.fs.opens.unlock(shared)
	if shared.opens--; shared.opens > 0 {
		return nil
	}
	return f.fs.dropHidden(shared)
}

// Sync has nothing to do, since Write commits.
func (f *file) Sync() error { return nil }

func (f *file) Truncate(size int64) (vfs.Attr, error) {
	if err := f.allows(vfs.Write); err != nil {
		return vfs.Attr{}, err
	}
	return f.fs.SetAttr(f.who, f.handle, vfs.Change{Fields: vfs.SetSize | vfs.SetMtimeNow, Size: size})
}

func (f *file) Allocate(uint32, int64, int64) (vfs.Attr, error) {
	return vfs.Attr{}, syscall.EOPNOTSUPP
}

// Find calls the whole file data, as lseek(2) allows.
func (f *file) Find(offset int64, whence int) (int64, error) {
	if whence != unix.SEEK_DATA && whence != unix.SEEK_HOLE {
		return 0, syscall.EINVAL
	}
	attr, err := f.fs.GetAttr(f.who, f.handle)
	switch {
	case err != nil:
		return 0, err
	case offset < 0 || offset >= attr.Size:
		return 0, syscall.ENXIO
	case whence == unix.SEEK_HOLE:
		return attr.Size, nil
	}
	return offset, nil
}

func (f *file) Read(into []byte, offset int64) (int, error) { return f.read(into, offset, false) }

// TryRead implements vfs.Deferrer.
func (f *file) TryRead(into []byte, offset int64) (int, error) { return f.read(into, offset, true) }

func (f *file) read(into []byte, offset int64, noWait bool) (int, error) {
	if err := f.allows(vfs.Read | vfs.Execute); err != nil {
		return 0, err
	}
	if offset < 0 {
		return 0, syscall.EINVAL
	}
	into = into[:min(int64(len(into)), math.MaxInt64-offset)]
	pieces := split([]piece{{offset, into}}, f.fs.transferBytes(f.fs.info.Load().Read))
	filled := make([]int, len(pieces))
	err := inParallel(len(pieces), func(i int) (err error) {
		filled[i], err = f.readPiece(pieces[i], noWait)
		return err
	})
	if err != nil {
		return 0, err
	}
	total := 0
	for i, p := range pieces {
		if total += filled[i]; filled[i] < len(p.data) {
			break
		}
	}
	return total, nil
}

// readPiece fills p unless the file ends first. A server may answer with less
// for reasons of its own.
func (f *file) readPiece(p piece, noWait bool) (filled int, err error) {
	for filled < len(p.data) {
		x := exchange{noWait: noWait}
		var result nfs3.ReadResult
		rest := p.from(filled)
		x.Into, x.PayloadAt = rest.data, nfs3.ReadPayloadAt
		f.fs.reads.Add(1)
		if err := f.fs.run(&x, f.who, nfs3.ProcRead, rest.args(f.handle), &result); err != nil {
			return 0, err
		}
		if x.payloadBytes != int(result.Count) || result.Count == 0 && !result.EOF {
			return 0, fmt.Errorf("the NFS server answered a READ of %d bytes with %d, and called them %d", len(rest.data), x.payloadBytes, result.Count)
		}
		if filled += x.payloadBytes; result.EOF {
			break
		}
	}
	return filled, nil
}

// transferBytes returns the size of READ or WRITE to use.
func (f *FS) transferBytes(t nfs3.Transfer) int {
	const whenUnsaid = 32 << 10
	offered := min(cmp.Or(t.PreferredBytes, t.MaxBytes, whenUnsaid), cmp.Or(t.MaxBytes, maxTransferBytes))
	return min(int(offered), maxTransferBytes, f.link.Current().MaxPayloadBytes())
}

// inParallel runs do for each index below count, and starts no more once one has
// failed. It returns when none is running, so that their buffers are free.
func inParallel(count int, do func(i int) error) error {
	var next atomic.Int64
	work := func() error {
		for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
			if err := do(i); err != nil {
				next.Store(int64(count))
				return err
			}
		}
		return nil
	}
	var helpers errgroup.Group
	for range min(count, maxParallel) - 1 {
		helpers.Go(work)
	}
	return cmp.Or(work(), helpers.Wait())
}
