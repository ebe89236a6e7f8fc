package nfsclient

import (
	"errors"
	"math/rand/v2"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
)

const permBits = 0o7777

// where checks a name, since servers differ on bad ones and some would follow a
// slash. onDots is the error for "." and "..", or nil to allow them.
func where(dir vfs.Handle, name string, onDots error) (nfs3.Where, error) {
	w := nfs3.Where{Dir: dir, Name: name}
	switch {
	case name == "" || strings.ContainsAny(name, "/\x00"):
		return w, syscall.EINVAL
	case len(name) > vfs.MaxName:
		return w, syscall.ENAMETOOLONG
	case vfs.IsDots(name) && onDots != nil:
		return w, onDots
	}
	return w, checkHandle(dir)
}

// Lookup implements vfs.FS.
func (f *FS) Lookup(who vfs.Cred, dir vfs.Handle, name string) (vfs.Entry, error) {
	if dir == f.Root() && name == ".." {
		name = "." // the server may export the parent too
	}
	w, err := where(dir, name, nil)
	if err != nil {
		return vfs.Entry{}, err
	}
	return f.lookup(who, w)
}

func (f *FS) lookup(who vfs.Cred, w nfs3.Where) (vfs.Entry, error) {
	var result nfs3.LookupResult
	if err := f.call(who, nfs3.ProcLookup, &w, &result); err != nil {
		return vfs.Entry{}, err
	}
	return f.entry(who, result.Handle, result.Attr)
}

func (f *FS) entry(who vfs.Cred, h vfs.Handle, came nfs3.PostOp) (vfs.Entry, error) {
	attr, err := f.attr(who, h, came)
	return vfs.Entry{Handle: h, Attr: attr}, err
}

// ReadLink implements vfs.FS.
func (f *FS) ReadLink(who vfs.Cred, h vfs.Handle) (string, error) {
	var x exchange
	x.Into, x.PayloadAt = make([]byte, vfs.MaxLinkTarget+1), nfs3.ReadLinkPayloadAt
	err := f.run(&x, who, nfs3.ProcReadLink, &nfs3.HandleArgs{Handle: h}, new(nfs3.ReadLinkResult))
	return string(x.Into[:x.payloadBytes]), err
}

// Make implements vfs.FS.
func (f *FS) Make(who vfs.Cred, dir vfs.Handle, name string, spec vfs.Spec) (vfs.Entry, error) {
	w, err := where(dir, name, syscall.EEXIST)
	if err != nil {
		return vfs.Entry{}, err
	}
	var x exchange
	var procedure uint32
	var args nfs3.Args
	first := vfs.Change{Fields: vfs.SetMode, Mode: spec.Mode & permBits}
	switch kind := spec.Mode & syscall.S_IFMT; kind {
	case syscall.S_IFREG:
		return f.makeRegular(who, w, first)
	case syscall.S_IFDIR:
		procedure, args = nfs3.ProcMkdir, &nfs3.MkdirArgs{Where: w, Change: first}
	case syscall.S_IFLNK:
		if err := vfs.CheckLinkTarget(spec.Target); err != nil {
			return vfs.Entry{}, err
		}
		x.Payload = []byte(spec.Target)
		procedure, args = nfs3.ProcSymlink, &nfs3.SymlinkArgs{Where: w, Change: first, Length: uint32(len(x.Payload))}
	case syscall.S_IFBLK, syscall.S_IFCHR, syscall.S_IFIFO, syscall.S_IFSOCK:
		procedure, args = nfs3.ProcMknod, &nfs3.MknodArgs{Where: w, Type: kind, Change: first, Major: spec.Major, Minor: spec.Minor}
	default:
		return vfs.Entry{}, syscall.EINVAL
	}
	return f.add(&x, who, w, spec, procedure, args)
}

