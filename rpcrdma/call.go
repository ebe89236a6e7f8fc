package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/pincache"
)

// The memory that a call may open to the server.
const (
	payloadWindow = iota
	intoWindow
	longCallWindow
	replyWindow
	windowCount
)

const pageBytes = 4096

// pendingCall is the client's state of one call, from Do until it returns.
type pendingCall struct {
	conn  *Conn
	key   callKey
	call  *oncrpc.Call
	route route
	fast  fastBuffer
	reply chan fabric.Message

	windows [windowCount]pincache.Window
	bounce  []byte // holds every window that is not the caller's own memory

	header    header
	head      []byte
	rpcHeader []byte
}

var pendingCalls = sync.Pool{New: func() any { return &pendingCall{reply: make(chan fabric.Message, 1)} }}

func newPendingCall(c *Conn, key callKey) *pendingCall {
	p := pendingCalls.Get().(*pendingCall)
	p.conn, p.key = c, key
	return p
}

func (p *pendingCall) recycle() {
	p.conn, p.call = nil, nil
	pendingCalls.Put(p)
}

// Do makes a call. It takes a credit, then a fast buffer, then bounce memory,
// then pins; since every call keeps that order, none can deadlock.
func (c *Conn) Do(ctx context.Context, call *oncrpc.Call) (oncrpc.Reply, error) {
	if err := call.Check(ctx); err != nil {
		return oncrpc.Reply{}, err
	}
	p := newPendingCall(c, callKey{xid: call.XID})
	defer p.recycle()
	p.call, p.rpcHeader = call, oncrpc.AppendCall(p.rpcHeader[:0], call)
	p.route = c.choose(call, len(p.rpcHeader))
	if err := c.borrow(ctx, p.route.fast); err != nil {
		return oncrpc.Reply{}, err
	}
	if err := c.takeCredit(ctx); err != nil {
		return oncrpc.Reply{}, err
	}
	defer c.window.release()
	if p.route.fast {
		if p.fast, p.route.fast = c.takeFast(ctx); p.route.fast {
			p.route.readChunk = false
			defer func() { c.loan.freeFast <- p.fast }()
		}
	}
	if p.route != (route{}) {
		defer p.closeWindows()
		if err := p.openWindows(ctx); err != nil {
			return oncrpc.Reply{}, err
		}
	}
	message, err := c.roundTrip(ctx, p, func() error { return p.send(ctx) })
	if err != nil {
		return oncrpc.Reply{}, err
	}
	defer c.conn.Release(message)
	c.Pins.Revoke(c.conn, p.windows[:])
	return p.finish(ctx, message.Bytes)
}

func (p *pendingCall) openWindows(ctx context.Context) error {
	c := p.conn
	err := p.tryWindows(ctx, false)
	if errors.Is(err, fabric.ErrUnregistrable) {
		err = p.bounceWindows(ctx)
	}
	switch {
	case err == nil:
		return nil
	case c.Err() != nil:
		return oncrpc.Interrupted(ctx, c.Err())
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, fabric.ErrLimit):
		return fmt.Errorf("cannot pin the memory of a call (%s); %s", err.Error(), fabric.MemlockRemedy)
	}
	return fmt.Errorf("cannot open the memory of a call to the server: %s", err.Error())
}

// bounceWindows starts again, with none of the caller's own memory.
func (p *pendingCall) bounceWindows(ctx context.Context) error {
	p.closeWindows()
	return p.tryWindows(ctx, true)
}

func (p *pendingCall) tryWindows(ctx context.Context, bounceAll bool) error {
	c, call, r := p.conn, p.call, p.route
	var bounceBytes [windowCount]int
	use := func(window int, memory []byte) {
		if bounceAll || !pincache.Usable(c.conn, memory) {
			bounceBytes[window] = len(memory)
		} else {
			p.windows[window].Memory = memory
		}
	}
	if r.readChunk || r.fast {
		use(payloadWindow, call.Payload)
	}
	if r.writeChunk {
		use(intoWindow, call.Into)
	}
	if r.longCall {
		bounceBytes[longCallWindow] = len(p.rpcHeader) + len(call.Args)
	}
	bounceBytes[replyWindow] = r.replyChunkBytes
	if err := p.carve(ctx, bounceBytes); err != nil {
		return err
	}
	if bounceBytes[payloadWindow] > 0 {
		if err := c.meter.Copy(p.windows[payloadWindow].Memory, call.Payload); err != nil {
			return err
		}
	}
	if whole := p.windows[longCallWindow].Memory; r.longCall {
		copy(whole[copy(whole, p.rpcHeader):], call.Args)
	}
	return p.grant(ctx)
}

