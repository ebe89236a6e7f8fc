package mounter

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"strings"
	"syscall"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/vfs"
)

// checkpointCall's paths start at the top of the filesystem.
type checkpointCall struct {
	Dir, CopyPath string
	Request       vfs.CheckpointRequest
	MountRoot     string // the directory at the caller's mount point
}

var checkpointCommand = control.Command[checkpointCall, vfs.CheckpointReply]{
	Name:     "checkpoint",
	Errors:   []error{vfs.ErrSessionLost},
	ReadOnly: func(call checkpointCall) bool { return !call.Request.Op.Mutates() },
}

// Checkpoint has a mount's process make a request of a directory, as this user.
func Checkpoint(ctx context.Context, mount control.Mount, dir, copyPath string, request vfs.CheckpointRequest) (vfs.CheckpointReply, error) {
	return checkpointCommand.Call(ctx, mount, checkpointCall{dir, copyPath, request, mount.Root})
}

func (p *process) checkpoint(ctx context.Context, caller control.Caller, call checkpointCall) (vfs.CheckpointReply, error) {
	e := p.source.client.Engine()
	if caller.Entry != nil && *caller.Entry != e.Root() {
		if err := call.confine(e, caller.Cred, *caller.Entry); err != nil {
			return vfs.CheckpointReply{}, err
		}
	}
	return e.Checkpoint(ctx, caller.Cred, call.Dir, call.CopyPath, call.Request)
}

// confine keeps a call within top, which is all that its caller may be able to see.
func (c *checkpointCall) confine(e *engine.Engine, who vfs.Cred, top vfs.Handle) error {
	if c.Dir == "/" { // commands ask about it to learn how the server is
		c.Dir = c.MountRoot
	}
	c.Dir = path.Clean("/" + c.Dir)
	err := checkWithin(e, who, top, c.Dir)
	if c.CopyPath != "" {
		c.CopyPath = path.Clean("/" + c.CopyPath)
		err = cmp.Or(err, checkWithin(e, who, top, path.Dir(c.CopyPath)))
	}
	return err
}

// checkWithin requires that a clean path passes through top, and through no
// symbolic link. Commands have the kernel follow those first.
func checkWithin(e *engine.Engine, who vfs.Cred, top vfs.Handle, dir string) error {
	outside := fmt.Errorf("it is not within the directory that is mounted here: %w", syscall.EXDEV)
	at, within := e.Root(), false
	for name := range strings.FieldsFuncSeq(dir, func(r rune) bool { return r == '/' }) {
		entry, err := e.Lookup(who, at, name)
		if err != nil {
			if !within && vfs.Errno(err) == syscall.ENOENT {
				return outside
			} else if vfs.Errno(err) == syscall.ENOENT && strings.Contains(name, "%") && name == path.Base(dir) {
				return nil // a set of files
			}
			return err
		}
		defer e.Forget(entry.Handle, 1)
		if entry.Attr.Type() == syscall.S_IFLNK {
			return outside
		}
		at, within = entry.Handle, within || entry.Handle == top
	}
	if !within {
		return outside
	}
	return nil
}
