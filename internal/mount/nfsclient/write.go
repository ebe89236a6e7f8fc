package nfsclient

import (
	"errors"
	"fmt"
	"sync"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
)

// maxWriteRounds stops a server that forgets everything from holding a writer for ever.
const maxWriteRounds = 16

// Write returns once the batch is durable.
func (f *file) Write(batch vfs.Batch) (vfs.Attr, error) { return f.write(batch, false) }

// TryWrite implements vfs.Deferrer.
func (f *file) TryWrite(batch vfs.Batch) (vfs.Attr, error) { return f.write(batch, true) }

func (f *file) write(batch vfs.Batch, noWait bool) (vfs.Attr, error) {
	if err := f.allows(vfs.Write); err != nil {
		return vfs.Attr{}, err
	}
	// The checksums go no further, so this is their last chance to catch a fault.
	if err := batch.Verify(); err != nil {
		return vfs.Attr{}, err
	}
	pieces := piecesOf(batch)
	for number := range maxWriteRounds {
		pieces = split(pieces, f.fs.transferBytes(f.fs.info.Load().Write))
		// A lone WRITE saves the COMMIT's round trip by being stable. So do those
		// that were lost twice: the server may never stay up for a whole round.
		r := round{file: f, stability: nfs3.Unstable, noWait: noWait}
		if len(pieces) == 1 || number >= 2 {
			r.stability = nfs3.FileSync
		}
		lost, err := r.run(pieces)
		f.fs.edits.of(f.handle).Add(1)
		if err != nil {
			return vfs.Attr{}, err
		}
		if len(lost) == 0 {
			return f.fs.attr(f.who, f.handle, r.attr)
		}
		f.fs.rewrites.Add(uint64(len(lost)))
		pieces = lost
	}
	return vfs.Attr{}, errors.New("the NFS server keeps losing writes before it commits them")
}

// round is one attempt to make pieces durable.
type round struct {
	*file
	stability nfs3.Stability
	noWait    bool

	mu       sync.Mutex
	unstable []unstableWrite
	attr     nfs3.PostOp // after every write, if a reply is known to say so
}

type unstableWrite struct {
	piece
	verifier nfs3.Verifier
}

// run returns the pieces that the server took and may since have forgotten.
func (r *round) run(pieces []piece) (lost []piece, err error) {
	if err := inParallel(len(pieces), func(i int) error { return r.write(pieces[i]) }); err != nil {
		return nil, err
	}
	if len(r.unstable) == 0 {
		r.attr.Present = r.attr.Present && len(pieces) == 1
		return nil, nil
	}
	var result nfs3.CommitResult
	r.fs.commits.Add(1)
	if err := r.fs.call(r.who, nfs3.ProcCommit, r.commitRange(), &result); err != nil {
		return nil, err
	}
	r.attr = result.WCC.After
	for _, write := range r.unstable {
		if write.verifier != result.Verifier {
			lost = append(lost, write.piece)
		}
	}
	return lost, nil
}

// commitRange spares the server flushing what other writers have under way.
func (r *round) commitRange() *nfs3.RangeArgs {
	first, end := r.unstable[0].offset, int64(0)
	for _, write := range r.unstable {
		first, end = min(first, write.offset), max(end, write.end())
	}
	args := &nfs3.RangeArgs{Handle: r.handle, Offset: uint64(first)}
	if count := uint32(end - first); int64(count) == end-first {
		args.Count = count
	}
	return args
}

// write sends a piece, in as many WRITEs as the server needs to take it all.
func (r *round) write(p piece) error {
	for len(p.data) > 0 {
		x := exchange{noWait: r.noWait}
		var result nfs3.WriteResult
		x.Payload = p.data
		r.fs.writes.Add(1)
		if err := r.fs.run(&x, r.who, nfs3.ProcWrite, &nfs3.WriteArgs{RangeArgs: *p.args(r.handle), Stability: r.stability}, &result); err != nil {
			return err
		}
		count := int(result.Count)
		if count == 0 || count > len(p.data) {
			return fmt.Errorf("the NFS server took %d bytes of a WRITE of %d", count, len(p.data))
		}
		r.fs.writtenBytes.Add(uint64(count))
		r.note(p.upTo(count), &result)
		p = p.from(count)
	}
	return nil
}

func (r *round) note(written piece, result *nfs3.WriteResult) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.attr = result.WCC.After
	if result.Stability != nfs3.FileSync {
		r.unstable = append(r.unstable, unstableWrite{written, result.Verifier})
	}
}
