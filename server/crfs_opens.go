package server

import (
	"errors"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// sessionShare is the part of a limit that one session may use, so that no
// client can take it all.
func sessionShare(limit int) int { return max(1, limit/4) }

// opener returns the session's export, for a call that makes the open id.
func (call *crfsCall) opener(id crfsproto.OpenID) persist.Export {
	return call.session.export.FS.In(call.request(id))
}

// sign returns the token that a grant of this session must carry.
func (call *crfsCall) sign(grant crfsproto.Grant) crfsproto.Token {
	grant.Token = crfsproto.Token{}
	return call.server.token('G', call.session, xdr.Append(nil, &grant))
}

func (call *crfsCall) grant(h vfs.Handle, access vfs.Access) crfsproto.Grant {
	grant := crfsproto.Grant{Handle: h, Access: access, UID: call.who.UID, GID: call.who.GID}
	grant.Token = call.sign(grant)
	return grant
}

// opened answers a call that has made an open, or has failed to.
func (call *crfsCall) opened(id crfsproto.OpenID, entry vfs.Entry, access vfs.Access, err error) (xdr.Message, error) {
	if err != nil {
		return nil, err
	}
	grant := call.grant(entry.Handle, access)
	if access&vfs.Write != 0 {
		call.server.checkpoints.Opened(call.session.export.FS, entry.Handle)
	}
	call.session.writers.add(id, grant)
	return &crfsproto.Opened{Grant: grant, Attr: entry.Attr}, nil
}

func (call *crfsCall) checkGrant(grant crfsproto.Grant) error {
	if !call.sign(grant).Equal(grant.Token) {
		return vfs.Errorf(syscall.EBADF, "this session did not open that file")
	}
	return nil
}

func (call *crfsCall) create(args *crfsproto.Create) (xdr.Message, error) {
	_, entry, err := call.opener(args.ID).Create(call.who, args.At.In, args.At.Name, args.Perm, args.Access)
	return call.opened(args.ID, entry, args.Access, err)
}

func (call *crfsCall) open(args *crfsproto.Open) (xdr.Message, error) {
	if args.Access&(vfs.Read|vfs.Write|vfs.Execute) == 0 {
		return nil, syscall.EINVAL // no mode would refuse it, and its grant would allow locks
	}
	if args.Access&vfs.Write != 0 && call.session.export.Rules().ReadOnly {
		return nil, syscall.EROFS
	}
	_, attr, err := call.opener(args.ID).Open(call.who, args.Handle, args.Access)
	return call.opened(args.ID, vfs.Entry{Handle: args.Handle, Attr: attr}, args.Access, err)
}

// reopen restores an open on the strength of its grant: the file's permissions
// may have changed since, and it may have no name.
func (call *crfsCall) reopen(held crfsproto.HeldOpen) error {
	if err := call.checkGrant(held.Grant); err != nil {
		return err
	}
	_, _, err := call.opener(held.ID).Reopen(vfs.Cred{UID: held.Grant.UID, GID: held.Grant.GID}, held.Grant.Handle, held.Grant.Access)
	if err == nil {
		call.session.writers.add(held.ID, held.Grant)
	}
	return err
}

func (call *crfsCall) close(args *crfsproto.Close) (xdr.Message, error) {
	file, err := call.file(args.ID)
	if err == nil {
		if err = file.Close(args.Outcome); err == nil && file.Access()&vfs.Write != 0 {
			call.server.checkpoints.Closed(call.session.export.FS, call.who, file.Handle())
		}
	}
	if err != nil && !errors.Is(err, syscall.EBADF) {
		return nil, err
	}
	call.session.writers.remove(args.ID)
	return nil, nil
}

func (call *crfsCall) setLock(args *crfsproto.FileLock) (xdr.Message, error) {
	// A client that has yet to return may hold a lock that conflicts.
	if args.Lock.Type != vfs.Unlocked && call.server.sessions.inGrace.Load() {
		return nil, vfs.ErrLater
	}
	return nil, call.applyLock(args)
}

func (call *crfsCall) applyLock(args *crfsproto.FileLock) error {
	if err := call.checkGrant(args.Grant); err != nil {
		return err
	}
	args.Lock.UID = args.Grant.UID
	return call.server.locks.Set(args.Grant.Handle, uint64(call.session.id), args.Lock)
}

func (call *crfsCall) testLock(args *crfsproto.FileLock) (xdr.Message, error) {
	if err := call.checkGrant(args.Grant); err != nil {
		return nil, err
	}
	if call.server.sessions.inGrace.Load() {
		return nil, vfs.ErrLater
	}
	conflict, err := call.server.locks.Test(args.Grant.Handle, uint64(call.session.id), args.Lock)
	return (*crfsproto.Lock)(&conflict), err
}
