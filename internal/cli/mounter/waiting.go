package mounter

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/vfs"
)

const maxNamedFiles = 10

// Waiting is what holds up an unmount.
type Waiting struct {
	Oldest     []WaitingFile
	OtherFiles int
	OtherBytes int64
	Unmounted  bool // and only the process has yet to end
}

// WaitingFile is a file with writes that are not durable yet.
type WaitingFile struct {
	Path   string
	Bytes  int64
	Reason string
}

// Its request says whether to ask the server why, which can take a second.
var waitingCommand = control.Command[bool, Waiting]{Name: "waiting"}

// waitingOf fails only if the process is gone or silent. One that refuses is
// older than the question, or will refuse to unmount too.
func waitingOf(ctx context.Context, mount control.Mount, askServer bool) (Waiting, error) {
	ctx, cancel := context.WithTimeout(ctx, silenceTimeout)
	defer cancel()
	waiting, err := waitingCommand.Call(ctx, mount, askServer)
	if errors.Is(err, vfs.ErrUnreachable) {
		return waiting, fmt.Errorf("%w; --force ends the mount without its process", err)
	}
	return waiting, nil
}

func (p *process) waitingFor(ctx context.Context, who control.Caller, askServer bool) (waiting Waiting, err error) {
	if err := p.mayUnmount(who); err != nil {
		return waiting, err
	}
	files, trouble := p.source.client.Engine().Waiting(), ""
	if askServer && len(files) > 0 {
		if err := p.health(ctx); err != nil {
			trouble = err.Error()
		}
	}
	for _, file := range files {
		if len(waiting.Oldest) < maxNamedFiles {
			waiting.Oldest = append(waiting.Oldest, WaitingFile{p.fuse.PathOf(file), file.Bytes, cmp.Or(trouble, file.Reason, "on their way")})
		} else {
			waiting.OtherFiles++
			waiting.OtherBytes += file.Bytes
		}
	}
	return waiting, nil
}
