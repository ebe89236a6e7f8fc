package echo

import (
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

var lastXID atomic.Uint32

// Call returns a call with a new XID.
func Call(number uint32, args []byte) *oncrpc.Call {
	return &oncrpc.Call{Procedure: Procedure(number), XID: lastXID.Add(1), Args: args}
}

// Write returns a call that stores payload at offset.
func Write(offset int, payload []byte, how How) *oncrpc.Call {
	call := Call(ProcWrite, words(uint32(offset), uint32(how), uint32(len(payload))))
	call.Payload = payload
	return call
}

// Read returns a call that fills into from offset.
func Read(offset int, into []byte, how How) *oncrpc.Call {
	call := Call(ProcRead, words(uint32(offset), uint32(len(into)), uint32(how)))
	call.Into = into
	call.PayloadAt = func(prefix []byte) (int, bool) { return 4, len(prefix) >= 4 }
	return call
}

// Echo returns a call whose results are its arguments.
func Echo(args []byte) *oncrpc.Call {
	call := Call(ProcEcho, args)
	call.MaxResults = len(args)
	return call
}

// Expose returns a call that opens a range until ProcRevoke. See [Exposed].
func Expose(offset, length int) *oncrpc.Call {
	return Call(ProcExpose, words(uint32(offset), uint32(length)))
}

// Exposed decodes the reply to an [Expose].
func Exposed(reply oncrpc.Reply) oncrpc.Remote {
	r := reply.Results
	return oncrpc.Remote{Key: wordAt(r, 0), Addr: uint64(wordAt(r, 1))<<32 | uint64(wordAt(r, 2)), Length: wordAt(r, 3)}
}
