package rpcrdma

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// DialOptions tunes the calling end. Zero is the default.
type DialOptions struct {
	Path Path
	// InlineBytes is the longest SEND, in whole KiB, if the server agrees: 8 KiB.
	InlineBytes int
	// FastBytes is the largest payload for a fast buffer: 32 KiB, or with
	// PathFast all that a buffer holds, 64 KiB.
	FastBytes int
	// Credits is how many calls to ask to have in flight: 64.
	Credits int
	// RestAfter is how long the connection is idle before it gives back its
	// credits and fast buffers: 250 ms.
	RestAfter time.Duration
	// ReadRead asks for the Read-Read design, which allows one call in flight.
	ReadRead bool
}

const maxCredits = 1024

// Check reports whether the options can be used.
func (o DialOptions) Check() error {
	switch {
	case int(o.Path) >= len(pathNames):
		return fmt.Errorf("there is no path %d", o.Path)
	case o.FastBytes < 0 || o.FastBytes > fastPayloadBytes:
		return fmt.Errorf("a fast buffer cannot hold %d bytes; give at most %d", o.FastBytes, fastPayloadBytes)
	case o.Credits < 0 || o.Credits > maxCredits:
		return fmt.Errorf("cannot ask for %d credits; give 1 to %d", o.Credits, maxCredits)
	}
	_, err := offer(o.InlineBytes, 0)
	return err
}

func (o DialOptions) withDefaults() (DialOptions, features) {
	wanted := featureControl
	if o.ReadRead {
		wanted |= featureReadRead
	}
	switch o.Path {
	case PathLong:
		wanted |= featureLongReplies
	case PathFast:
		o.FastBytes = cmp.Or(o.FastBytes, fastPayloadBytes)
	}
	o.FastBytes = cmp.Or(o.FastBytes, 32*kiB)
	o.Credits = cmp.Or(o.Credits, 64)
	o.RestAfter = cmp.Or(o.RestAfter, 250*time.Millisecond)
	return o, wanted
}

// Conn is the calling end of a connection. It is safe for concurrent use.
type Conn struct {
	mover
	options  DialOptions
	terms    terms
	window   window
	loan     borrowing
	progress atomic.Uint64
	// turn holds a token while nobody is receiving.
	turn chan struct{}

	mu      sync.Mutex
	pending map[callKey]*pendingCall
	cause   error
}

// callKey keeps CONTROL messages apart from the XIDs that callers choose.
type callKey struct {
	xid     uint32
	control bool
}

var (
	_ oncrpc.Monitored = (*Conn)(nil)
	_ oncrpc.OneSided  = (*Conn)(nil)
)

// Dial connects to address on a fabric, and counts its traffic in meter.
func Dial(ctx context.Context, on fabric.Fabric, address string, memory Memory, meter *oncrpc.Meter, options DialOptions) (*Conn, error) {
	if err := options.Check(); err != nil {
		return nil, err
	}
	options, wanted := options.withDefaults()
	ours, err := offer(options.InlineBytes, wanted)
	if err != nil {
		return nil, err
	}
	conn, err := on.Dial(ctx, address, ours.encode(), fabric.Queue{MessageBytes: ours.sendBytes, Receives: options.Credits})
	if err != nil {
		return nil, err
	}
	options.Credits = min(options.Credits, conn.Receives())
	c := &Conn{
		mover: mover{Memory: memory, conn: conn, meter: meter}, options: options,
		terms: ours.agree(parseTerms(conn.Private())),
		turn:  make(chan struct{}, 1), pending: map[callKey]*pendingCall{},
	}
	c.turn <- struct{}{}
	c.window.granted = 1
	c.startBorrowing()
	return c, nil
}

func (c *Conn) expect(p *pendingCall) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pending[p.key] != nil {
		return fmt.Errorf("a call with XID %#x is already in flight", p.key.xid)
	}
	c.pending[p.key] = p
	return nil
}

// claim returns the call that key names, to only one of those who ask.
func (c *Conn) claim(key callKey) *pendingCall {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pending[key]
	delete(c.pending, key)
	return p
}

// roundTrip runs send and returns the reply, for the caller to release. After
// a failure to send or to receive, the connection has ended.
func (c *Conn) roundTrip(ctx context.Context, p *pendingCall, send func() error) (reply fabric.Message, err error) {
	if err := c.expect(p); err != nil {
		return reply, err
	}
	if err = send(); err == nil {
		if reply, err = c.await(ctx, p); err == nil {
			c.meter.RoundTrips.Add(1)
			return reply, nil
		}
	}
	if c.claim(p.key) == nil {
		c.conn.Release(<-p.reply)
	}
	return reply, c.abort(ctx, err)
}

// await receives for everyone if nobody else is, until p's own reply is there.
func (c *Conn) await(ctx context.Context, p *pendingCall) (fabric.Message, error) {
	select {
	case <-c.turn:
	default:
		select {
		case <-c.turn:
		case reply := <-p.reply:
			return reply, nil
		case <-ctx.Done():
			return fabric.Message{}, context.Cause(ctx)
		}
	}
	defer func() { c.turn <- struct{}{} }()
	for len(p.reply) == 0 {
		message, err := c.conn.Receive(ctx)
		if err != nil {
			return fabric.Message{}, err
		}
		switch owner := c.ownerOf(message.Bytes); owner {
		case p:
			return message, nil
		case nil:
			c.conn.Release(message)
		default:
			owner.reply <- message
		}
	}
	return <-p.reply, nil
}

// ownerOf claims the call that a message answers, and takes in its grant.
// Grants are absolute, so they must be applied in the order of arrival.
func (c *Conn) ownerOf(message []byte) *pendingCall {
	if len(message) < fixedBytes {
		return nil
	}
	xid, credits, k := peek(message)
	owner := c.claim(callKey{xid: xid, control: k == kindControl})
	if owner != nil {
		c.progress.Add(1)
		c.window.grant(min(max(credits, 1), c.options.Credits))
	}
	return owner
}

// abort ends the connection for a failed operation, and returns its error.
func (c *Conn) abort(ctx context.Context, cause error) error {
	if ctx.Err() != nil {
		cause = oncrpc.Abandoned(ctx)
	}
	_ = c.end(cause) // cause is the error that matters
	return oncrpc.Interrupted(ctx, c.Err())
}

func (c *Conn) end(cause error) error {
	c.mu.Lock()
	if c.cause == nil {
		c.cause = oncrpc.Disconnected(cmp.Or(c.conn.Err(), cause))
	}
	c.mu.Unlock()
	return c.conn.Close()
}

// Close returns once the server can no longer touch this end's memory.
func (c *Conn) Close() error { return c.end(net.ErrClosed) }

// Done is closed once the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.conn.Done() }

// Err returns why the connection ended, or nil.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := cmp.Or(c.cause, c.conn.Err()); err != nil {
		return oncrpc.Disconnected(err)
	}
	return nil
}

// Progress grows with each reply and each finished one-sided operation.
func (c *Conn) Progress() uint64 { return c.progress.Load() }
