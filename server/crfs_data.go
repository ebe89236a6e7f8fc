package server

import (
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// FileToRead implements datapath.Files.
func (call *crfsCall) FileToRead(r *crfsproto.Range) (persist.File, error) {
	file, err := call.file(r.ID)
	if err == nil {
		call.countRead(file, r.Offset, r.Length)
	}
	return file, err
}

// FileToWrite implements datapath.Files.
func (call *crfsCall) FileToWrite(args *crfsproto.Write) (persist.File, error) {
	return call.fileWrittenAt(args.ID, args.Time)
}

func (call *crfsCall) fileWrittenAt(id crfsproto.OpenID, time vfs.Time) (persist.File, error) {
	file, err := call.file(id)
	if err != nil {
		return file, err
	}
	if file.Access()&vfs.Write == 0 {
		return file, syscall.EBADF
	}
	request := call.request(id)
	// A client that knows of the data servers has chosen this server over them.
	request.Time, request.Keep = time, call.conn.has(crfsproto.Objects)
	return file.In(request), nil
}

// Outcome implements datapath.Files.
func (call *crfsCall) Outcome(args *crfsproto.Write, attr vfs.Attr) xdr.Message {
	call.countWrite(args.Runs)
	return (*crfsproto.Attr)(&attr)
}

func (call *crfsCall) read(args *crfsproto.Read) (xdr.Message, error) {
	results, err := call.Read(args)
	if err != nil {
		call.server.checkpoints.AwaitDamageMarks()
	}
	return results, err
}

func (call *crfsCall) truncate(args *crfsproto.Truncate) (xdr.Message, error) {
	file, err := call.file(args.ID)
	if err != nil {
		return nil, err
	}
	return attrResults(file.Truncate(args.Size))
}

func (call *crfsCall) allocate(args *crfsproto.Allocate) (xdr.Message, error) {
	file, err := call.file(args.ID)
	if err != nil {
		return nil, err
	}
	return attrResults(file.Allocate(args.Mode, args.Offset, args.Length))
}

func (call *crfsCall) find(args *crfsproto.Find) (xdr.Message, error) {
	file, err := call.file(args.ID)
	if err != nil {
		return nil, err
	}
	offset, err := file.Find(args.Offset, args.Whence)
	return new(crfsproto.Offset(offset)), err
}