// add runs a procedure that makes the file that spec describes. If the call was
// sent twice and finds such a file there, the first copy is taken to have made it.
func (f *FS) add(x *exchange, who vfs.Cred, w nfs3.Where, spec vfs.Spec, procedure uint32, args nfs3.Args) (vfs.Entry, error) {
	var result nfs3.MakeResult
	err := f.run(x, who, procedure, args, &result)
	if x.resent && errors.Is(err, syscall.EEXIST) {
		if entry, lookupErr := f.lookup(who, w); lookupErr == nil && f.isFresh(who, entry, spec) {
			return entry, nil
		}
	}
	if err != nil {
		return vfs.Entry{}, err
	}
	return f.made(who, w, &result)
}

func (f *FS) made(who vfs.Cred, w nfs3.Where, result *nfs3.MakeResult) (vfs.Entry, error) {
	if result.Handle == "" {
		return f.lookup(who, w)
	}
	return f.entry(who, result.Handle, result.Attr)
}

// isFresh reports whether a file is just what making spec would have left.
func (f *FS) isFresh(who vfs.Cred, entry vfs.Entry, spec vfs.Spec) bool {
	attr := entry.Attr
	if attr.Type() != spec.Mode&syscall.S_IFMT || who.UID != 0 && attr.UID != who.UID { // root may be squashed
		return false
	}
	switch attr.Type() {
	case syscall.S_IFREG:
		return attr.Size == 0
	case syscall.S_IFDIR:
		page, _ := f.ReadDir(who, entry.Handle, 0, 1) // its mode may forbid listing
		return len(page.Entries) == 0
	case syscall.S_IFLNK:
		target, err := f.ReadLink(who, entry.Handle)
		return err == nil && target == spec.Target
	}
	return attr.Major == spec.Major && attr.Minor == spec.Minor
}

// makeRegular uses exclusive CREATE, the one change that NFSv3 can repeat safely
// across a restart. The server keeps its verifier in the file's times, so a
// SETATTR must follow.
func (f *FS) makeRegular(who vfs.Cred, w nfs3.Where, first vfs.Change) (vfs.Entry, error) {
	var result nfs3.MakeResult
	args := &nfs3.CreateArgs{Where: w, Mode: nfs3.Exclusive, Verifier: nfs3.Verifier(rand.Uint64())}
	err := f.call(who, nfs3.ProcCreate, args, &result)
	if errors.Is(err, syscall.EOPNOTSUPP) {
		args.Mode, args.Change = nfs3.Guarded, first
		return f.add(new(exchange), who, w, vfs.Spec{Mode: syscall.S_IFREG}, nfs3.ProcCreate, args)
	}
	if err != nil {
		return vfs.Entry{}, err
	}
	entry, err := f.made(who, w, &result)
	if err != nil {
		return vfs.Entry{}, err
	}
	first.Fields |= vfs.SetAtimeNow | vfs.SetMtimeNow
	entry.Attr, err = f.SetAttr(who, entry.Handle, first)
	return entry, err
}

// Link implements vfs.FS.
func (f *FS) Link(who vfs.Cred, h, dir vfs.Handle, name string) (vfs.Entry, error) {
	w, err := where(dir, name, syscall.EEXIST)
	if err != nil {
		return vfs.Entry{}, err
	}
	attr, err := f.GetAttr(who, h)
	if err != nil {
		return vfs.Entry{}, err
	}
	if attr.Nlink == 0 { // its only name is hidden
		return vfs.Entry{}, syscall.ENOENT
	}
	return f.addName(who, h, w)
}

func (f *FS) addName(who vfs.Cred, h vfs.Handle, w nfs3.Where) (vfs.Entry, error) {
	var x exchange
	var result nfs3.LinkResult
	err := f.run(&x, who, nfs3.ProcLink, &nfs3.LinkArgs{Handle: h, To: w}, &result)
	switch {
	case err == nil:
		return f.entry(who, h, result.Attr)
	case errors.Is(err, syscall.EISDIR):
		return vfs.Entry{}, syscall.EPERM
	case x.resent && errors.Is(err, syscall.EEXIST):
		if entry, lookupErr := f.lookup(who, w); lookupErr == nil && entry.Handle == h {
			return entry, nil
		}
	}
	return vfs.Entry{}, err
}
