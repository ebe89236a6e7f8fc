package nfsclient

import (
	"errors"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	minListingBytes, maxListingBytes = 4 << 10, 64 << 10
	usualEntryBytes                  = 192

	// A server may give out the cookies 1 and 2, which package vfs reserves.
	// They trade places with two arbitrary ones that follow this.
	standInCookies = 0x7fc3_9e37_79b9_7f40
)

// swapCookie turns the server's cookies into the caller's, and back.
func swapCookie(cookie uint64) uint64 {
	switch cookie {
	case 1, 2, standInCookies | 1, standInCookies | 2:
		return cookie ^ standInCookies
	}
	return cookie
}

// ReadDir implements vfs.FS.
func (f *FS) ReadDir(who vfs.Cred, dir vfs.Handle, cookie uint64, limit int) (vfs.DirPage, error) {
	if limit < 1 {
		return vfs.DirPage{}, syscall.EINVAL
	}
	sizeBytes := max(min(limit, maxListingBytes/usualEntryBytes)*usualEntryBytes, minListingBytes)
	args := nfs3.ReadDirArgs{Dir: dir, Cookie: swapCookie(cookie), NameBytes: uint32(sizeBytes), MaxBytes: uint32(sizeBytes)}
	for {
		result, err := f.list(who, args)
		if err != nil {
			return vfs.DirPage{}, err
		}
		if page := f.visiblePage(dir, result, limit); page.End || len(page.Entries) > 0 {
			return page, nil
		}
		if len(result.Entries) == 0 || result.Entries[len(result.Entries)-1].Cookie == args.Cookie {
			return vfs.DirPage{}, errors.New("the NFS server's listing makes no progress")
		}
		args.Cookie = result.Entries[len(result.Entries)-1].Cookie
	}
}

// list prefers READDIRPLUS, which alone tells the type of each file.
func (f *FS) list(who vfs.Cred, args nfs3.ReadDirArgs) (*nfs3.ReadDirResult, error) {
	if args.Cookie != 0 {
		args.Verifier, _ = f.verifiers.Get(args.Dir)
	}
	const slackBytes = 512 // servers differ on what MaxBytes covers
	var x exchange
	x.MaxResults = int(args.MaxBytes) + slackBytes
	args.Plus = true
	result := &nfs3.ReadDirResult{Plus: true}
	err := f.run(&x, who, nfs3.ProcReadDirPlus, &args, result)
	if errors.Is(err, syscall.EOPNOTSUPP) {
		args.Plus, result.Plus = false, false
		err = f.run(&x, who, nfs3.ProcReadDir, &args, result)
	}
	if err == nil {
		f.verifiers.Add(args.Dir, result.Verifier)
	}
	return result, err
}

func (f *FS) visiblePage(dir vfs.Handle, result *nfs3.ReadDirResult, limit int) vfs.DirPage {
	page := vfs.DirPage{End: result.EOF}
	for _, entry := range result.Entries {
		if w, err := where(dir, entry.Name, syscall.EEXIST); err != nil || f.opens.hides(w) {
			continue
		}
		if len(page.Entries) == limit {
			page.End = false
			break
		}
		page.Entries = append(page.Entries, vfs.DirEntry{Name: entry.Name, Ino: entry.Ino, Type: entry.Attr.Type(), Cookie: swapCookie(entry.Cookie)})
	}
	return page
}
