package datapath

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

var (
	// ErrGarbage refuses a call whose arguments cannot be decoded.
	ErrGarbage = errors.New("the arguments cannot be decoded")
	// errCallEnded wraps a failure of the transport, after which no reply can be sent.
	errCallEnded = errors.New("the call has ended")
)

// Files finds what a call names, and checks that its caller may use it. It may
// change the offsets in the arguments to those in the file that it returns.
type Files interface {
	FileToRead(*crfsproto.Range) (persist.File, error)
	FileToWrite(*crfsproto.Write) (persist.File, error)
	// Outcome returns the results of a write that has succeeded.
	Outcome(*crfsproto.Write, vfs.Attr) xdr.Message
}

// Call is a call being served. It must be answered.
type Call struct {
	conn  *Conn
	req   *oncrpc.Request
	files Files
	// Working, if set, is lowered for as long as the call waits on its client.
	Working *atomic.Int32

	payload []byte           // of the reply
	pinned  *persist.Located // holds payload in place until it is sent
}

// Call begins to serve a request.
func (c *Conn) Call(req *oncrpc.Request, files Files) Call {
	return Call{conn: c, req: req, files: files}
}

// Handler serves one procedure, for calls of type C. Its results are ignored if
// it also returns an error, and may be nil.
type Handler[C any] func(call C, args *xdr.Codec) (xdr.Message, error)

// Decoded joins a handler to the decoding of its arguments.
func Decoded[C, A any, Args interface {
	*A
	xdr.Message
}](handle func(C, Args) (xdr.Message, error)) Handler[C] {
	return func(call C, encoded *xdr.Codec) (xdr.Message, error) {
		args := Args(new(A))
		if args.Code(encoded); encoded.Err() != nil {
			return nil, ErrGarbage
		}
		return handle(call, args)
	}
}

// Answer sends the outcome. It fails if the transport has ended the call.
func (call *Call) Answer(results xdr.Message, err error) error {
	if call.pinned != nil {
		defer call.pinned.Release()
	}
	switch {
	case errors.Is(err, errCallEnded):
		return err
	case errors.Is(err, ErrGarbage):
		return call.req.Refuse(oncrpc.Refusal{Code: oncrpc.GarbageArgs})
	case errors.Is(err, persist.ErrClosed):
		// The server is stopping. The client will ask its successor.
		call.conn.peer.Disconnect()
		return call.req.Refuse(oncrpc.Refusal{Code: oncrpc.SystemError})
	}
	reply := xdr.Encoder(make([]byte, 0, 256))
	(&crfsproto.Verdict{Err: err}).Code(reply)
	if err != nil {
		return call.req.Reply(reply.Bytes(), nil)
	}
	if results != nil {
		results.Code(reply)
	}
	return call.req.Reply(reply.Bytes(), call.payload)
}

// Await runs a step that waits on the client, and so proves nothing about
// whether it lives.
func (call *Call) Await(step func() error) error {
	if call.Working != nil {
		call.Working.Add(-1)
		defer call.Working.Add(1)
	}
	if err := step(); err != nil {
		return fmt.Errorf("%w: %w", errCallEnded, err)
	}
	return nil
}

// Buffer lends the call memory, until it is answered.
func (call *Call) Buffer(sizeBytes int) (buffer []byte, err error) {
	if err := call.Await(func() (err error) { buffer, err = call.req.Buffer(sizeBytes); return err }); err != nil {
		return nil, err
	}
	return buffer[:sizeBytes], nil
}
