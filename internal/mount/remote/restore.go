package remote

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/vfs"
)

// Everything here runs with FS.reclaiming held exclusively, and may be cut off at
// any point and run again on the next connection.

var (
	errFileLost     = fmt.Errorf("%w while this file was open for writing or locked; open it again", vfs.ErrSessionLost)
	errNotReclaimed = fmt.Errorf("%w for this file: the server could not restore it", vfs.ErrSessionLost)
)

// forgetSession gives up all that cannot be carried into a new session.
func (fs *FS) forgetSession() {
	for _, f := range fs.opens.all() {
		if f.access&vfs.Write != 0 || fs.locks.anyOn(f.handle) {
			f.lose(errFileLost)
		}
	}
	fs.opens.pendingCloses = nil
	fs.locks.init()
}

// restore makes the server's record of the session agree with this end's.
func (fs *FS) restore(ctx context.Context, at *attachment) error {
	if at.terms.MustReclaim {
		if err := fs.reclaim(ctx, at); err != nil {
			return err
		}
	}
	if err := fs.reopen(ctx, at); err != nil {
		return err
	}
	return fs.undoAbandonedCalls(ctx, at)
}

// reclaim tells a server that has restarted what the session held.
func (fs *FS) reclaim(ctx context.Context, at *attachment) error {
	var opens []crfsproto.HeldOpen
	for _, f := range fs.opens.all() {
		if f.session == at.session() && f.lost.Load() == nil {
			opens = append(opens, crfsproto.HeldOpen{ID: f.id, Grant: f.grant})
		}
	}
	for locks, last := fs.locks.all(), false; !last; {
		var args crfsproto.Reclaim
		args.Opens, opens = cut(opens, crfsproto.MaxReclaims)
		args.Locks, locks = cut(locks, crfsproto.MaxReclaims)
		// The last call is never sent again, so its reply must have nothing to tell.
		last = len(args.Opens)+len(args.Locks) == 0
		args.Last = last
		var results crfsproto.Reclaimed
		if err := at.send(ctx, stamp{}, &call{Proc: crfsproto.ProcReclaim, Args: &args, Results: &results, MaxResults: crfsproto.MaxReclaimedBytes}); err != nil {
			return fmt.Errorf("reclaim open files and locks: %w", err)
		}
		fs.loseFiles(results.Lost)
	}
	fs.counters.reclaims.Add(1)
	return nil
}

func cut[T any](list []T, n int) (head, tail []T) {
	n = min(n, len(list))
	return list[:n], list[n:]
}

func (fs *FS) loseFiles(handles []vfs.Handle) {
	if len(handles) == 0 {
		return
	}
	fs.log.Error("the server could not restore some open files or locks, which now fail", "count", len(handles))
	for _, f := range fs.opens.all() {
		if slices.Contains(handles, f.handle) {
			f.lose(errNotReclaimed)
		}
	}
	for _, h := range handles {
		fs.locks.giveUp(h)
	}
}

// reopen carries the clean files of an expired session into its successor.
func (fs *FS) reopen(ctx context.Context, at *attachment) error {
	for _, f := range fs.opens.all() {
		if f.session == at.session() || f.lost.Load() != nil {
			continue
		}
		var opened crfsproto.Opened
		args := crfsproto.Open{ID: f.id, Handle: f.handle, Access: f.access}
		switch err := at.send(ctx, stamp{}, &call{Proc: crfsproto.ProcOpen, Who: f.who, Args: &args, Results: &opened}); {
		case err == nil:
			f.session, f.grant = at.session(), opened.Grant
		case interrupts(err):
			return err
		default:
			f.lose(fmt.Errorf("%w, and this file could not be opened again: %s", vfs.ErrSessionLost, err.Error()))
		}
	}
	return nil
}

// interrupts reports whether err ends the preparing of a connection, as
// opposed to concerning one file.
func interrupts(err error) bool {
	return errors.Is(err, oncrpc.ErrDisconnected) || errors.Is(err, vfs.ErrSessionLost) ||
		errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

// undoAbandonedCalls undoes what calls that timed out may have left at the server.
func (fs *FS) undoAbandonedCalls(ctx context.Context, at *attachment) error {
	var undos []call
	for _, pendingCloses := range fs.opens.pendingCloses {
		undos = append(undos, *at.closeCall(pendingCloses))
	}
	for _, lock := range fs.locks.corrections() {
		undos = append(undos, call{Proc: crfsproto.ProcSetLock, Args: &lock})
	}
	for _, undo := range undos {
		if err := at.send(ctx, stamp{}, &undo); interrupts(err) {
			return err
		} else if err != nil {
			fs.log.Warn("could not undo a call that timed out", "error", err)
		}
	}
	fs.opens.pendingCloses, fs.locks.uncertain = nil, nil
	return nil
}

// undoLater runs record, which notes what to undo, if err says that a call was abandoned.
// It then has the link prepare a new connection, where that is done ahead
// of any later call.
func (fs *FS) undoLater(err error, record func()) {
	if !errors.Is(err, vfs.ErrUnreachable) {
		return
	}
	fs.reclaiming.Lock()
	defer fs.reclaiming.Unlock()
	record()
	fs.attached.Load().conn.Close()
}
