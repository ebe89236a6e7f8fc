package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Below one part in lowWater free, eviction starts before any writer waits.
const lowWater = 4

// evictAll is the evictor's pass.
func (s *Service) evictAll(ctx context.Context, _ vfs.Handle) (err error) {
	suspect := s.suspect
	s.suspect = nil
	for tried := map[uint64]bool{}; ctx.Err() == nil; {
		cp := s.nextVictim(tried)
		if cp == nil {
			break
		}
		tried[cp.seal.Sequence] = true
		if failure := s.evict(ctx, *cp); failure != nil && cp.checkSealed() == nil {
			if s.suspect, err = cp, failure; s.checkPresence(ctx, *cp) != nil {
				break // and so would all the others
			}
		}
	}
	// That no room is wanted for now does not show that the last failure has passed.
	if err == nil && suspect != nil {
		if err = s.checkAgain(ctx, *suspect); err != nil {
			s.suspect = suspect
		}
	}
	if err != nil {
		return fmt.Errorf("drain %s: %w", s.drain, err)
	}
	return nil
}

func (s *Service) checkPresence(ctx context.Context, cp checkpoint) error {
	return s.expectMark(ctx, s.adoptionOf(cp.fs).Mark)
}

func (s *Service) checkAgain(ctx context.Context, suspect checkpoint) error {
	cp, _ := find(suspect.fs, suspect.seal.Dir)
	if cp.seal != suspect.seal || cp.Evicted || !s.isDrained(cp) {
		return s.checkPresence(ctx, suspect)
	}
	_, err := s.confirm(ctx, cp)
	return err
}

// nextVictim returns the oldest superseded checkpoint where room is short. A
// parent's newest is the one that a restart reads, so it goes only if a writer
// is waiting, and no superseded one is on its way to the drain.
func (s *Service) nextVictim(tried map[uint64]bool) *checkpoint {
	var short, wanted []*exportIndex
	for _, ex := range s.exports {
		if s.pressure.wants(ex.name) {
			short, wanted = append(short, ex), append(wanted, ex)
		} else if runsLow(ex.fs) {
			short = append(short, ex)
		}
	}
	oldest := func(exports []*exportIndex, of func(*exportIndex) oldestFirst) (found *entry) {
		for _, ex := range exports {
			list := of(ex)
			if i := slices.IndexFunc(list, func(e *entry) bool { return !tried[e.seal.Sequence] }); i >= 0 && (found == nil || list[i].rank < found.rank) {
				found = list[i]
			}
		}
		return found
	}
	coming := func(ex *exportIndex) bool { return ex.supersededDraining > 0 && s.drainStatus.Load().unready == nil }
	return withIndex(s, func(ix *index) *checkpoint {
		for {
			e := oldest(short, func(ex *exportIndex) oldestFirst { return ex.superseded })
			if e == nil && !slices.ContainsFunc(wanted, coming) {
				e = oldest(wanted, func(ex *exportIndex) oldestFirst { return ex.newest })
			}
			if e == nil {
				return nil
			}
			// It is not superseded by one that has been removed.
			if newest := ix.byParent[e.parent].newest; !s.dropped(e) && (newest == nil || !s.dropped(newest)) {
				return new(e.checkpoint)
			}
		}
	})
}

func runsLow(fs persist.Export) bool {
	usage, err := fs.StatFS(root)
	return err == nil && usage.FreeBytes < usage.TotalBytes/lowWater
}

// confirm returns the entries of a checkpoint's copy if that is still whole. If
// it is not, it returns none, and has the copy written again.
func (s *Service) confirm(ctx context.Context, cp checkpoint) ([]drain.Entry, error) {
	entries, err := s.helpedDrain(cp.fs).Confirm(ctx, cp.Copy, s.parallel)
	if errors.Is(err, drain.ErrNoCopy) || errors.Is(err, drain.ErrDamaged) {
		s.log.Warn("a drained copy is not whole and will be written again", "copy", s.drain.FilesOf(cp.Copy), "error", err)
		return nil, s.update(&cp, func(r *record) { r.DrainedTo = "" })
	}
	return entries, err
}

// evict drops a checkpoint's data, once it has seen that the copy is still whole.
func (s *Service) evict(ctx context.Context, cp checkpoint) error {
	entries, err := s.confirm(ctx, cp)
	if entries == nil {
		return err
	}
	before, err := s.contentsOf(cp)
	if err != nil {
		return err
	}
	if err = cmp.Or(evictFiles(cp, entries, true), s.store.Sync()); err != nil {
		s.remeasure(cp)
		return err
	}
	s.counters.evicted.Add(1)
	defer s.pressure.relieve(cp.fs.Name(), before.residentBytes)
	return s.update(&cp, func(r *record) { r.Evicted = true })
}

// evictFiles has a checkpoint's evicted files, and if asked its resident ones,
// read from its own copy. It is not yet durable.
func evictFiles(cp checkpoint, copied []drain.Entry, resident bool) error {
	entries := byPath(copied)
	return walk(cp.fs, root, cp.seal.Dir, func(path string, file vfs.Entry) error {
		if !isFile(file.Attr) || file.Attr.Size == 0 {
			return nil
		}
		if _, evicted, err := originOf(cp.fs, file.Handle); err != nil || !evicted && !resident {
			return err
		}
		return evictFile(cp, file, entries[drain.Name(path)].Origin(cp.Copy))
	})
}

func byPath(entries []drain.Entry) map[drain.Name]drain.Entry {
	found := make(map[drain.Name]drain.Entry, len(entries))
	for _, entry := range entries {
		found[entry.Path] = entry
	}
	return found
}

// evictFile is not yet durable. The seal shows that the copy is of the version
// in file, and the store that the file is still that version. A restored file
// that still reads from an older copy is moved to this one.
func evictFile(cp checkpoint, file vfs.Entry, origin drain.Origin) error {
	if current, _, err := originOf(cp.fs, file.Handle); current.Copy == origin.Copy || err != nil {
		return err
	}
	if err := cp.checkSealed(); err != nil {
		return err
	}
	if origin.Size != file.Attr.Size {
		return fmt.Errorf("%s is not the copy of this file: %w", origin.Key, drain.ErrDamaged)
	}
	return unstable(cp.fs).Evict(file.Handle, file.Attr.Version, origin.Encode())
}

func originOf(fs persist.Export, h vfs.Handle) (origin drain.Origin, evicted bool, err error) {
	stored, err := fs.Origin(h)
	if err != nil || stored == nil {
		return origin, false, err
	}
	origin, err = drain.DecodeOrigin(stored)
	return origin, true, err
}
