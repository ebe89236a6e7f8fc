package persist

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"strings"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

// Evict drops a file's data if its version is still the given one, and
// otherwise gives ErrChanged. The origin, of up to 64 KiB, tells
// Tier.ReadEvicted where the data is, and up to its first slash names a source
// that many files may share. To adopt a file that is already elsewhere, make
// it, set its size and evict it.
//
// Reads of an evicted file take no room. A change to its data starts Recall in
// the background, and gets vfs.ErrLater until that has finished.
func (e Export) Evict(h vfs.Handle, version uint64, origin []byte) error {
	if len(origin) > vfs.MaxXattrValue {
		return syscall.E2BIG
	}
	value := string(origin)
	_, err := e.store.housekeep(e.request, len(value), func(t *txn) (*inode, error) {
		n, err := e.regular(h)
		if err != nil {
			return nil, err
		}
		if n.version != version {
			return nil, ErrChanged
		}
		if err := t.maySet(n, keyOrigin, value); err != nil {
			return nil, err
		}
		t.emit(&op{kind: opPunch, ino: n.ino, end: math.MaxInt64})
		t.emit(&op{kind: opSetXattr, ino: n.ino, name: keyOrigin, value: value})
		t.setFlags(n, n.flags|flagEvicted)
		return n, nil
	})
	return err
}

// Origin returns what Evict was given, or nil if the file is not evicted.
func (e Export) Origin(h vfs.Handle) ([]byte, error) { return e.hidden(h, keyOrigin) }

// SourceInUse reports whether any evicted file, with a name or only open, has
// its origin in a source, or could have again after a crash.
func (s *Store) SourceInUse(source string) bool {
	s.mu.RLock()
	used := s.sources[source] > 0
	s.mu.RUnlock()
	return used || s.Sync() != nil
}

func sourceOf(origin string) string {
	source, _, _ := strings.Cut(origin, "/")
	return source
}

func (st *state) countSource(origin string, sign int64) {
	source := sourceOf(origin)
	if st.sources[source] += sign; st.sources[source] == 0 {
		delete(st.sources, source)
	}
}

func (n *inode) origin() []byte {
	origin, _ := n.xattr(keyOrigin)
	return []byte(origin)
}

func (s *Store) readEvicted(origin, into []byte, offset int64) error {
	if len(into) == 0 {
		return nil
	}
	err := s.currentTier().ReadEvicted(origin, into, offset)
	if err == nil || errors.Is(err, vfs.ErrLater) {
		return err
	}
	return fmt.Errorf("%w: fetch evicted data: %w", syscall.EIO, err)
}

// recallFailureTTL is how long a recall's failure is kept for the writer that waits
// for it. A stock NFS client asks again after 5 s.
const recallFailureTTL = 10 * time.Second

var errRecalling = fmt.Errorf("%w: the file is being fetched from the drain", vfs.ErrLater)

// recall is one under way in the background, or one that has failed.
type recall struct {
	failure error
	failed  time.Time
}

func (r recall) stale() bool { return r.failure != nil && time.Since(r.failed) > recallFailureTTL }

// requireResident returns nil if a file's data is here. Otherwise it sees that a
// recall is under way, or reports once why one has just failed.
func (t *txn) requireResident(n *inode) error {
	if !n.isEvicted() {
		return nil
	}
	s := t.Store
	if last, known := s.recalls[n]; known && !last.stale() {
		if last.failure == nil {
			return errRecalling
		}
		delete(s.recalls, n)
		return last.failure
	}
	maps.DeleteFunc(s.recalls, func(_ *inode, r recall) bool { return r.stale() })
	s.recalls[n] = recall{}
	s.busy.Go(func() {
		e := Export{store: s, export: n.export}
		err := e.Recall(e.handle(n.ino, n.generation))
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.recalls[n] = (recall{err, time.Now()}); err == nil {
			delete(s.recalls, n)
		}
	})
	return errRecalling
}

// Recall brings an evicted file's data back. If it fails, the next one goes on
// from where it stopped.
func (e Export) Recall(h vfs.Handle) error {
	e = e.In(Request{Unstable: true})
	var buffer []byte
	var next int64 // all before it is here, or is zeros
	var last *recallStep
	for {
		step, err := inspect(e, func() (*recallStep, error) { return e.planRecall(h) })
		if err != nil {
			return err
		}
		if step == nil {
			return e.store.Sync()
		}
		if last != nil && last.continues(step) {
			step.offset = max(step.offset, next)
		}
		step.offset = max(step.offset, min(e.store.currentTier().NextEvictedData(step.origin, step.offset), step.size))
		length := min(step.size-step.offset, vfs.MaxBatchBytes, e.store.super.Layout.SizeBytes/16)
		if int64(len(buffer)) < length {
			buffer = make([]byte, length)
		}
		if err := e.store.readEvicted(step.origin, buffer[:length], step.offset); err != nil {
			return err
		}
		switch err := e.writeRecalled(step, buffer[:length]); {
		case errors.Is(err, ErrChanged):
			last = nil
		case err != nil:
			return err
		default:
			last, next = step, step.offset+length
		}
	}
}

// recallStep is an evicted file as it stood before some of its data was fetched.
type recallStep struct {
	inode      *inode
	version    uint64
	size       int64
	origin     []byte
	offset     int64
	usedBytes  int64 // falls if it is evicted again
	protection vfs.Protection
}

func (last *recallStep) continues(step *recallStep) bool {
	return step.version == last.version && step.usedBytes == last.usedBytes
}

func (e Export) planRecall(h vfs.Handle) (*recallStep, error) {
	n, err := e.regular(h)
	if err != nil || !n.isEvicted() {
		return nil, err
	}
	end, _ := n.extents.Floor(math.MaxInt64)
	return &recallStep{n, n.version, n.size, n.origin(), min(end.Key+int64(end.Value.length), n.size), n.usedBytes, n.wanted()}, nil
}

// writeRecalled writes fetched data, less its runs of zeros, and ends the eviction if
// that was the last. It changes no attribute.
func (e Export) writeRecalled(step *recallStep, data []byte) error {
	finished := step.offset+int64(len(data)) == step.size
	all, batch := vfs.NewBatch(data, step.offset), vfs.Batch{Data: data[:0]}
	for _, run := range all.Runs {
		if bytes := data[run.Offset-step.offset:][:run.Length]; !isZero(bytes) {
			batch.Runs, batch.Data = append(batch.Runs, run), append(batch.Data, bytes...)
		}
	}
	_, err := e.write(batch, step.protection, func(t *txn, w written) (*inode, error) {
		n := step.inode
		if n.dropped || !n.isEvicted() || n.version != step.version || n.usedBytes != step.usedBytes {
			return nil, ErrChanged
		}
		if err := t.mayTouch(n); err != nil {
			return nil, err
		}
		if err := t.mapRuns(n, w); err != nil {
			return nil, err
		}
		if step.usedBytes = n.usedBytes; finished {
			t.emit(&op{kind: opRemoveXattr, ino: n.ino, name: keyOrigin})
			t.setFlags(n, n.flags&^flagEvicted)
		}
		return n, nil
	})
	return err
}
