package mounter

import (
	"context"

	"github.com/crfs/crfs/internal/control"
	"github.com/crfs/crfs/internal/vfs"
)

type checkpointCall struct {
	Dir, CopyPath string
	Request       vfs.CheckpointRequest
}

var checkpointCommand = control.Command[checkpointCall, vfs.CheckpointReply]{Name: "checkpoint", Errors: []error{vfs.ErrSessionLost}}

// Checkpoint has a mount's process make a request of a directory, as this user.
func Checkpoint(ctx context.Context, mount control.Mount, dir, copyPath string, request vfs.CheckpointRequest) (vfs.CheckpointReply, error) {
	return checkpointCommand.Call(ctx, mount, checkpointCall{dir, copyPath, request})
}

func (p *process) checkpoint(ctx context.Context, who vfs.Cred, call checkpointCall) (vfs.CheckpointReply, error) {
	return p.source.client.Engine().Checkpoint(ctx, who, call.Dir, call.CopyPath, call.Request)
}
