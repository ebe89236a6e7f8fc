package daemon

import (
	"context"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	scrubBytes   = 1 << 20
	scrubEntries = 512
)

// scrub reads every file that has a name, for the store repairs what it reads.
// It goes on past any failure: a file may go away meanwhile, and the store
// itself reports damage that it cannot repair.
func scrub(ctx context.Context, store *persist.Store) {
	buffer := make([]byte, scrubBytes)
	for _, name := range store.Info().Exports {
		if fs, err := store.Export(name); err == nil {
			for dirs := []vfs.Handle{fs.Root()}; len(dirs) > 0; {
				dirs = append(dirs[1:], scrubDir(ctx, fs, dirs[0], buffer)...)
			}
		}
	}
}

// scrubDir returns the subdirectories, for a tree may be too deep to recurse into.
func scrubDir(ctx context.Context, fs persist.Export, dir vfs.Handle, buffer []byte) (subdirs []vfs.Handle) {
	for cookie := uint64(0); ctx.Err() == nil; {
		page, err := fs.ReadDir(vfs.Cred{}, dir, cookie, scrubEntries)
		for _, listed := range page.Entries {
			cookie = listed.Cookie
			switch entry, err := fs.Lookup(vfs.Cred{}, dir, listed.Name); {
			case err != nil:
			case entry.Attr.Type() == syscall.S_IFDIR:
				subdirs = append(subdirs, entry.Handle)
			case entry.Attr.Type() == syscall.S_IFREG:
				scrubFile(ctx, fs, entry, buffer)
			}
		}
		if err != nil || page.End {
			break
		}
	}
	return subdirs
}

func scrubFile(ctx context.Context, fs persist.Export, entry vfs.Entry, buffer []byte) {
	file, err := fs.Stateless(vfs.Cred{}, entry.Handle, vfs.Read)
	if err != nil {
		return
	}
	for offset := int64(0); offset < entry.Attr.Size && ctx.Err() == nil; offset += int64(len(buffer)) {
		if origin, err := fs.Origin(entry.Handle); err != nil || origin != nil {
			return // its data is in the drain
		}
		if offset, err = file.Find(offset, unix.SEEK_DATA); err != nil {
			return
		}
		_, _ = file.Read(buffer, offset)
	}
}
