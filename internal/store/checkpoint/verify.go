package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const readBytes = 1 << 20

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

// verify reads a checkpoint through with who's rights, records the verdict and
// returns its manifest. An error means that there is no verdict.
func (s *Service) verify(ctx context.Context, cp checkpoint, who vfs.Cred, p *progress) ([]vfs.CheckedFile, error) {
	if cp.Lost {
		return []vfs.CheckedFile{{Path: ".", Problem: string(cp.Damage)}}, nil
	}
	total, _ := s.contentsOf(cp) // the walk below meets the same failure
	p.totalBytes.Store(total.bytes)
	var damaged, whole []vfs.CheckedFile
	buffer := make([]byte, readBytes)
	err := walk(cp.fs, who, cp.seal.Dir, func(path string, entry vfs.Entry) error {
		if !isFile(entry.Attr) {
			return nil
		}
		checked, before := vfs.CheckedFile{Path: path, Size: entry.Attr.Size}, p.checkedBytes.Load()
		var err error
		if checked.Sum, err = s.verifyFile(ctx, cp, who, path, entry, buffer, p); isDamage(err) {
			checked.Problem = err.Error()
			damaged = append(damaged, checked)
		} else if err != nil {
			return fmt.Errorf("%q: %w", path, err)
		} else {
			whole = append(whole, checked)
		}
		p.checkedBytes.Store(before + checked.Size)
		return nil
	})
	if err = cmp.Or(cp.checkSealed(), err); err != nil {
		return nil, err
	}
	return append(damaged, whole...), s.setDamage(cp, firstProblem(damaged))
}

// verifyFile falls back on the drained copy of a file that is damaged in the store.
func (s *Service) verifyFile(ctx context.Context, cp checkpoint, who vfs.Cred, path string, entry vfs.Entry, buffer []byte, p *progress) (uint32, error) {
	file, err := cp.fs.Stateless(who, entry.Handle, vfs.Read)
	if err != nil {
		return 0, err
	}
	origin, evicted, err := originOf(cp.fs, entry.Handle)
	if err != nil {
		return 0, err
	}
	if evicted {
		return origin.Sum, s.verifyDrained(ctx, origin, p)
	}
	var sum uint32
	if err = readThrough(ctx, file, buffer, p); err == nil {
		sum, err = file.Sum()
	}
	s.AwaitDamageMarks() // or one could overwrite the verdict
	if cp = load(cp.fs, cp.seal); isDamage(err) && s.isDrained(cp) {
		if sum, err := s.heal(ctx, cp, path, entry); err == nil {
			return sum, nil
		}
	}
	return sum, err
}

// readThrough relies on the store to check what it reads, and skips holes.
func readThrough(ctx context.Context, file persist.File, buffer []byte, p *progress) error {
	for offset := int64(0); ctx.Err() == nil; {
		start, err := file.Find(offset, unix.SEEK_DATA)
		if errors.Is(err, syscall.ENXIO) {
			return nil
		}
		if err != nil {
			return err
		}
		count, err := file.Read(buffer, start)
		if err != nil || count == 0 {
			return err
		}
		p.checkedBytes.Add(start + int64(count) - offset)
		offset = start + int64(count)
	}
	return ctx.Err()
}

func (s *Service) verifyDrained(ctx context.Context, origin drain.Origin, p *progress) error {
	if s.drain == nil {
		return vfs.Errorf(vfs.ErrDrainAway, "%v", errNoDrain)
	}
	err := s.drain.Verify(ctx, origin, func(bytes int64) { p.checkedBytes.Add(bytes) })
	if err != nil && !isDamage(err) && ctx.Err() == nil {
		return vfs.Errorf(vfs.ErrDrainAway, "it is evicted, and the drain cannot be read: %v", err)
	}
	return err
}

// heal evicts a file whose drained copy is good, so that reads go there.
func (s *Service) heal(ctx context.Context, cp checkpoint, path string, entry vfs.Entry) (uint32, error) {
	entries, err := s.drain.Manifest(ctx, cp.Copy)
	if err != nil {
		return 0, err
	}
	index := slices.IndexFunc(entries, func(e drain.Entry) bool { return string(e.Path) == path })
	if index < 0 {
		return 0, drain.ErrDamaged
	}
	origin := entries[index].Origin(cp.Copy)
	if err := s.verifyDrained(ctx, origin, &progress{}); err != nil {
		return 0, err
	}
	if err := cmp.Or(evictFile(cp, entry, origin), s.store.Sync()); err != nil {
		return 0, err
	}
	s.remeasure(cp)
	s.log.Warn("a damaged file is now read from its drained copy", "copy", cp.Copy, "file", path)
	return origin.Sum, nil
}

// truncateProblem makes a problem fit a record.
func truncateProblem(problem string) drain.Name {
	const maxProblemBytes = 1024
	return drain.Name(problem[:min(len(problem), maxProblemBytes)])
}

func (s *Service) setDamage(cp checkpoint, problem string) error {
	var was drain.Name
	err := s.update(&cp, func(r *record) { was, r.Damage = r.Damage, truncateProblem(problem) })
	if err != nil || (was == "") == (problem == "") {
		return err
	}
	if at, _ := cp.fs.Path(cp.seal.Dir); problem != "" {
		s.log.Error("a checkpoint is damaged", "export", cp.fs.Name(), "path", at, "problem", problem)
	} else {
		s.knownDamage.Purge()
	}
	return nil
}

// Damaged implements persist.Tier.
func (s *Service) Damaged(file vfs.Handle) {
	if known, _ := s.knownDamage.ContainsOrAdd(file, struct{}{}); !known {
		s.markInBackground(func() error { return s.markHolders(file) })
	}
}

// markInBackground keeps a mark's calls to the store out of the read that found the damage.
func (s *Service) markInBackground(mark func() error) {
	s.marking.RLock()
	go func() {
		defer s.marking.RUnlock()
		if err := mark(); err != nil && !isGone(err) {
			s.log.Error("cannot mark a damaged checkpoint", "error", err)
		}
	}()
}

// AwaitDamageMarks returns once the damage that reads have met is recorded. Call it before
// passing on a read's failure, so the job that fails on a checkpoint is not offered it again.
func (s *Service) AwaitDamageMarks() {
	s.marking.Lock()
	defer s.marking.Unlock()
}

// markHolders marks the checkpoints that hold a damaged file.
func (s *Service) markHolders(file vfs.Handle) (failure error) {
	fs, _ := s.store.ExportOf(file) // the store made the handle, and drops no export
	attr, err := fs.GetAttr(root, file)
	if err != nil {
		return err
	}
	// A checkpoint's files were made together, so their numbers rule out most.
	mayHold := func(e *entry) bool {
		return e.exportIndex.name == fs.Name() && !e.Evicted && (e.contents == nil || e.contents.firstIno <= attr.Ino && attr.Ino <= e.contents.lastIno)
	}
	for _, cp := range s.matching(mayHold) {
		err := walk(cp.fs, root, cp.seal.Dir, func(path string, entry vfs.Entry) error {
			if entry.Handle != file {
				return nil
			}
			if err := s.setDamage(cp, fmt.Sprintf("%q: a read of it failed", path)); err != nil {
				return err
			}
			if s.isDrained(cp) {
				s.startVerification(cp, root) // which may heal it
			}
			return nil
		})
		if !isGone(err) {
			failure = errors.Join(failure, err)
		}
	}
	return failure
}
