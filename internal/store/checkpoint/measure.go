package checkpoint

import (
	"context"
	"math"

	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// contents describes a tree's regular files.
type contents struct {
	files, bytes      int64
	residentBytes     map[vfs.Owner]int64 // which eviction would drop, by who is charged for them
	firstIno, lastIno uint64
}

// measure gives up where who may not go on.
func measure(fs persist.Export, who vfs.Cred, dir vfs.Handle) (total contents, err error) {
	total.firstIno, total.residentBytes = math.MaxUint64, map[vfs.Owner]int64{}
	err = walk(fs, who, dir, func(_ string, entry vfs.Entry) error {
		attr := entry.Attr
		if !isFile(attr) {
			return nil
		}
		total.files++
		total.bytes += attr.Size
		total.firstIno, total.lastIno = min(total.firstIno, attr.Ino), max(total.lastIno, attr.Ino)
		if origin, _ := fs.Origin(entry.Handle); origin == nil { // or it has just been removed
			for _, owner := range vfs.OwnersOf(attr.UID, attr.GID) {
				total.residentBytes[owner] += attr.UsedBytes / int64(max(1, attr.Nlink))
			}
		}
		return nil
	})
	return total, err
}

// contentsOf measures a checkpoint once. One that has been withdrawn has none.
func (s *Service) contentsOf(cp checkpoint) (contents, error) {
	e := withIndex(s, func(ix *index) *entry {
		if e := ix.byDir[cp.seal.Dir]; e != nil && e.seal == cp.seal {
			return e
		}
		return nil
	})
	if e == nil { // its commit has yet to return
		if e = s.refresh(cp.fs, cp.seal.Dir); e == nil {
			return contents{}, errWithdrawn
		}
	}
	e.measuring.Lock()
	defer e.measuring.Unlock()
	if e.contents != nil {
		return *e.contents, nil
	}
	total, err := measure(cp.fs, root, cp.seal.Dir)
	if err == nil {
		s.setContents(e, &total)
	}
	return total, err
}

// setContents needs e.measuring.
func (s *Service) setContents(e *entry, total *contents) {
	s.index.mu.Lock()
	defer s.index.mu.Unlock()
	s.index.updateEntry(e, func() { e.contents = total })
}

// remeasure follows the eviction of some of a checkpoint's files.
func (s *Service) remeasure(cp checkpoint) {
	if e := s.refresh(cp.fs, cp.seal.Dir); e != nil {
		e.measuring.Lock()
		defer e.measuring.Unlock()
		s.setContents(e, nil)
		s.measurer.wake(cp.seal.Dir)
	}
}

// measureAhead spares a writer that finds no room, or a reader that finds
// damage, the walk of a tree.
func (s *Service) measureAhead(_ context.Context, dir vfs.Handle) error {
	cp := withIndex(s, func(ix *index) *checkpoint {
		if e := ix.byDir[dir]; e != nil && e.contents == nil {
			return new(e.checkpoint)
		}
		return nil
	})
	if cp == nil {
		return nil
	}
	_, err := s.contentsOf(*cp)
	if err != nil && s.refresh(cp.fs, dir) == nil {
		return nil
	}
	return err
}
