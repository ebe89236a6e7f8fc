package mounter

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/vfs"
)

// forceTimeout is how long a process is given to force its own mount off.
const forceTimeout = 2 * time.Second

func unmountByForce(ctx context.Context, mount control.Mount) error {
	ctx, cancel := context.WithTimeout(ctx, forceTimeout)
	defer cancel()
	_, err := unmountCommand.Call(ctx, mount, unmountCall{mount.Dir, true})
	switch {
	case errors.Is(err, control.ErrNoProcess):
		return detach(mount.Dir, 0) // this may be a container's view of a mount that others use
	case errors.Is(err, vfs.ErrUnreachable):
		return forceOff(mount, func() bool { return isInPlace(mount) })
	}
	return err
}

// forceOff fails every request on a mount, and detaches it. Until the requests
// have failed, even the detaching can wait for them. Once present is false, the
// mount's device number may be another's.
func forceOff(mount control.Mount, present func() bool) (err error) {
	// An ordinary user has only this file, and root may have only MNT_FORCE.
	// With neither, the requests fail when the mount's process ends.
	if abort, openErr := os.OpenFile(mount.AbortFile(), os.O_WRONLY, 0); openErr == nil {
		if present() {
			_, err = abort.WriteString("1")
		}
		err = errors.Join(err, abort.Close())
	}
	if isInPlace(mount) {
		err = errors.Join(err, detach(mount.Dir, unix.MNT_FORCE))
	}
	return err
}

// endCommand is for a process that has left its mount point, and is slow to end.
// With no mount to be found by, it is found by the directory, as a store is.
var endCommand = control.Command[bool, bool]{Name: "end"}

func endByForce(ctx context.Context, dir string) error {
	ctx, cancel := context.WithTimeout(ctx, silenceTimeout)
	defer cancel()
	addresses, _ := control.Store(dir) // what does not exist has no process
	for _, address := range addresses {
		if _, err := endCommand.Call(ctx, address, true); !errors.Is(err, control.ErrNoProcess) {
			return err
		}
	}
	return control.ErrNoProcess
}

func (p *process) awaitEndOrForce() error {
	addresses, err := control.Store(p.dir)
	if err != nil {
		return err
	}
	commands := control.NewServer(false)
	endCommand.Handle(commands, func(ctx context.Context, who control.Caller, _ bool) (bool, error) {
		return p.unmountFor(ctx, who, unmountCall{p.dir, true})
	})
	if err := commands.Listen(addresses[0], func() bool { return true }); err != nil {
		return err
	}
	<-p.ended
	return commands.Close()
}
