package objects

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

// A node's data server may be another for each job, so it is looked for again this
// often while there is no connection to it. A call waits only so long for that.
const findLocalEvery, findLocalPatience, findLocalTimeout = time.Second, 100 * time.Millisecond, 5 * time.Second

// localServer is the data server on this node.
type localServer struct {
	found  atomic.Uint32 // a vfs.ServerID; 0 if there is none
	sought atomic.Int64  // when, in Unix nanoseconds
}

func (l *localServer) id() vfs.ServerID { return vfs.ServerID(l.found.Load()) }

// Near returns the data server on this node, or 0.
func (c *Client) Near() vfs.ServerID {
	if len(c.options.Local) == 0 {
		return 0
	}
	c.mu.Lock()
	conn := c.server(c.local.id()).conn
	c.mu.Unlock()
	last := c.local.sought.Load()
	if (conn == nil || chans.Closed(conn.Done())) && time.Since(time.Unix(0, last)) > findLocalEvery && c.local.sought.CompareAndSwap(last, time.Now().UnixNano()) {
		done := make(chan struct{})
		go func() {
			defer close(done)
			if was, err := c.local.id(), c.FindLocal(c.life); err != nil && was != 0 {
				c.log.Warn("this node's data server has gone; going on without it", "error", err)
			}
		}()
		chans.Sleep(done, findLocalPatience)
	}
	return c.local.id()
}

// FindLocal learns which data server is on this node. One that answers, and is
// not of this cluster, gives ErrStranger.
func (c *Client) FindLocal(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, findLocalTimeout)
	defer cancel()
	id, err := c.identifyLocal(ctx)
	if was := c.local.found.Swap(uint32(id)); was != uint32(id) {
		c.Refresh()
	}
	return err
}

func (c *Client) identifyLocal(ctx context.Context) (vfs.ServerID, error) {
	urls, err := link.ParseList(strings.Join(c.options.Local, ","))
	if err != nil {
		return 0, err
	}
	var greeting crfsproto.Greeting
	linking := c.options.Link
	linking.Logger = slog.New(slog.DiscardHandler)
	linking.OnConnect = func(ctx context.Context, conn *link.Conn) error {
		call := crfsproto.Call{Proc: crfsproto.ProcHello, Args: &crfsproto.Hello{}, Results: &greeting}
		return call.Send(ctx, conn, crfsproto.ClusterProgram, &crfsproto.Right{})
	}
	asked, err := link.Connect(ctx, urls, linking)
	if err == nil {
		_ = asked.Close() // it cannot fail
	}
	if _, refused := errors.AsType[oncrpc.Refusal](err); refused || err == nil && greeting.Server == vfs.NameServer {
		return 0, fmt.Errorf("%s is no data server: %w", urls[0], ErrStranger)
	} else if err != nil {
		return 0, err
	}
	address, err := c.directory.Address(greeting.Server)
	if err != nil {
		return 0, fmt.Errorf("%s: %s: %w", urls[0], err.Error(), ErrStranger)
	}
	conn, err := Dial(ctx, crfsproto.Address{URLs: c.options.Local, Pass: address.Pass}, c.options)
	if err != nil {
		return 0, err
	}
	conn.Close()
	return greeting.Server, nil
}
