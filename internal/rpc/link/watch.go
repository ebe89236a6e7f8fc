package link

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/sys/chans"
)

// A connection with calls in flight is looked at four times per StallTimeout.
// Silence alone proves nothing, since a call may be slow, so:
//
//	after 1 silent tick    a NULL call on the connection; an answer is progress
//	after 2, 4, ...        a NULL call on a new connection, because the first
//	                       may be queued behind calls that use every credit
//	that one fails too     the link is dead
//	after 12               the server lives but this connection does not
//
// Ticks are counted, not timed, so a client that was itself paused blames no one.
const (
	ticksPerTimeout = 4
	maxSilentTicks  = 3 * ticksPerTimeout
	maxSlowDrops    = 6
)

// nullProcedure is NFSv3's. A server without that program refuses it, which is
// as good an answer.
var nullProcedure = oncrpc.Procedure{Program: 100003, Version: 3}

func (c *Conn) begin() *Conn {
	c.inFlight.Add(1)
	if !c.watched.Load() && c.watched.CompareAndSwap(false, true) {
		go c.watch()
	}
	return c
}

func (c *Conn) end() { c.inFlight.Add(-1) }

// watch runs while calls are in flight, so an idle link never wakes.
func (c *Conn) watch() {
	tick := c.link.options.StallTimeout / ticksPerTimeout
	for silentTicks, seen := 0, c.transport.Progress(); ; {
		if !chans.Sleep(c.Done(), tick) {
			return
		}
		if c.inFlight.Load() == 0 {
			c.watched.Store(false)
			if c.inFlight.Load() == 0 || !c.watched.CompareAndSwap(false, true) {
				return
			}
		}
		if progress := c.transport.Progress(); progress != seen {
			silentTicks, seen = 0, progress
			continue
		}
		silentTicks++
		if c.hasStalled(silentTicks, tick) && c.transport.Progress() == seen {
			c.stalled.Store(true)
			c.link.stalls.Add(1)
			c.Close()
			return
		}
	}
}

func (c *Conn) hasStalled(silentTicks int, tick time.Duration) bool {
	slowDrops := &c.link.slowDrops
	switch {
	case silentTicks == 1 && c.probing.CompareAndSwap(false, true):
		go func() {
			defer c.probing.Store(false)
			if c.answers(context.Background(), c.transport) {
				slowDrops.Store(0)
			}
		}()
	case silentTicks >= maxSilentTicks<<min(slowDrops.Load(), maxSlowDrops):
		slowDrops.Add(1)
		return true
	case silentTicks%2 == 0:
		return !c.serverAnswers(cmp.Or(c.link.options.probeTimeout, 2*tick))
	}
	return false
}

func (c *Conn) serverAnswers(within time.Duration) bool {
	ctx, cancel := context.WithTimeout(c.link.ctx, within)
	defer cancel()
	options := c.link.options.DialOptions
	options.Meter = nil
	probe, err := Dial(ctx, c.URL, options)
	if err != nil {
		<-ctx.Done() // a server at its limit of connections may yet answer on the old one
		return false
	}
	defer func() { _ = probe.Close() }() // it carried nothing
	return c.answers(ctx, probe)
}

func (c *Conn) answers(ctx context.Context, transport oncrpc.Conn) bool {
	_, err := transport.Do(ctx, &oncrpc.Call{Procedure: nullProcedure, XID: c.link.lastXID.Add(1)})
	_, refused := errors.AsType[oncrpc.Refusal](err)
	return err == nil || refused
}
