package nfsclient

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

const firstDelay, maxDelay = 5 * time.Millisecond, time.Second

// exchange is one NFS call and what became of it.
type exchange struct {
	oncrpc.Call // the caller sets only the fields that concern size and payloads

	noWait bool // "later" is an answer

	// resent says that the server may have run the call before the run that it
	// answered, so that an error may be the call's own doing.
	resent       bool
	payloadBytes int
}

func authOf(who vfs.Cred) oncrpc.Auth {
	return oncrpc.Auth{Sys: true, UID: who.UID, GID: who.GID, Groups: who.Groups}
}

// call makes a call that has no payload, and that may run twice without harm.
func (f *FS) call(who vfs.Cred, procedure uint32, args nfs3.Args, result nfs3.Result) error {
	return f.run(new(exchange), who, procedure, args, result)
}

// run makes a call, and makes it again for as long as the server says "later".
func (f *FS) run(x *exchange, who vfs.Cred, procedure uint32, args nfs3.Args, result nfs3.Result) error {
	if err := checkHandle(args.Subject()); err != nil {
		return err
	}
	const usualArgsBytes = 192
	x.Procedure, x.Auth, x.Args = nfs3.Procedure(procedure), authOf(who), xdr.Append(make([]byte, 0, usualArgsBytes), args)
	for delay := firstDelay; ; delay = min(2*delay, maxDelay) {
		// Closing the link ends the call, so it needs no context of its own.
		reply, resent, err := f.link.DoForeign(context.Background(), &x.Call)
		x.resent, x.payloadBytes = x.resent || resent, reply.PayloadBytes
		if err = interpret(reply, err, result); !errors.Is(err, vfs.ErrLater) {
			return err
		}
		if f.delays.Add(1); x.noWait {
			return err
		}
		if !chans.Sleep(f.closing.Done(), delay) {
			return link.ErrClosed
		}
	}
}

// interpret decodes the outcome of a call into result, and returns its error.
func interpret(reply oncrpc.Reply, err error, result nfs3.Result) error {
	if refusal, ok := errors.AsType[oncrpc.Refusal](err); ok && refusal.Code == oncrpc.Denied {
		return fmt.Errorf("%w: %w", err, syscall.EACCES)
	}
	if err != nil {
		return err
	}
	if err := xdr.Decode(reply.Results, result); err != nil {
		return fmt.Errorf("the NFS server's reply: %w", err)
	}
	return result.Outcome().Err()
}

func checkHandle(h vfs.Handle) error {
	if h == "" || len(h) > vfs.MaxHandle {
		return syscall.ESTALE
	}
	return nil
}
