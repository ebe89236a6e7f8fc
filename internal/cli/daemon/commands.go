package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/crfs/crfs/internal/cli/control"
	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// statusTimeout ends the wait for a server that is stopped or hangs.
const statusTimeout = 10 * time.Second

type retireCall struct {
	Server vfs.ServerID
	Force  bool
}

// The commands of a running server. A bool stands for nothing, except that it forces a promotion.
var (
	statusCommand     = control.Command[StatusCall, Status]{Name: "status"}
	infoCommand       = control.Command[bool, Described]{Name: "info", Errors: []error{medium.ErrInUse}}
	endSessionCommand = control.Command[string, bool]{Name: "end session"}
	reloadCommand     = control.Command[bool, Reloaded]{Name: "reload", Errors: []error{ErrUnchanged}}
	retireCommand     = control.Command[retireCall, bool]{Name: "retire"}
	compareCommand    = control.Command[bool, []cluster.Agreement]{Name: "compare"}
	promoteCommand    = control.Command[bool, bool]{Name: "promote", Errors: []error{medium.ErrInUse}}
	detachCommand     = control.Command[bool, bool]{Name: "detach", Errors: []error{medium.ErrInUse}}
)

// takeCommands opens the control socket, for root and the server's own user.
func (d *Daemon) takeCommands() error {
	addresses, err := control.Store(d.config.Store)
	if err != nil {
		return err
	}
	commands := control.NewStoreServer()
	statusCommand.Handle(commands, func(ctx context.Context, _ control.Caller, call StatusCall) (Status, error) {
		return d.measuredStatus(ctx, call), nil
	})
	infoCommand.Handle(commands, func(context.Context, control.Caller, bool) (Described, error) { return d.describe() })
	endSessionCommand.Handle(commands, func(_ context.Context, caller control.Caller, session string) (bool, error) {
		opened, release := d.stack.Hold()
		defer release()
		if opened == nil || opened.Server == nil {
			return false, errors.New("this server has no sessions; run the command beside the server that clients mount")
		}
		return true, opened.Server.EndSession(session, nameOf(caller))
	})
	reloadCommand.Handle(commands, func(_ context.Context, caller control.Caller, _ bool) (Reloaded, error) {
		return d.Reload(nameOf(caller))
	})
	retireCommand.Handle(commands, func(_ context.Context, caller control.Caller, call retireCall) (bool, error) {
		err := d.withCluster(func(c *cluster.Cluster) error { return c.Retire(call.Server, call.Force) })
		return d.audit(caller, err, "ordered a retirement", slog.Int("server", int(call.Server)), slog.Bool("force", call.Force))
	})
	compareCommand.Handle(commands, func(context.Context, control.Caller, bool) (all []cluster.Agreement, err error) {
		err = d.withCluster(func(c *cluster.Cluster) error {
			all = c.Check()
			return nil
		})
		return all, err
	})
	unpaired := fmt.Errorf("%s is %w, a crfsd without --mirror; stop that first", d.config.Store, medium.ErrInUse)
	promoteCommand.Handle(commands, func(ctx context.Context, caller control.Caller, force bool) (bool, error) {
		if d.replica == nil {
			return false, unpaired
		}
		return d.audit(caller, d.replica.node.Promote(ctx, force), "ordered a promotion", slog.Bool("force", force))
	})
	detachCommand.Handle(commands, func(ctx context.Context, caller control.Caller, _ bool) (bool, error) {
		if d.replica == nil {
			return false, unpaired
		}
		return d.audit(caller, d.replica.node.Detach(ctx), "detached the mirror")
	})
	present := func() bool { return true } // the store is open for as long as this listens
	if err := commands.Listen(addresses[0], present); err != nil {
		return err
	}
	d.commands = commands
	return nil
}

func nameOf(caller control.Caller) string { return fmt.Sprint("user ", caller.UID) }

// audit logs an administrator's act unless it failed, and returns the command's results.
func (d *Daemon) audit(caller control.Caller, failure error, act string, details ...slog.Attr) (bool, error) {
	if failure == nil {
		d.log.LogAttrs(context.Background(), slog.LevelInfo, act, append(details, slog.String("by", nameOf(caller)))...)
	}
	return true, failure
}

func (d *Daemon) withCluster(use func(*cluster.Cluster) error) error {
	if err := d.status().CheckNameServer(); err != nil {
		return err
	}
	opened, release := d.stack.Hold()
	defer release()
	if opened == nil {
		return stack.ErrNotServing
	}
	return use(opened.Server.DataServers())
}

// call runs a command in the server of the store at path.
func call[Request, Response any](ctx context.Context, path string, command control.Command[Request, Response], request Request) (none Response, err error) {
	addresses, err := control.Store(path)
	if err != nil {
		return none, err
	}
	for _, address := range addresses {
		if response, err := command.Call(ctx, address, request); !errors.Is(err, control.ErrNoProcess) {
			return response, err
		}
	}
	return none, notRunning{path}
}

// notRunning means that no server takes commands for a store.
type notRunning struct{ path string }

func (e notRunning) Error() string {
	return fmt.Sprintf("no crfsd serves %s; start one, or run this as its user and in its network namespace", e.path)
}

func (notRunning) Unwrap() error { return vfs.ErrUnreachable }

// StatusOf asks the server of the store at path how it is.
func StatusOf(ctx context.Context, path string, what StatusCall) (Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout+what.Window)
	defer cancel()
	return call(ctx, path, statusCommand, what)
}

// EndSession has the server of the store at path run [server.Server.EndSession].
func EndSession(ctx context.Context, path, session string) error {
	_, err := call(ctx, path, endSessionCommand, session)
	return err
}

// ReloadOf has the server of the store at path run [Daemon.Reload].
func ReloadOf(ctx context.Context, path string) (Reloaded, error) {
	return call(ctx, path, reloadCommand, true)
}

// Retire has the name server of the store at path begin [cluster.Cluster.Retire].
func Retire(ctx context.Context, path string, server vfs.ServerID, force bool) error {
	_, err := call(ctx, path, retireCommand, retireCall{server, force})
	return err
}

// Compare has the name server of the store at path run [cluster.Cluster.Check].
func Compare(ctx context.Context, path string) ([]cluster.Agreement, error) {
	return call(ctx, path, compareCommand, true)
}
