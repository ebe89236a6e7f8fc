package engine

import (
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/crfs/crfs/internal/vfs"
)

// maxTears bounds how many torn files are remembered after their last close.
const maxTears = 16384

// tear records that a file lacks bytes that were written to it. Its zero value
// is a whole file.
type tear struct {
	cause  error
	handle vfs.Handle
	ino    uint64
	writer vfs.Cred
}

func (f *File) tear() tear { return tear{f.failure, f.inode.handle, f.inode.ino, f.who} }

// openTear returns the tear that an open writer knows of.
func (n *inode) openTear() tear {
	for _, f := range n.opens {
		if f.torn {
			return f.tear()
		}
	}
	return tear{}
}

// mend forgets a tear in a file that has just been emptied.
func (n *inode) mend() {
	for _, f := range n.opens {
		f.torn, f.killed = false, false
	}
	n.engine.tears.remove(n.handle)
}

// tearTable holds the tears that past writers left behind.
//
// A source may give a file a new handle once the old one is forgotten, and the
// file would then pass for whole. So each tear keeps the first reference that is
// given back.
type tearTable struct {
	mu     sync.Mutex
	recent *simplelru.LRU[vfs.Handle, *closedTear]
}

type closedTear struct {
	tear
	keepsReference bool
}

func newTearTable(source vfs.FS) (*tearTable, error) {
	recent, err := simplelru.NewLRU(maxTears, func(h vfs.Handle, gone *closedTear) {
		if gone.keepsReference {
			source.Forget(h, 1)
		}
	})
	return &tearTable{recent: recent}, err
}

func (t *tearTable) add(latest tear) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if known, ok := t.recent.Get(latest.handle); ok {
		known.tear = latest
	} else {
		t.recent.Add(latest.handle, &closedTear{tear: latest})
	}
}

func (t *tearTable) remove(h vfs.Handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.recent.Remove(h)
}

func (t *tearTable) empty() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.recent.Len() == 0
}

// causeOf returns why a file is torn, or nil.
func (t *tearTable) causeOf(h vfs.Handle) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if known, ok := t.recent.Peek(h); ok {
		return known.cause
	}
	return nil
}

func (t *tearTable) all() (tears []tear) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, known := range t.recent.Values() {
		tears = append(tears, known.tear)
	}
	return tears
}

// keepReference reports whether the table takes over a reference to h.
func (t *tearTable) keepReference(h vfs.Handle) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	known, ok := t.recent.Peek(h)
	if !ok || known.keepsReference {
		return false
	}
	known.keepsReference = true
	return true
}

// Forget gives back references. Whoever opens a file holds one until after Close.
func (e *Engine) Forget(h vfs.Handle, references uint64) {
	if references > 0 && e.tears.keepReference(h) {
		references--
	}
	e.source.Forget(h, references)
}
