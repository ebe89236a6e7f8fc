package link

import (
	"context"
	"time"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// With the default StallTimeout this is the minute that NFS clients usually wait.
const stallsPerAnswer = 12

// DoForeign makes a call, with one XID on as many connections as that takes, to a
// server that is not crfs's. Such a server differs in two ways.
//
// It may drop a call and go on answering others, and counts on the client to
// ask again. RPC-over-RDMA allows that only on a new connection, so a call that
// stays unanswered ends its connection, after twice as long each time.
//
// It cannot make a call take effect once. If resent is set, the reply may
// describe the world that an earlier copy of the call left.
func (l *Link) DoForeign(ctx context.Context, call *oncrpc.Call) (reply oncrpc.Reply, resent bool, err error) {
	call.XID = l.lastXID.Add(1)
	sends, timeout := 0, stallsPerAnswer*l.options.StallTimeout
	err = l.Run(ctx, func(conn *Conn) (err error) {
		sends++
		overdue := time.AfterFunc(timeout, conn.Close)
		if reply, err = conn.send(ctx, call); !overdue.Stop() {
			timeout *= 2
		}
		return err
	})
	return reply, sends > 1, err
}