// carve gives windows their bounce memory, all from one buffer, so that no call
// holds some while it waits for more.
func (p *pendingCall) carve(ctx context.Context, sizes [windowCount]int) (err error) {
	var starts [windowCount]int
	end := 0
	for i, sizeBytes := range sizes {
		if sizeBytes > 0 {
			starts[i] = (end + pageBytes - 1) &^ (pageBytes - 1)
			end = starts[i] + sizeBytes
		}
	}
	if end == 0 {
		return nil
	}
	if p.bounce, err = p.conn.Bounce.Get(ctx, end); err != nil {
		return err
	}
	for i, sizeBytes := range sizes {
		if sizeBytes > 0 {
			p.windows[i].Memory = p.bounce[starts[i] : starts[i]+sizeBytes]
		}
	}
	return nil
}

func (p *pendingCall) grant(ctx context.Context) error {
	windows := p.windows[:]
	windows[payloadWindow].Rights, windows[longCallWindow].Rights = fabric.RemoteRead, fabric.RemoteRead
	windows[intoWindow].Rights, windows[replyWindow].Rights = fabric.RemoteWrite, fabric.RemoteWrite
	if p.route.fast {
		windows = windows[payloadWindow+1:] // this end writes the payload
	}
	var count uint64
	for i := range windows {
		if len(windows[i].Memory) > 0 {
			count++
		}
	}
	if count == 0 {
		return nil
	}
	p.conn.meter.Exposures.Add(count)
	return p.conn.Pins.Grant(ctx, p.conn.conn, windows)
}

func (p *pendingCall) closeWindows() {
	p.conn.Pins.Revoke(p.conn.conn, p.windows[:])
	if p.bounce != nil {
		p.conn.Bounce.Put(p.bounce)
	}
	p.windows, p.bounce = [windowCount]pincache.Window{}, nil
}

func (p *pendingCall) send(ctx context.Context) error {
	err := p.trySend(ctx)
	// A fast payload is registered only now, and the device may refuse it.
	if errors.Is(err, fabric.ErrUnregistrable) {
		if err = p.bounceWindows(ctx); err == nil {
			err = p.trySend(ctx)
		}
	}
	return err
}

func (p *pendingCall) trySend(ctx context.Context) error {
	c, call, r := p.conn, p.call, p.route
	p.describe()
	p.head = p.header.append(p.head[:0])
	if !r.longCall {
		p.head = append(append(p.head, p.rpcHeader...), call.Args...)
	}
	switch {
	case r.fast:
		return p.sendFast(ctx)
	case r.readChunk:
		return c.conn.Send(ctx, p.head, nil, nil)
	}
	return c.conn.Send(ctx, p.head, call.Payload, oncrpc.Padding(len(call.Payload)))
}

func (p *pendingCall) describe() {
	h, r := &p.header, p.route
	h.reset(p.call.XID, kindMessage)
	h.credits = uint32(p.conn.options.Credits)
	if r.longCall {
		h.kind, h.whole = kindNoMessage, append(h.whole, p.windows[longCallWindow].Remote)
	}
	if r.readChunk {
		h.position, h.read = uint32(len(p.rpcHeader)+len(p.call.Args)), append(h.read, p.windows[payloadWindow].Remote)
	}
	if h.hasWrite = r.writeChunk; h.hasWrite {
		h.write = append(h.write, p.windows[intoWindow].Remote)
	}
	if h.hasReply = r.replyChunkBytes > 0; h.hasReply {
		h.reply = append(h.reply, p.windows[replyWindow].Remote)
	}
}

func (p *pendingCall) sendFast(ctx context.Context) error {
	c, payload := p.conn, p.windows[payloadWindow].Memory
	return c.Pins.WriteImmediate(ctx, c.conn, p.fast.remote, p.head, payload, fastImmediate(p.fast.index, len(p.head)))
}
