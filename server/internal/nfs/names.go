package nfs

import (
	"errors"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
)

func (c *call) lookup(args *nfs3.Where, result *nfs3.LookupResult) error {
	// The directory's attributes come first. Were they newer than the answer,
	// a client would keep believing in a name that had changed in between.
	result.Dir = c.postOpOf(args.Dir)
	entry, err := c.fs.Lookup(c.who, args.Dir, args.Name)
	result.Handle, result.Attr = entry.Handle, c.postOp(entry.Attr)
	return err
}

func (c *call) create(args *nfs3.CreateArgs, result *nfs3.MakeResult) error {
	var entry vfs.Entry
	var err error
	switch args.Mode {
	case nfs3.Exclusive:
		entry, err = c.createExclusive(args)
	case nfs3.Guarded:
		entry, err = c.add(args.Where, vfs.Spec{Mode: syscall.S_IFREG}, args.Change)
	default:
		entry, err = c.createOrReuse(args)
	}
	return c.made(args.Dir, entry, err, result)
}

// createExclusive keeps the verifier in the new file's times, where it outlasts
// a restart, until the SETATTR that the client sends next.
func (c *call) createExclusive(args *nfs3.CreateArgs) (vfs.Entry, error) {
	const second = vfs.Time(time.Second)
	mark := vfs.Change{
		Fields: vfs.SetAtime | vfs.SetMtime,
		Atime:  vfs.Time(args.Verifier>>32) * second, Mtime: vfs.Time(uint32(args.Verifier)) * second,
	}
	entry, err := c.add(args.Where, vfs.Spec{Mode: syscall.S_IFREG}, mark)
	if !errors.Is(err, syscall.EEXIST) {
		return entry, err
	}
	entry, lookupErr := c.fs.Lookup(c.who, args.Dir, args.Name)
	if found := entry.Attr; lookupErr == nil && found.Type() == syscall.S_IFREG && found.Size == 0 &&
		found.UID == c.who.UID && found.Atime == mark.Atime && found.Mtime == mark.Mtime {
		return entry, nil
	}
	return vfs.Entry{}, err
}

// createOrReuse is open(2) with O_CREAT: a file that exists is only truncated.
func (c *call) createOrReuse(args *nfs3.CreateArgs) (vfs.Entry, error) {
	for {
		entry, err := c.add(args.Where, vfs.Spec{Mode: syscall.S_IFREG}, args.Change)
		if !errors.Is(err, syscall.EEXIST) {
			return entry, err
		}
		entry, err = c.fs.Lookup(c.who, args.Dir, args.Name)
		switch {
		case errors.Is(err, syscall.ENOENT):
			continue // removed meanwhile
		case err == nil && entry.Attr.Type() != syscall.S_IFREG:
			err = syscall.EEXIST
		case err == nil && args.Change.Fields&vfs.SetSize != 0:
			// This is an open, so here the owner too is held to the mode.
			entry.Attr, err = c.export.FS.SetAttr(c.who, entry.Handle, vfs.Change{Fields: vfs.SetSize, Size: args.Change.Size})
		}
		return entry, err
	}
}

func (c *call) mkdir(args *nfs3.MkdirArgs, result *nfs3.MakeResult) error {
	entry, err := c.add(args.Where, vfs.Spec{Mode: syscall.S_IFDIR}, args.Change)
	return c.made(args.Dir, entry, err, result)
}

func (c *call) symlink(args *nfs3.SymlinkArgs, result *nfs3.MakeResult) error {
	if len(c.in.Data) > vfs.MaxLinkTarget {
		return c.made(args.Dir, vfs.Entry{}, syscall.ENAMETOOLONG, result)
	}
	args.Change.Fields, args.Change.Mode = args.Change.Fields|vfs.SetMode, 0o777
	entry, err := c.add(args.Where, vfs.Spec{Mode: syscall.S_IFLNK, Target: string(c.in.Data)}, args.Change)
	return c.made(args.Dir, entry, err, result)
}

func (c *call) mknod(args *nfs3.MknodArgs, result *nfs3.MakeResult) error {
	switch args.Type {
	case syscall.S_IFREG, syscall.S_IFDIR, syscall.S_IFLNK:
		return c.made(args.Dir, vfs.Entry{}, nfs3.StatusError(nfs3.ErrBadType), result)
	}
	entry, err := c.add(args.Where, vfs.Spec{Mode: args.Type, Major: args.Major, Minor: args.Minor}, args.Change)
	return c.made(args.Dir, entry, err, result)
}

// add makes a file of the type in spec, and gives it its first attributes.
func (c *call) add(where nfs3.Where, spec vfs.Spec, first vfs.Change) (vfs.Entry, error) {
	if first.Size < 0 {
		return vfs.Entry{}, syscall.EFBIG
	}
	if first.Size == 0 || spec.Mode != syscall.S_IFREG {
		first.Fields &^= vfs.SetSize
	}
	// Some clients name an owner on every create. Only root may choose one.
	if c.who.UID != 0 {
		first.Fields &^= vfs.SetUID | vfs.SetGID
	}
	switch {
	case first.Fields&vfs.SetMode != 0:
		spec.Mode |= first.Mode & permBits
	case spec.Mode == syscall.S_IFDIR:
		spec.Mode |= 0o700
	default:
		spec.Mode |= 0o600
	}
	first.Fields &^= vfs.SetMode
	return c.fs.MakeWith(c.who, where.Dir, where.Name, spec, first)
}

func (c *call) made(dir vfs.Handle, entry vfs.Entry, err error, result *nfs3.MakeResult) error {
	result.Handle, result.Attr, result.Dir = entry.Handle, c.postOp(entry.Attr), c.wccOf(dir)
	return err
}

func (c *call) remove(args *nfs3.Where, result *nfs3.WCCResult) error {
	err := c.fs.Unlink(c.who, args.Dir, args.Name)
	result.WCC = c.wccOf(args.Dir)
	return err
}

func (c *call) rmdir(args *nfs3.Where, result *nfs3.WCCResult) error {
	err := c.fs.Rmdir(c.who, args.Dir, args.Name)
	result.WCC = c.wccOf(args.Dir)
	return err
}

func (c *call) rename(args *nfs3.RenameArgs, result *nfs3.RenameResult) error {
	if err := c.sameExport(args.To.Dir); err != nil {
		return err
	}
	err := c.service.config.Checkpoints.Rename(c.fs, c.who, args.From.Dir, args.From.Name, args.To.Dir, args.To.Name, vfs.Replace)
	result.FromDir, result.ToDir = c.wccOf(args.From.Dir), c.wccOf(args.To.Dir)
	return err
}

func (c *call) link(args *nfs3.LinkArgs, result *nfs3.LinkResult) error {
	if err := c.sameExport(args.To.Dir); err != nil {
		return err
	}
	_, err := c.fs.Link(c.who, args.Handle, args.To.Dir, args.To.Name)
	result.Attr, result.Dir = c.postOpOf(args.Handle), c.wccOf(args.To.Dir)
	return err
}
