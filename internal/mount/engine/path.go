package engine

import (
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/vfs"
)

const (
	maxSymlinks = 40 // as in Linux
	listingPage = 512
)

// Resolve finds a path from the root, following symbolic links. An absolute
// link starts again at the root. The caller must Forget the entry.
func (e *Engine) Resolve(who vfs.Cred, path string) (vfs.Entry, error) {
	links := 0
	return e.walk(who, e.Root(), path, &links)
}

func (e *Engine) walk(who vfs.Cred, from vfs.Handle, path string, links *int) (vfs.Entry, error) {
	if strings.HasPrefix(path, "/") {
		from = e.Root()
	}
	names := strings.FieldsFunc(path, func(r rune) bool { return r == '/' })
	if len(names) == 0 || strings.HasSuffix(path, "/") {
		names = append(names, ".")
	}
	var entry vfs.Entry
	for i, name := range names {
		next, err := e.step(who, from, name, links)
		if i > 0 {
			e.Forget(from, 1)
		}
		if err != nil {
			return vfs.Entry{}, err
		}
		entry, from = next, next.Handle
	}
	return entry, nil
}

func (e *Engine) step(who vfs.Cred, dir vfs.Handle, name string, links *int) (vfs.Entry, error) {
	entry, err := e.Lookup(who, dir, name)
	if err != nil || entry.Attr.Type() != syscall.S_IFLNK {
		return entry, err
	}
	defer e.Forget(entry.Handle, 1)
	if *links++; *links > maxSymlinks {
		return vfs.Entry{}, syscall.ELOOP
	}
	target, err := e.ReadLink(who, entry.Handle)
	if err != nil {
		return vfs.Entry{}, err
	}
	return e.walk(who, dir, target, links)
}

// List calls visit for each name in a directory, until it fails.
func (e *Engine) List(who vfs.Cred, dir vfs.Handle, visit func(vfs.DirEntry) error) error {
	for cookie := uint64(0); ; {
		page, err := e.ReadDir(who, dir, cookie, listingPage)
		if err != nil {
			return err
		}
		for _, entry := range page.Entries {
			if err := visit(entry); err != nil {
				return err
			}
			cookie = entry.Cookie
		}
		if page.End || len(page.Entries) == 0 {
			return nil
		}
	}
}

// AccessOf returns what the flags of open(2) ask to do.
func AccessOf(flags int) vfs.Access {
	switch flags & syscall.O_ACCMODE {
	case syscall.O_RDONLY:
		return vfs.Read
	case syscall.O_WRONLY:
		return vfs.Write
	}
	return vfs.Read | vfs.Write
}
