package engine

import (
	"sync/atomic"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

// buffered is what a file's chunks will do to its attributes when they land.
// It must be noted before the source is asked: a chunk that lands meanwhile is
// then counted by one side or both, never by neither.
type buffered struct {
	end, bytes int64
	at         vfs.Time
}

func (n *inode) buffered() buffered {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.bufferedLocked()
}

func (n *inode) bufferedLocked() (b buffered) {
	for _, c := range n.chunks {
		b = buffered{max(b.end, c.bounds.end), b.bytes + int64(len(c.data)), max(b.at, c.written)}
	}
	return b
}

func (e *Engine) buffered(h vfs.Handle) buffered {
	if n := e.find(h); n != nil {
		return n.buffered()
	}
	return buffered{}
}

func (b buffered) addTo(attr vfs.Attr) vfs.Attr {
	if b.bytes == 0 {
		return attr
	}
	attr.Size = max(attr.Size, b.end)
	// Archivers take a file without blocks for one big hole.
	attr.UsedBytes = max(attr.UsedBytes, min(attr.UsedBytes+b.bytes, attr.Size))
	attr.Ctime = max(attr.Ctime, b.at)
	attr.Mtime = attr.Ctime
	attr.Version += uint64(b.bytes)
	return attr
}

func privileged(attr vfs.Attr) bool {
	const setGroup = syscall.S_ISGID | syscall.S_IXGRP
	return attr.Mode&syscall.S_ISUID != 0 || attr.Mode&setGroup == setGroup
}

// completionClock tells whether a chunk of some file may have landed since a given
// moment, even if the file has been closed. Files share its slots, so it errs
// towards yes.
type completionClock struct {
	now  atomic.Uint64
	last [1024]atomic.Uint64
}

func (c *completionClock) tick(ino uint64) { raise(&c.last[ino%uint64(len(c.last))], c.now.Add(1)) }

func (c *completionClock) completedSince(ino, moment uint64) bool {
	return c.last[ino%uint64(len(c.last))].Load() > moment
}

// GetAttr returns a file's attributes, as if every write had landed.
func (e *Engine) GetAttr(who vfs.Cred, h vfs.Handle) (vfs.Attr, error) {
	buffered := e.buffered(h)
	attr, err := e.source.GetAttr(who, h)
	if err != nil {
		return vfs.Attr{}, err
	}
	return buffered.addTo(attr), nil
}

// Lookup finds one name. Its attributes are as if every write had landed.
func (e *Engine) Lookup(who vfs.Cred, dir vfs.Handle, name string) (vfs.Entry, error) {
	for {
		asked := e.completions.now.Load()
		entry, err := e.source.Lookup(who, dir, name)
		if err != nil || entry.Attr.Type() != syscall.S_IFREG {
			return entry, err
		}
		// The file was unknown until now, so its chunks are noted too late.
		entry.Attr = e.buffered(entry.Handle).addTo(entry.Attr)
		if !e.completions.completedSince(entry.Attr.Ino, asked) {
			return entry, nil
		}
		if entry.Attr, err = e.GetAttr(who, entry.Handle); err == nil {
			return entry, nil
		}
		e.Forget(entry.Handle, 1)
		if vfs.Errno(err) != syscall.ESTALE {
			return vfs.Entry{}, err
		}
	}
}

// ReadDirPlus is ReadDir, and also finds the files that it cheaply can. Those
// need no Forget.
func (e *Engine) ReadDirPlus(who vfs.Cred, dir vfs.Handle, cookie uint64, limit int) (vfs.DirPage, error) {
	source, able := e.source.(vfs.PlusLister)
	if !able {
		return e.ReadDir(who, dir, cookie, limit)
	}
	asked := e.completions.now.Load()
	page, err := source.ReadDirPlus(who, dir, cookie, limit)
	for i, entry := range page.Found {
		if e.buffered(entry.Handle).bytes > 0 || e.completions.completedSince(entry.Attr.Ino, asked) {
			page.Found[i] = vfs.Entry{}
		}
	}
	return page, err
}

// SetAttr changes attributes after every earlier write, so that a time once set
// stays set.
func (e *Engine) SetAttr(who vfs.Cred, h vfs.Handle, change vfs.Change) (vfs.Attr, error) {
	n := e.acquire(h)
	defer n.release()
	n.mu.Lock()
	defer n.mu.Unlock()
	attr, err := n.runExclusive(func() (vfs.Attr, error) { return e.source.SetAttr(who, h, change) })
	if err == nil && change.Fields&vfs.SetSize != 0 && change.Size == 0 {
		n.forgetLostWrites()
	}
	return attr, err
}
