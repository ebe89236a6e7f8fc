package link

import (
	"context"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/rpcrdma"
)

// Conn is one of a Link's connections, watched for stalls. It is safe for
// concurrent use.
type Conn struct {
	URL URL

	link      *Link
	index     int // of URL in the link's list
	transport oncrpc.Monitored

	inFlight atomic.Int64
	watched  atomic.Bool
	probing  atomic.Bool
	stalled  atomic.Bool
}

// Do sets call.XID and makes the call on this connection alone.
func (c *Conn) Do(ctx context.Context, call *oncrpc.Call) (oncrpc.Reply, error) {
	call.XID = c.link.lastXID.Add(1)
	return c.send(ctx, call)
}

func (c *Conn) send(ctx context.Context, call *oncrpc.Call) (oncrpc.Reply, error) {
	defer c.begin().end()
	return c.transport.Do(ctx, call)
}

// Done is closed once the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.transport.Done() }

// Close ends the connection, and the Link goes on to make another.
func (c *Conn) Close() {
	_ = c.transport.Close() // the calls in flight report it
}

func (c *Conn) alive() bool { return !chans.Closed(c.Done()) }

// MaxPayloadBytes returns the largest payload that suits the connection: one
// that takes its forced path, if it has one, and whose memory can be pinned.
func (c *Conn) MaxPayloadBytes() int {
	if rdma, ok := c.transport.(*rpcrdma.Conn); ok {
		return rdma.MaxPayloadBytes()
	}
	return oncrpc.MaxPayloadBytes
}

// OneSided returns the connection's one-sided operations, or nil on TCP.
func (c *Conn) OneSided() oncrpc.OneSided {
	if _, ok := c.transport.(oncrpc.OneSided); !ok {
		return nil
	}
	return oneSided{c}
}

// oneSided puts one-sided operations under the connection's watch.
type oneSided struct{ conn *Conn }

func (o oneSided) transport() oncrpc.OneSided { return o.conn.transport.(oncrpc.OneSided) }

func (o oneSided) NativeFlush() bool { return o.transport().NativeFlush() }

func (o oneSided) Put(ctx context.Context, dst oncrpc.Remote, src []byte) error {
	defer o.conn.begin().end()
	return o.transport().Put(ctx, dst, src)
}

func (o oneSided) Get(ctx context.Context, dst []byte, src oncrpc.Remote) error {
	defer o.conn.begin().end()
	return o.transport().Get(ctx, dst, src)
}

func (o oneSided) FlushVisible(ctx context.Context, r oncrpc.Remote) error {
	defer o.conn.begin().end()
	return o.transport().FlushVisible(ctx, r)
}

func (o oneSided) FlushDurable(ctx context.Context, r oncrpc.Remote) error {
	defer o.conn.begin().end()
	return o.transport().FlushDurable(ctx, r)
}
