package rpcrdma

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// borrowing is what a client has on loan from a crfs server: credits beyond the
// first, and fast buffers. It asks for them as they are needed and gives them
// back when it falls idle. The server cannot take them: it never knows whether
// a call is already on its way.
type borrowing struct {
	// busy is held through a CONTROL exchange, and guards askedAt.
	busy      chan struct{}
	askedAt   time.Time
	idleTimer *time.Timer
	resting   atomic.Bool
	hasFast   atomic.Bool
	freeFast  chan fastBuffer
}

type fastBuffer struct {
	index  int
	remote fabric.Remote
}

func (c *Conn) startBorrowing() {
	c.loan.busy = make(chan struct{}, 1)
	c.loan.freeFast = make(chan fastBuffer, maxFastPerConn)
	c.loan.resting.Store(c.terms.has(featureControl))
	c.loan.idleTimer = time.AfterFunc(time.Hour, c.releaseIfIdle)
	c.loan.idleTimer.Stop()
}

// borrow asks for what the next call needs. A resting connection renews its
// credits first, or one slow call would hold up all that follow it.
func (c *Conn) borrow(ctx context.Context, fast bool) error {
	loan := &c.loan
	if !loan.resting.Load() && (!fast || loan.hasFast.Load()) {
		return nil
	}
	select {
	case loan.busy <- struct{}{}:
		defer func() { <-loan.busy }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	request := uint32(requestCredits)
	if fast && !loan.hasFast.Load() && time.Since(loan.askedAt) > c.options.RestAfter {
		request, loan.askedAt = requestFast, time.Now()
	} else if !loan.resting.Load() {
		return nil
	}
	if err := c.takeCredit(ctx); err != nil {
		return err
	}
	defer c.window.release()
	defer loan.resting.Store(false)
	return c.control(ctx, request)
}

func (c *Conn) releaseIfIdle() {
	loan := &c.loan
	loan.busy <- struct{}{}
	defer func() { <-loan.busy }()
	if c.Err() != nil {
		return
	}
	if !c.window.shrinkIfIdle() {
		loan.idleTimer.Reset(c.options.RestAfter)
		return
	}
	defer c.window.release()
	loan.resting.Store(true)
	loan.hasFast.Store(false)
	loan.askedAt = time.Time{}
	for len(loan.freeFast) > 0 {
		<-loan.freeFast
	}
	_ = c.control(context.Background(), requestRest) // a failure has ended the connection
}

// control makes a CONTROL exchange. The caller holds busy and a credit.
func (c *Conn) control(ctx context.Context, request uint32) error {
	p := newPendingCall(c, callKey{control: true})
	defer p.recycle()
	p.header.reset(0, kindControl)
	p.header.credits, p.header.code = uint32(c.options.Credits), request
	reply, err := c.roundTrip(ctx, p, func() error {
		p.head = p.header.append(p.head[:0])
		return c.conn.Send(ctx, p.head, nil, nil)
	})
	if err != nil {
		return err
	}
	defer c.conn.Release(reply)
	lent := &p.header
	if _, err := lent.parse(reply.Bytes); err != nil || len(lent.fast) > maxFastPerConn || len(lent.fast) > 0 && request != requestFast {
		return c.abort(ctx, fmt.Errorf("%w: a bad CONTROL message", oncrpc.ErrMalformed))
	}
	for index, remote := range lent.fast {
		c.loan.freeFast <- fastBuffer{index: index, remote: remote}
		c.loan.hasFast.Store(true)
	}
	return nil
}

// takeFast returns a free fast buffer, if there is one. Only a forced path
// waits for it. The caller holds a credit, so the connection cannot rest.
func (c *Conn) takeFast(ctx context.Context) (buffer fastBuffer, ok bool) {
	if c.options.Path == PathFast && c.loan.hasFast.Load() {
		select {
		case buffer = <-c.loan.freeFast:
			return buffer, true
		case <-ctx.Done():
			return buffer, false
		}
	}
	select {
	case buffer = <-c.loan.freeFast:
		return buffer, true
	default:
		return buffer, false
	}
}
