package persist

import (
	"errors"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/vfs"
)

// claimPatience is how long an impatient request waits for a claim. It may be
// holding a buffer that other clients need.
const claimPatience = 20 * time.Millisecond

// claim keeps a tree still while a change to all of it is prepared in steps.
// Its walk puts it on each inode that it reaches, so at the walk's end the whole
// tree is as the walk saw it, and one record can make the change.
//
// A change that names a claimed inode waits. Any other edit of one, such as by
// the end of a session, ends the claim, and the walk begins again.
type claim struct {
	age     uint64 // of two that meet, the lower goes on, so none deadlocks or starves
	ended   bool
	done    chan struct{}
	refusal error  // why the walk gave up for good
	cleanUp func() // may let go of the lock

	// reading is held by an owner that reads the tree without the store's lock.
	// An edit must first end the claim, which takes both.
	reading sync.Mutex
}

func (c *claim) stands() bool { return c != nil && !c.ended }

func (c *claim) end() {
	if c.stands() {
		c.reading.Lock()
		defer c.reading.Unlock()
		c.ended = true
		close(c.done)
	}
}

// release is end for the claim's owner.
func (c *claim) release() {
	if c.end(); c != nil && c.cleanUp != nil {
		cleanUp := c.cleanUp
		c.cleanUp = nil
		cleanUp()
	}
}

// contest returns a detour if n is another's to keep. c may be nil.
func (c *claim) contest(n *inode) error {
	switch other := n.claim; {
	case other == c || !other.stands():
	case c != nil && c.age < other.age:
		other.end()
	default:
		return &detour{await: other.done}
	}
	return nil
}

// detour is what a change returns, before its first emit, to be run again after
// something that lets go of the lock: work if it has that, and otherwise a wait.
type detour struct {
	work  func() error
	await <-chan struct{}
}

func (*detour) Error() string { return "the change must be run again" }

func asDetour(err error) *detour {
	d, _ := errors.AsType[*detour](err)
	return d
}

// follow takes a detour for a change that may have a claim. The caller holds the lock.
func (s *Store) follow(d *detour, r *Request, mine *claim) error {
	if d.work != nil {
		if d = asDetour(d.work()); d == nil {
			return nil
		}
	}
	mine.release()
	s.mu.Unlock()
	defer s.mu.Lock()
	var patience <-chan time.Time
	if mine == nil && (r.Session != 0 || r.Impatient) { // a claim's age is worth staying for
		patience = time.After(claimPatience)
	}
	select {
	case <-d.await:
		return nil
	case <-patience:
		return vfs.ErrLater
	}
}

// mayTouch readies n for the change under way, if there is one, or returns a
// detour if that must wait.
func (t *txn) mayTouch(n *inode) error {
	if !t.changing || n == nil {
		return nil
	}
	t.tear(n)
	return t.claim.contest(n)
}

// prepare returns nil once work has walked a tree that has not changed since.
// Until then it returns a detour, or work's refusal.
func (t *txn) prepare(work func(*walk) error) error {
	last := t.claim
	switch {
	case len(t.ending) > 0: // the files that it tears may be in the tree
		return &detour{work: func() error { t.sweep(&walk{store: t.Store}); return nil }}
	case last == nil:
		t.lastClaim++
		t.claim = &claim{age: t.lastClaim, done: make(chan struct{})}
	case last.refusal != nil || last.stands():
		return last.refusal
	default:
		t.claim = &claim{age: last.age, done: make(chan struct{})}
	}
	next := t.claim
	return &detour{work: func() error {
		last.release()
		err := work(&walk{store: t.Store, claim: next})
		if asDetour(err) == nil {
			next.refusal = err
		}
		return err
	}}
}
