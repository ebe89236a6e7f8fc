package nfs

import (
	"errors"
	"math"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const permBits = 0o7777

// attrChange is what a call did to one file, as seen under the store's lock.
type attrChange struct{ before, after vfs.Attr }

func (c *call) observe(before, after vfs.Attr) {
	for i := range c.changes {
		if earlier := &c.changes[i]; earlier.after.Ino == after.Ino {
			// Steps make one change only if nobody else came between them.
			if earlier.after != before {
				earlier.before = before
			}
			earlier.after = after
			return
		}
	}
	c.changes = append(c.changes, attrChange{before, after})
}

// postOp shows a ctime that moves with every write, since a client has nothing
// else to validate its cache by.
func (c *call) postOp(attr vfs.Attr) nfs3.PostOp {
	attr.Ctime = persist.LastChange(attr)
	return nfs3.PostOp{Present: true, Attr: nfs3.Attr{Attr: attr, FSID: c.export.FSID}}
}

// postOpOf returns a file's present attributes, or none if it is gone.
func (c *call) postOpOf(h vfs.Handle) nfs3.PostOp {
	attr, err := c.fs.GetAttr(c.who, h)
	if err != nil {
		return nfs3.PostOp{}
	}
	return c.postOp(attr)
}

// wcc says what the call did to the file whose attributes are now.
func (c *call) wcc(now nfs3.PostOp) nfs3.WCC {
	for _, change := range c.changes {
		if before := change.before; now.Present && before.Ino == now.Ino {
			return nfs3.WCC{
				Before: nfs3.PreOp{Present: true, Size: before.Size, Mtime: before.Mtime, Ctime: persist.LastChange(before)},
				After:  c.postOp(change.after),
			}
		}
	}
	return nfs3.WCC{After: now}
}

func (c *call) wccOf(h vfs.Handle) nfs3.WCC { return c.wcc(c.postOpOf(h)) }

func (c *call) getAttr(args *nfs3.HandleArgs, result *nfs3.GetAttrResult) error {
	attr, err := c.fs.GetAttr(c.who, args.Handle)
	result.Attr = c.postOp(attr).Attr
	return err
}

func (c *call) setAttr(args *nfs3.SetAttrArgs, result *nfs3.WCCResult) error {
	err := c.change(args)
	result.WCC = c.wccOf(args.Handle)
	return err
}

func (c *call) change(args *nfs3.SetAttrArgs) (err error) {
	change := args.Change
	change.Mode &= permBits
	switch {
	case change.Size < 0:
		return syscall.EFBIG
	case args.Guarded:
		_, err = c.fs.SetAttrIf(c.who, args.Handle, change, args.Ctime)
	default:
		_, err = c.fs.SetAttr(c.who, args.Handle, change)
	}
	if errors.Is(err, persist.ErrChanged) {
		return nfs3.StatusError(nfs3.ErrNotSync)
	}
	return err
}

func (c *call) access(args *nfs3.AccessArgs, result *nfs3.AccessResult) error {
	attr, err := c.fs.GetAttr(c.who, args.Handle)
	if err != nil {
		return err
	}
	var granted nfs3.Rights
	grant := func(needs vfs.Access, rights nfs3.Rights) {
		if attr.Permits(c.who, needs) {
			granted |= rights
		}
	}
	const changes = nfs3.MayModify | nfs3.MayExtend | nfs3.MayDelete
	grant(vfs.Read, nfs3.MayRead)
	if attr.Type() == syscall.S_IFDIR {
		grant(vfs.Execute, nfs3.MayLookup)
		grant(vfs.Write|vfs.Execute, changes)
	} else {
		grant(vfs.Execute, nfs3.MayExecute)
		grant(vfs.Write, nfs3.MayModify|nfs3.MayExtend)
	}
	// Writing to a FIFO or a device changes nothing in the export.
	if c.export.Rules().ReadOnly && (attr.Type() == syscall.S_IFDIR || attr.Type() == syscall.S_IFREG) {
		granted &^= changes
	}
	result.Attr, result.Rights = c.postOp(attr), granted&args.Rights
	return nil
}

// describe gives the results that concern a whole export their attributes.
func (c *call) describe(h vfs.Handle, into *nfs3.PostOp) error {
	attr, err := c.fs.GetAttr(c.who, h)
	if err == nil {
		*into = c.postOp(attr)
	}
	return err
}

func (c *call) fsStat(args *nfs3.HandleArgs, result *nfs3.FSStatResult) error {
	if err := c.describe(args.Handle, &result.Attr); err != nil {
		return err
	}
	usage, err := c.fs.StatFS(c.who)
	result.TotalBytes, result.FreeBytes, result.AvailableBytes = usage.TotalBytes, usage.FreeBytes, usage.FreeBytes
	result.TotalFiles, result.FreeFiles, result.AvailableFiles = usage.TotalFiles, usage.FreeFiles, usage.FreeFiles
	return err
}

func (c *call) fsInfo(args *nfs3.HandleArgs, result *nfs3.FSInfoResult) error {
	transfer := nfs3.Transfer{MaxBytes: maxTransferBytes, PreferredBytes: maxTransferBytes, MultipleBytes: 4096}
	result.Read, result.Write, result.PreferredDirBytes = transfer, transfer, maxListingBytes
	result.MaxFileBytes, result.TimeStep = math.MaxInt64, 1
	result.Properties = nfs3.HasLinks | nfs3.HasSymlinks | nfs3.Homogeneous | nfs3.CanSetTime
	return c.describe(args.Handle, &result.Attr)
}

func (c *call) pathConf(args *nfs3.HandleArgs, result *nfs3.PathConfResult) error {
	result.MaxLinks, result.MaxName = math.MaxInt32, vfs.MaxName
	result.NoTruncation, result.ChownRestricted, result.CasePreserving = true, true, true
	return c.describe(args.Handle, &result.Attr)
}
