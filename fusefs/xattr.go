package fusefs

import (
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/vfs"
)

// supported admits user attributes, and ACLs if the source enforces them. The
// others carry capabilities and labels, which nothing would enforce.
func (fs *filesystem) supported(name string) bool {
	return strings.HasPrefix(name, "user.") || fs.acls && vfs.IsACL(name)
}

// fit answers with value, or with its size if it does not fit.
func fit(value, into []byte) (uint32, fuse.Status) {
	if len(value) > len(into) {
		return uint32(len(value)), fuse.ERANGE
	}
	return uint32(copy(into, value)), fuse.OK
}

func (fs *filesystem) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, into []byte) (uint32, fuse.Status) {
	if commands := fs.commands.Load(); commands != nil && (*commands).IsReserved(name) {
		length, errno := (*commands).GetXattr(fs.origin(in), name, into)
		return uint32(length), fuse.Status(errno)
	}
	fs.counters.getXattrs.Add(1)
	if !fs.supported(name) {
		return 0, fuse.ENOTSUP
	}
	var value []byte
	err := fs.as(in, func(who vfs.Cred) (err error) {
		if vfs.IsACL(name) {
			value, err = fs.getACL(in, name)
		} else {
			value, err = fs.engine.GetXattr(who, fs.handle(in.NodeId), name)
		}
		return err
	})
	if err != nil {
		return 0, fs.status(err)
	}
	return fit(value, into)
}

func (fs *filesystem) ListXAttr(_ <-chan struct{}, in *fuse.InHeader, into []byte) (uint32, fuse.Status) {
	var list []byte
	err := fs.as(in, func(who vfs.Cred) error {
		names, err := fs.engine.ListXattr(who, fs.handle(in.NodeId))
		for _, name := range names {
			if fs.supported(name) {
				list = append(append(list, name...), 0)
			}
		}
		return err
	})
	if err != nil {
		return 0, fs.status(err)
	}
	return fit(list, into)
}

func (fs *filesystem) SetXAttr(_ <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	if commands := fs.commands.Load(); commands != nil && (*commands).IsReserved(name) {
		return fuse.Status((*commands).SetXattr(fs.origin(&in.InHeader), name))
	}
	if !fs.supported(name) {
		return fuse.ENOTSUP
	}
	if vfs.IsACL(name) {
		return fs.status(fs.setACL(&in.InHeader, name, value))
	}
	return fs.status(fs.as(&in.InHeader, func(who vfs.Cred) error {
		return fs.engine.SetXattr(who, fs.handle(in.NodeId), name, value, int(in.Flags))
	}))
}

func (fs *filesystem) RemoveXAttr(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	if !fs.supported(name) {
		return fuse.ENOTSUP
	}
	if vfs.IsACL(name) {
		return fs.status(fs.setACL(in, name, nil))
	}
	return fs.status(fs.as(in, func(who vfs.Cred) error { return fs.engine.RemoveXattr(who, fs.handle(in.NodeId), name) }))
}
