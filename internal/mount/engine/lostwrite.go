package engine

import (
	"fmt"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/crfs/crfs/internal/vfs"
)

// maxLostWrites bounds how many torn files are remembered after their last close.
const maxLostWrites = 16384

// lostWrite records that a file lacks bytes that were written to it. Its zero value
// is a whole file.
type lostWrite struct {
	cause  error
	handle vfs.Handle
	ino    uint64
	writer vfs.Cred
	path   string // when it was found
}

func (f *File) lostWrite() lostWrite {
	return lostWrite{f.failure, f.inode.handle, f.inode.ino, f.who, f.inode.path()}
}

// lostWriteOfOpens returns the lost write that an open writer knows of.
func (n *inode) lostWriteOfOpens() lostWrite {
	for _, f := range n.opens {
		if f.torn {
			return f.lostWrite()
		}
	}
	return lostWrite{}
}

// forgetLostWrites forgets a lost write in a file that has just been emptied.
func (n *inode) forgetLostWrites() {
	for _, f := range n.opens {
		f.torn, f.killed = false, false
	}
	n.engine.lostWrites.remove(n.handle)
}

// lostWriteTable holds the lost writes that past writers left behind.
//
// A source may give a file a new handle once the old one is forgotten, and the
// file would then pass for whole. So each lost write keeps the first reference that is
// given back.
type lostWriteTable struct {
	mu     sync.Mutex
	recent *simplelru.LRU[vfs.Handle, *pastLostWrite]
}

type pastLostWrite struct {
	lostWrite
	keepsReference bool
}

func newLostWriteTable(source vfs.FS) (*lostWriteTable, error) {
	recent, err := simplelru.NewLRU(maxLostWrites, func(h vfs.Handle, gone *pastLostWrite) {
		if gone.keepsReference {
			source.Forget(h, 1)
		}
	})
	return &lostWriteTable{recent: recent}, err
}

func (t *lostWriteTable) add(latest lostWrite) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if known, ok := t.recent.Get(latest.handle); ok {
		known.lostWrite = latest
	} else {
		t.recent.Add(latest.handle, &pastLostWrite{lostWrite: latest})
	}
}

func (t *lostWriteTable) remove(h vfs.Handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.recent.Remove(h)
}

func (t *lostWriteTable) empty() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.recent.Len() == 0
}

// causeOf returns why a file is torn, or nil.
func (t *lostWriteTable) causeOf(h vfs.Handle) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if known, ok := t.recent.Peek(h); ok {
		return known.cause
	}
	return nil
}

func (t *lostWriteTable) all() (lostWrites []lostWrite) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, known := range t.recent.Values() {
		lostWrites = append(lostWrites, known.lostWrite)
	}
	return lostWrites
}

// keepReference reports whether the table takes over a reference to h.
func (t *lostWriteTable) keepReference(h vfs.Handle) bool {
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
	if references > 0 && e.lostWrites.keepReference(h) {
		references--
	}
	e.source.Forget(h, references)
}

// NameBy has errors call the file by what name returns, which must not call the engine.
func (f *File) NameBy(name func() string) {
	f.inode.mu.Lock()
	defer f.inode.mu.Unlock()
	f.inode.name = name
}

// path needs the inode's lock.
func (n *inode) path() string {
	if n.name == nil {
		return fmt.Sprint("inode ", n.ino)
	}
	return n.name()
}
