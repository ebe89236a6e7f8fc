package persist

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// SessionID names a session. It is random, and never 0.
type SessionID uint64

// Limits on a session.
const (
	maxSlots     = 1024
	maxNoteBytes = 1 << 10
)

// Session is one client's state in the store. It outlives a restart.
type Session struct {
	ID   SessionID
	Note []byte // whatever the server gave NewSession
}

type session struct {
	id      SessionID
	note    string
	slots   []slot
	opens   map[uint64]*open
	writing map[*inode]int // counts the journalled opens of each file that its loss would leave torn
	orphans []*inode       // that it had open when it ended
}

// slot remembers the last change made through it.
type slot struct {
	sequence   uint64
	ino        uint64
	generation uint32
	fileKind   uint32
	// A refusal changes nothing, so it need only outlive the copies of its
	// request that are in flight, and they do not outlive the process.
	refusedSequence uint64
	refusal         error
}

func (ses *session) cost() int64 { return valueCost("", ses.note) + int64(len(ses.slots))*tableRowCost }

// describe gives the ops that rebuild what is stored of a session, except its opens.
func (ses *session) describe(add func(*op)) {
	o := op{kind: opSession, session: ses.id, slot: uint32(len(ses.slots)), value: ses.note}
	add(&o)
	for i, sl := range ses.slots {
		if sl.sequence != 0 {
			o = op{kind: opSlot, ino: sl.ino, generation: sl.generation, fileKind: sl.fileKind, session: ses.id, slot: uint32(i), sequence: sl.sequence}
			add(&o)
		}
	}
}

func (st *state) applyToSession(o *op) error {
	ses := st.sessions[o.session]
	if o.kind == opSession {
		if ses != nil || o.session == 0 || o.slot > maxSlots || len(o.value) > maxNoteBytes {
			return errMalformed
		}
		ses = &session{id: o.session, note: o.value, slots: make([]slot, o.slot), opens: map[uint64]*open{}, writing: map[*inode]int{}}
		st.sessions[ses.id] = ses
		st.metadataBytes += ses.cost()
		return nil
	}
	if ses == nil {
		return vfs.ErrSessionLost
	}
	st.capture.preserveSession(ses)
	switch opened, n := ses.opens[o.openID], st.inodes[o.ino]; {
	case o.kind == opEndSession:
		st.endSession(ses, o.outcome)
	case o.kind == opSlot && int(o.slot) < len(ses.slots):
		ses.slots[o.slot] = slot{sequence: o.sequence, ino: o.ino, generation: o.generation, fileKind: o.fileKind}
	case o.kind == opOpen && opened == nil && n != nil && n.isRegular() && o.access&vfs.Write != 0:
		st.addOpen(&open{session: ses, id: o.openID, inode: n, access: o.access, privileged: o.privileged != 0})
	case o.kind == opClose && opened != nil:
		st.removeOpen(opened)
	default:
		return errMalformed
	}
	return nil
}

func (st *state) endSession(ses *session, outcome vfs.Outcome) {
	if outcome == vfs.Complete {
		ses.writing = nil
	}
	st.ending = append(st.ending, ses)
	st.metadataBytes -= ses.cost()
	delete(st.sessions, ses.id)
}

// session returns the one that a request belongs to.
func (s *Store) session(id SessionID) (*session, error) {
	if id == 0 {
		return &s.local, nil
	}
	if ses := s.sessions[id]; ses != nil {
		return ses, nil
	}
	return nil, vfs.ErrSessionLost
}

// slotFor returns nil for a request that names no slot.
func (s *Store) slotFor(r *Request) (*slot, error) {
	ses, err := s.session(r.Session)
	if err != nil || r.Sequence == 0 {
		return nil, err
	}
	if int(r.Slot) >= len(ses.slots) {
		return nil, fmt.Errorf("slot %d of a session that has %d: %w", r.Slot, len(ses.slots), syscall.EINVAL)
	}
	return &ses.slots[r.Slot], nil
}

// NewSession begins a session, and keeps with it a note of up to 1 KiB. It
// works on a full store.
func (s *Store) NewSession(slots int, note []byte) (SessionID, error) {
	if slots < 0 || slots > maxSlots || len(note) > maxNoteBytes {
		return 0, fmt.Errorf("a session of %d slots and a note of %d bytes passes the limit of %d and %d: %w",
			slots, len(note), maxSlots, maxNoteBytes, syscall.EINVAL)
	}
	o := op{kind: opSession, slot: uint32(slots), value: string(note)}
	_, err := s.housekeep(Request{}, 0, func(t *txn) (*inode, error) {
		if err := t.mayGrow(essential, valueCost("", o.value)+int64(slots)*tableRowCost); err != nil {
			return nil, err
		}
		for o.session == 0 || t.sessions[o.session] != nil {
			o.session = SessionID(random())
		}
		t.emit(&o)
		return nil, nil
	})
	if err != nil {
		return 0, err
	}
	return o.session, nil
}

// EndSession closes a session's opens and refuses all its later requests. If
// the outcome is vfs.Incomplete, the files that it had open for writing are
// torn. Ending a session twice changes nothing.
func (s *Store) EndSession(id SessionID, outcome vfs.Outcome) error {
	var ses *session
	_, err := s.mutate(Request{}, 0, func(t *txn) (*inode, error) {
		if ses = t.sessions[id]; ses != nil {
			t.emit(&op{kind: opEndSession, session: id, outcome: outcome})
		}
		return nil, nil
	})
	if err != nil || ses == nil {
		return err
	}
	return s.reapAll(ses.orphans)
}

// Sessions returns the live sessions, in order of ID.
func (s *Store) Sessions() []Session {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var all []Session
	for _, ses := range s.sessions {
		all = append(all, Session{ID: ses.id, Note: []byte(ses.note)})
	}
	slices.SortFunc(all, func(a, b Session) int { return cmp.Compare(a.ID, b.ID) })
	return all
}

// graceLasts is true from an Open that found sessions until EndGrace. Meanwhile a
// file outlives its last name, since a client may yet reopen it.
func (s *Store) graceLasts() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.inGrace
}

// EndGrace deletes the files that have no name and that nobody has reopened. After
// an Open that found sessions they are kept until then.
func (s *Store) EndGrace() error {
	var orphans []*inode
	s.locked(func() { s.inGrace = false })
	s.scanInodes(func(n *inode) {
		if s.isGarbage(n) {
			orphans = append(orphans, n)
		}
	}, func(bool) {}, func() {})
	return s.reapAll(orphans)
}

func (s *Store) isGarbage(n *inode) bool {
	if n.links > 0 || n.opens > 0 || n.dropped || n.isRoot() {
		return false
	}
	if n.dir != nil {
		return len(n.dir.cookies) == 0
	}
	return !s.inGrace || !n.isRegular()
}

// reap deletes an inode if nothing keeps it.
func (t *txn) reap(n *inode) {
	if t.isGarbage(n) {
		t.emit(&op{kind: opDrop, ino: n.ino})
	}
}

func (s *Store) reapAll(candidates []*inode) error {
	for batch := range slices.Chunk(candidates, defaultStepItems) {
		_, err := s.mutate(Request{}, 0, func(t *txn) (*inode, error) {
			for _, n := range batch {
				t.reap(n)
			}
			return nil, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
