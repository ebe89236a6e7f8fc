package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	readBytes = 1 << 20
	// These bound the part of a file that is mapped at once.
	mapBytes, mapRanges = 64 << 20, 16 << 10
)

type progress struct{ checkedBytes, totalBytes atomic.Int64 }

func isDamage(err error) bool {
	return errors.Is(err, vfs.ErrChecksum) || errors.Is(err, persist.ErrDamaged) || errors.Is(err, drain.ErrDamaged)
}

// firstProblem relies on a manifest's damaged files coming first.
func firstProblem(files []vfs.CheckedFile) string {
	if len(files) == 0 || files[0].Problem == "" {
		return ""
	}
	return fmt.Sprintf("%q: %s", files[0].Path, files[0].Problem)
}

// verifier is one reading of a checkpoint.
type verifier struct {
	*Service
	*progress
	cp     checkpoint
	who    vfs.Cred
	began  time.Time
	helped *drain.Drain
	parts  chan struct{} // a semaphore for those that data servers are checking
	here   chan []byte   // the one buffer for what is read here
}

// verify reads a checkpoint through with who's rights, records the verdict and
// returns its manifest. An error means that there is no verdict.
func (s *Service) verify(ctx context.Context, cp checkpoint, who vfs.Cred, p *progress) ([]vfs.CheckedFile, error) {
	if cp.Lost {
		return []vfs.CheckedFile{{Path: ".", Problem: string(cp.Damage)}}, nil
	}
	total, _ := s.contentsOf(cp) // the walk below meets the same failure
	p.totalBytes.Store(total.bytes)
	width := 1 + 2*drain.Lanes*s.movers.Count()
	v := &verifier{
		Service: s, progress: p, cp: cp, who: who, began: time.Now(), helped: s.helpedDrain(cp.fs),
		parts: make(chan struct{}, width), here: make(chan []byte, 1),
	}
	v.here <- make([]byte, readBytes)
	files, err := v.checkAll(ctx, width)
	if errors.Is(err, vfs.ErrLater) { // which would have the caller ask this same verification again
		err = vfs.Errorf(syscall.EHOSTUNREACH, "%v", err)
	}
	if err = cmp.Or(cp.checkSealed(), err); err != nil {
		return nil, err
	}
	return files, s.setDamage(cp, firstProblem(files))
}

// checkAll returns the damaged files first.
func (v *verifier) checkAll(ctx context.Context, parallel int) ([]vfs.CheckedFile, error) {
	var all []*vfs.CheckedFile
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	err := walk(v.cp.fs, v.who, v.cp.seal.Dir, func(path string, entry vfs.Entry) error {
		if !isFile(entry.Attr) {
			return groupCtx.Err()
		}
		checked := &vfs.CheckedFile{Path: path, Size: entry.Attr.Size}
		all = append(all, checked)
		group.Go(func() (err error) {
			var counted atomic.Int64
			count := func(bytes int64) { counted.Add(bytes); v.checkedBytes.Add(bytes) }
			if checked.Sum, err = v.checkFile(groupCtx, entry, count); isDamage(err) {
				checked.Problem = err.Error()
			} else if err != nil {
				return fmt.Errorf("%q: %w", path, err)
			}
			count(checked.Size - counted.Load())
			return nil
		})
		return groupCtx.Err()
	})
	var damaged, whole []vfs.CheckedFile
	err = cmp.Or(group.Wait(), err)
	for _, checked := range all {
		if checked.Problem != "" {
			damaged = append(damaged, *checked)
		} else {
			whole = append(whole, *checked)
		}
	}
	return append(damaged, whole...), err
}

// checkFile sees what a reader would, so the drained copy makes up for what the store lacks.
func (v *verifier) checkFile(ctx context.Context, entry vfs.Entry, count func(int64)) (uint32, error) {
	file, err := v.cp.fs.Stateless(v.who, entry.Handle, vfs.Read)
	if err != nil {
		return 0, err
	}
	origin, evicted, err := originOf(v.cp.fs, entry.Handle)
	if err != nil {
		return 0, err
	}
	if evicted {
		return origin.Sum, verifyDrained(ctx, v.helped, origin, count)
	}
	var sum uint32
	if err = v.readThrough(ctx, file, count); err == nil {
		err = outlastAbsence(ctx, v.began, func() (err error) {
			sum, err = file.Sum()
			return err
		})
	}
	v.AwaitDamageMarks() // or one could overwrite the verdict
	return sum, err
}

// readThrough has each part of a file read where it lies, and skips holes. It
// relies on the stores to check what they read.
func (v *verifier) readThrough(ctx context.Context, file persist.File, count func(int64)) error {
	group, groupCtx := errgroup.WithContext(ctx)
	var err error
	for offset := int64(0); err == nil && groupCtx.Err() == nil; {
		var m persist.Mapping
		if offset, err = file.Find(offset, unix.SEEK_DATA); err == nil {
			m, err = file.Map(offset, mapBytes, mapRanges)
		}
		for _, part := range m.Parts {
			v.parts <- struct{}{}
			group.Go(func() error {
				defer func() { <-v.parts }()
				defer count(int64(part.Length()))
				return outlastAbsence(groupCtx, v.began, func() error { return v.readPart(groupCtx, file, part) })
			})
		}
		offset = m.End
	}
	if errors.Is(err, syscall.ENXIO) {
		err = nil
	}
	return cmp.Or(group.Wait(), err, ctx.Err())
}

func (v *verifier) readPart(ctx context.Context, file persist.File, part vfs.Part) error {
	if len(part.Copies) > 0 && v.movers.Check(ctx, part) {
		return nil
	}
	buffer := <-v.here
	defer func() { v.here <- buffer }()
	for _, r := range part.Ranges {
		for done := 0; done < r.Length; done += len(buffer) {
			if err := ctx.Err(); err != nil {
				return err
			}
			if _, err := file.Read(buffer[:min(len(buffer), r.Length-done)], r.Offset+int64(done)); err != nil {
				return err
			}
		}
	}
	return nil
}

func verifyDrained(ctx context.Context, d *drain.Drain, origin drain.Origin, count func(int64)) error {
	if d == nil {
		return vfs.Errorf(vfs.ErrDrainAway, "%v", errNoDrain)
	}
	err := d.Verify(ctx, origin, count)
	if err != nil && !isDamage(err) && ctx.Err() == nil {
		return vfs.Errorf(vfs.ErrDrainAway, "it is evicted, and the drain cannot be read: %v", err)
	}
	return err
}
