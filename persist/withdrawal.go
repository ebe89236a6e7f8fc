package persist

import "strconv"

// withdrawalNotes is what NoteWithdrawals was given.
type withdrawalNotes struct {
	key    string
	keyFor func(name string, note []byte) string
}

// NoteWithdrawals has the record that withdraws a seal also leave a note on the export's
// root, so that no crash hides it. The note is the time, in decimal nanoseconds. keyFor
// makes its key, or "" for no note, from the directory's name and its own note of the
// given key. It runs under the store's lock. Nil ends this.
func (s *Store) NoteWithdrawals(key string, keyFor func(name string, note []byte) string) {
	s.locked(func() { s.withdrawalNotes = withdrawalNotes{keyNote + key, keyFor} })
}

// unsealTree withdraws a directory's seal, and reports whether it had one.
func (t *txn) unsealTree(dir *inode) bool {
	if _, sealed := t.seals[dir]; !sealed {
		return false
	}
	t.emit(&op{kind: opUnseal, ino: dir.ino})
	if note, has := dir.xattr(t.withdrawalNotes.key); has && t.withdrawalNotes.keyFor != nil {
		if key := t.withdrawalNotes.keyFor(dir.dir.name, []byte(note)); key != "" {
			t.emit(&op{kind: opSetXattr, ino: dir.export.rootIno, name: keyNote + key, value: strconv.FormatInt(int64(t.now), 10)})
		}
	}
	return true
}
