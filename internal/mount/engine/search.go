package engine

import (
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// search looks through a tree for given files.
type search struct {
	engine     *Engine
	inos       map[uint64]bool // a hint: a new file may have an old one's number
	wanted     map[vfs.Handle]func(name string) error
	identities []vfs.Cred   // the caller, and then the writers
	check      func() error // may end the search
}

func (e *Engine) newSearch(who vfs.Cred) *search {
	return &search{
		engine: e, inos: map[uint64]bool{}, wanted: map[vfs.Handle]func(string) error{},
		identities: []vfs.Cred{who}, check: func() error { return nil },
	}
}

// add has found called if the file turns up.
func (s *search) add(h vfs.Handle, ino uint64, writer vfs.Cred, found func(name string) error) {
	s.inos[ino], s.wanted[h] = true, found
	if !slices.ContainsFunc(s.identities, func(c vfs.Cred) bool { return c.UID == writer.UID }) {
		s.identities = append(s.identities, writer)
	}
}

// asAnyone makes a call as the first identity who is allowed to.
func (s *search) asAnyone(call func(who vfs.Cred) error) (err error) {
	for _, who := range s.identities {
		if err = call(who); vfs.Errno(err) != syscall.EACCES {
			break
		}
	}
	return err
}

// beneath fails if it cannot see all that lies under dir.
func (s *search) beneath(dir vfs.Handle) error {
	if len(s.wanted) == 0 {
		return nil
	}
	var candidates []string
	err := s.asAnyone(func(who vfs.Cred) error {
		return s.engine.List(who, dir, func(listed vfs.DirEntry) error {
			if s.inos[listed.Ino] || listed.Type == syscall.S_IFDIR || listed.Type == 0 {
				candidates = append(candidates, listed.Name)
			}
			return s.check()
		})
	})
	for i := 0; err == nil && i < len(candidates) && len(s.wanted) > 0; i++ {
		err = s.examine(dir, candidates[i])
	}
	return err
}

func (s *search) examine(dir vfs.Handle, name string) error {
	var entry vfs.Entry
	err := s.asAnyone(func(who vfs.Cred) (err error) {
		entry, err = s.engine.source.Lookup(who, dir, name)
		return err
	})
	if vfs.Errno(err) == syscall.ENOENT {
		return nil
	} else if err != nil {
		return err
	}
	defer s.engine.Forget(entry.Handle, 1)
	if found := s.wanted[entry.Handle]; found != nil {
		delete(s.wanted, entry.Handle)
		return found(name)
	}
	if err := s.check(); err != nil || entry.Attr.Type() != syscall.S_IFDIR {
		return err
	}
	return s.beneath(entry.Handle)
}
