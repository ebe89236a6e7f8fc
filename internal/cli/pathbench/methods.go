package pathbench

import (
	"context"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/rpcrdma"
)

const opWrite, opRead = "write", "read"

// method is one way to move a payload.
type method struct {
	op, name   string
	path       rpcrdma.Path
	readRead   bool
	uncached   bool // register for each I/O
	direct     bool
	needsFlush bool
	prepare    func(p *pair, local []byte) transfer
}

type transfer func(ctx context.Context) error

var methods = []method{
	{op: opWrite, name: "inline", path: rpcrdma.PathInline, prepare: write},
	{op: opWrite, name: "fast buffer", path: rpcrdma.PathFast, prepare: write},
	{op: opWrite, name: "read chunk", path: rpcrdma.PathChunk, prepare: write},
	{op: opWrite, name: "read chunk, no pin cache", path: rpcrdma.PathChunk, uncached: true, prepare: write},
	{op: opWrite, name: "long call and reply", path: rpcrdma.PathLong, prepare: write},
	{op: opWrite, name: "direct, FLUSH", direct: true, needsFlush: true, prepare: putAndFlush},
	{op: opWrite, name: "direct, flush by request", direct: true, prepare: putAndCall},
	{op: opRead, name: "inline", path: rpcrdma.PathInline, prepare: read},
	{op: opRead, name: "write chunk (Read-Write)", path: rpcrdma.PathChunk, prepare: read},
	{op: opRead, name: "read chunk (Read-Read)", readRead: true, prepare: read},
	{op: opRead, name: "write chunk, no pin cache", path: rpcrdma.PathChunk, uncached: true, prepare: read},
	{op: opRead, name: "direct", direct: true, prepare: get},
}

func write(p *pair, local []byte) transfer { return p.repeat(echo.Write(0, local, echo.InPlace)) }

func read(p *pair, local []byte) transfer { return p.repeat(echo.Read(0, local, echo.InPlace)) }

func (p *pair) repeat(call *oncrpc.Call) transfer {
	return func(ctx context.Context) error {
		call.XID++
		_, err := p.conn.Do(ctx, call)
		return err
	}
}

// putAndFlush flushes for visibility, since a device persists only pmem.
func putAndFlush(p *pair, local []byte) transfer {
	return p.putThen(local, func(ctx context.Context) error { return p.conn.FlushVisible(ctx, p.exposed.Slice(0, len(local))) })
}

func putAndCall(p *pair, local []byte) transfer {
	return p.putThen(local, p.repeat(echo.Call(echo.ProcNull, nil)))
}

func (p *pair) putThen(local []byte, flush transfer) transfer {
	return func(ctx context.Context) error {
		if err := p.conn.Put(ctx, p.exposed, local); err != nil {
			return err
		}
		return flush(ctx)
	}
}

func get(p *pair, local []byte) transfer {
	return func(ctx context.Context) error { return p.conn.Get(ctx, local, p.exposed) }
}
