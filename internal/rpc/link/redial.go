package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/sys/chans"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	firstRedialDelay = 5 * time.Millisecond
	maxRedialDelay   = 500 * time.Millisecond
	// Once the time-out has passed, only a call hurries the next round.
	expiredRedialDelay = 5 * time.Second
	// A dial that fails within this time is cheap to try again.
	quickRefusal = 250 * time.Millisecond
	// A standby that is not promoted within this time is waiting for an operator.
	maxFailoverWait = 30 * time.Second
)

// dialFirst makes a link's first connection. With one URL, a standby is more
// likely a mistake than a failover.
func (l *Link) dialFirst(ctx context.Context) (*Conn, error) {
	began, timeout := time.Now(), min(l.options.Timeout, maxFailoverWait)
	for delay := time.Duration(0); ; {
		conn, err := l.dialRound(ctx, 0, delay > 0)
		if _, failingOver := errors.AsType[noPrimary](err); !failingOver || len(l.urls) == 1 {
			return conn, err
		}
		if time.Since(began) >= timeout {
			return nil, fmt.Errorf("no server became the primary within %v: %w", timeout, err)
		}
		if delay == 0 {
			l.options.Logger.Warn("no server is the primary; waiting for a failover", "at_most", timeout, "cause", err)
		}
		delay = backOff(delay)
		if !chans.Sleep(ctx.Done(), delay) {
			return nil, fmt.Errorf("%w while waiting for a primary: %w", context.Cause(ctx), err)
		}
	}
}

// maintain replaces each connection that ends, whether or not a call waits:
// a restarted server keeps this client's locks for a short time only.
func (l *Link) maintain(conn *Conn) {
	defer close(l.stopped)
	for pause := time.Duration(0); ; {
		connected := time.Now()
		select {
		case <-conn.Done():
		case <-l.ctx.Done():
		}
		conn.Close()
		if l.ctx.Err() != nil {
			return
		}
		// Connections that end as soon as they are made must not spin.
		if time.Since(connected) > maxRedialDelay {
			pause = 0
		}
		if conn = l.reconnect(conn, pause); conn == nil {
			return
		}
		pause = backOff(pause)
	}
}

func backOff(delay time.Duration) time.Duration {
	return min(max(2*delay, firstRedialDelay), maxRedialDelay)
}

// reconnect returns the successor of lost, or nil if the link has ended.
func (l *Link) reconnect(lost *Conn, delay time.Duration) *Conn {
	since, first, cause := time.Now(), 0, lost.transport.Err()
	if lost.stalled.Load() {
		first, cause = lost.index+1, errors.New("the server stopped answering")
	}
	log := l.options.Logger
	log.Warn("lost the server; reconnecting", "url", lost.URL.String(), "cause", cause)
	l.announce(func(o *outage) { o.since, o.cause = since, cause })
	for round := 0; l.pause(delay, time.Since(since) > l.options.Timeout); round++ {
		conn, err := l.dialRound(l.ctx, first, round > 0)
		if err == nil {
			l.reconnects.Add(1)
			l.announce(func(*outage) { l.current.Store(conn) })
			if away := time.Since(since).Round(time.Millisecond); conn.index == lost.index {
				log.Info("reconnected", "url", conn.URL.String(), "after", away)
			} else {
				log.Warn("fell back to another URL", "from", lost.URL.String(), "url", conn.URL.String(), "after", away)
			}
			return conn
		}
		l.announce(func(o *outage) { o.rounds, o.cause = o.rounds+1, err })
		first, delay = 0, backOff(delay)
	}
	return nil
}

// announce changes what is known of the outage and wakes the waiting calls.
func (l *Link) announce(change func(*outage)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change(&l.outage)
	close(l.outage.changed)
	l.outage.changed = make(chan struct{})
}

// pause waits between rounds, and reports whether the link still lives.
func (l *Link) pause(delay time.Duration, expired bool) bool {
	var demand chan struct{}
	if expired {
		delay, demand = expiredRedialDelay, l.demand
	}
	select {
	case <-time.After(delay):
	case <-demand:
	case <-l.ctx.Done():
	}
	return l.ctx.Err() == nil
}

// dialRound tries each URL once, from first on. A server that is coming back
// may open its ports between two dials; recheck guards against settling for a
// later URL just because of that.
func (l *Link) dialRound(ctx context.Context, first int, recheck bool) (*Conn, error) {
	var failed failures
	quick, answered, refused := true, false, false
	for i := range l.urls {
		began := time.Now()
		conn, err := l.dialOne(ctx, (first+i)%len(l.urls))
		if err == nil && i > 0 && recheck && quick {
			conn.Close()
			return l.dialRound(ctx, first, false)
		}
		if err == nil {
			err = l.prepare(ctx, conn)
		}
		if err == nil {
			if i > 0 && l.current.Load() == nil {
				l.options.Logger.Warn("fell back to another URL", "url", conn.URL.String(), "cause", failed.Error())
			}
			return conn, nil
		}
		if ctx.Err() != nil {
			return nil, err
		}
		failed, quick = append(failed, err), quick && time.Since(began) < quickRefusal
		heard := conn != nil && !conn.stalled.Load()
		answered = answered || heard || errors.Is(err, fabric.ErrRejected)
		refused = refused || heard && !errors.Is(err, ErrStandby) && !errors.Is(err, oncrpc.ErrDisconnected)
	}
	switch {
	case !answered:
		return nil, unanswered{failed}
	case !refused && errors.Is(failed, ErrStandby):
		return nil, noPrimary{failed}
	}
	return nil, failed
}

// noPrimary is a round in which only standbys gave a reason.
type noPrimary struct{ failures }

// unanswered is a round in which no server was heard from.
type unanswered struct{ failures }

func (unanswered) Is(target error) bool { return target == vfs.ErrUnreachable }

func (l *Link) dialOne(ctx context.Context, index int) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(l.options.dialTimeout, l.options.StallTimeout))
	defer cancel()
	transport, err := Dial(ctx, l.urls[index], l.options.DialOptions)
	if err != nil {
		return nil, err
	}
	return &Conn{URL: l.urls[index], link: l, index: index, transport: transport}, nil
}

func (l *Link) prepare(ctx context.Context, conn *Conn) error {
	if l.options.OnConnect == nil {
		return nil
	}
	defer context.AfterFunc(ctx, conn.Close)()
	err := l.options.OnConnect(ctx, conn)
	if err == nil {
		return nil
	}
	conn.Close()
	switch {
	case conn.stalled.Load():
		return fmt.Errorf("%s does not answer; check that it is an NFS or crfs server, and not stopped", conn.URL)
	case errors.Is(err, oncrpc.ErrDisconnected):
		return fmt.Errorf("%s: %w; check that the server admits this host (crfsd serve --allow) and has room for a connection", conn.URL, err)
	}
	return fmt.Errorf("%s: %w", conn.URL, err)
}

// failures is why each URL failed, on one line.
type failures []error

func (f failures) Unwrap() []error { return f }

func (f failures) Error() string {
	texts := make([]string, len(f))
	for i, err := range f {
		texts[i] = err.Error()
	}
	return strings.Join(texts, "; and ")
}
