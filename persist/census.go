package persist

import "github.com/crfs/crfs/internal/vfs"

// Withdrawals counts the seals that have ever been withdrawn. While it stays the
// same, every seal that the caller has seen still stands.
func (s *Store) Withdrawals() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.lastSeal - uint64(len(s.seals))
}

// Writers returns the export's files that are open for writing, and in which
// sessions. An open outside any session has the ID 0. It looks in steps, so one
// that begins or ends meanwhile may be missed.
func (e Export) Writers() map[vfs.Handle][]SessionID {
	s := e.store
	s.mu.Lock()
	defer s.mu.Unlock()
	writers := map[vfs.Handle][]SessionID{}
	w := walk{store: s}
	add := func(id SessionID, opens map[uint64]*open) {
		for _, o := range opens {
			if n := o.inode; o.access&vfs.Write != 0 && n.export == e.export {
				h := e.handle(n.ino, n.generation)
				writers[h] = append(writers[h], id)
			}
			w.pause(1)
		}
	}
	add(0, s.local.opens)
	for id, se := range s.sessions {
		add(id, se.opens)
	}
	return writers
}
