package server

import (
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// minInPlaceBytes is the smallest transfer worth moving straight between the
// peer and the store. Smaller ones mostly arrive with their call.
const minInPlaceBytes = 32 << 10

func (s *Server) inPlace(peer oncrpc.Peer, sizeBytes int) bool {
	return sizeBytes >= minInPlaceBytes && s.reachesStore(peer)
}

// reachesStore reports whether the peer's transport can move bytes to
// and from the store's own memory.
func (s *Server) reachesStore(peer oncrpc.Peer) bool {
	m := s.store.Medium()
	return m.Memory() != nil && (peer.Transport != "rdma" || m.Info().Registrable)
}

func (call *crfsCall) write(args *crfsproto.Write) (xdr.Message, error) {
	if args.PayloadBytes != call.req.PayloadBytes() {
		return nil, errGarbage
	}
	file, err := call.fileToWrite(args)
	if err != nil {
		return nil, err
	}
	// Over TCP the payload is already in a staging buffer, so there is no copy to save.
	pulls := call.conn.peer.Exposer != nil
	if pulls && !args.Careful && call.server.inPlace(call.conn.peer, args.PayloadBytes) {
		// If this fails, file.Write below makes room or returns the real error.
		if space, err := call.server.store.Reserve(args.PayloadBytes); err == nil {
			defer space.Release()
			return call.writeInPlace(file, args, space)
		}
	}
	batch := vfs.Batch{Runs: args.Runs}
	if err := call.transfer(func() (err error) { batch.Data, err = call.req.Payload(); return err }); err != nil {
		return nil, err
	}
	attr, err := file.Write(batch)
	call.server.counters.wrote(&call.server.counters.stagedWriteBytes, args.PayloadBytes, err)
	return attrResults(attr, err)
}

// fileToWrite checks a write before any of its data is moved.
func (call *crfsCall) fileToWrite(args *crfsproto.Write) (persist.File, error) {
	file, err := call.file(args.ID)
	if err != nil {
		return file, err
	}
	if file.Access()&vfs.Write == 0 {
		return file, syscall.EBADF
	}
	request := call.request(args.ID)
	request.Time = args.Time
	return file.In(request), vfs.CheckRuns(args.Runs, args.PayloadBytes)
}

func (call *crfsCall) writeInPlace(file persist.File, args *crfsproto.Write, space *persist.Space) (xdr.Message, error) {
	if err := call.transfer(func() error { return call.req.PayloadInto(space.Bytes()[:args.PayloadBytes]) }); err != nil {
		return nil, err
	}
	attr, err := file.Commit(space, 0, args.Runs, false)
	call.server.counters.wrote(&call.server.counters.inPlaceWriteBytes, args.PayloadBytes, err)
	return attrResults(attr, err)
}

func (call *crfsCall) read(args *crfsproto.Read) (xdr.Message, error) {
	file, err := call.file(args.ID)
	if err != nil {
		return nil, err
	}
	if !args.Careful && call.server.inPlace(call.conn.peer, args.Length) {
		if data := call.readInPlace(file, args.Range); data != nil {
			return data, nil
		}
	}
	var buffer []byte
	if err := call.transfer(func() (err error) { buffer, err = call.req.Buffer(args.Length); return err }); err != nil {
		return nil, err
	}
	n, err := file.Read(buffer[:args.Length], args.Offset)
	if err != nil {
		call.server.checkpoints.AwaitDamageMarks()
		return nil, err
	}
	call.payload = buffer[:n]
	call.server.counters.stagedReadBytes.Add(uint64(n))
	return &crfsproto.Data{Checks: crfsproto.Checks{{Length: uint32(n), Sum: vfs.Sum(call.payload)}}, PayloadBytes: n}, nil
}

// readInPlace answers from the store's own memory, with the writer's own
// checksums, if the bytes lie there side by side. Otherwise it returns nil.
func (call *crfsCall) readInPlace(file persist.File, r crfsproto.Range) *crfsproto.Data {
	located, err := file.Locate(r.Offset, r.Length, crfsproto.MaxReadRuns)
	if err != nil {
		return nil
	}
	call.pinned = located
	spans := spansOf(located, r.Offset)
	if len(spans) != 1 || spans[0].isHole() || located.End < min(r.Offset+int64(r.Length), located.Attr.Size) {
		return nil
	}
	memory := call.server.store.Medium().Memory()
	checks, err := spans[0].checks(memory)
	if err != nil {
		return nil
	}
	call.payload = spans[0].bytes(memory)
	call.server.counters.inPlaceReadBytes.Add(uint64(len(call.payload)))
	return &crfsproto.Data{Checks: checks, PayloadBytes: len(call.payload)}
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
