package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium"
)

const (
	pingsPerTimeout = 5
	// timeoutsPerOperation is the wait for a mirror that answers pings but
	// whose medium is slow.
	timeoutsPerOperation = 6
	// paddedCopyBytes is up to where a copy costs less than a second RDMA WRITE.
	paddedCopyBytes = 16 << 10
)

// outbound is the primary's connection to its mirror. Any failure ends it.
type outbound struct {
	copy       *Copy
	conn       oncrpc.Conn
	oneSided   oncrpc.OneSided // nil unless the mirror's medium can be exposed
	helloReply helloReply
	format     uint32 // the newest that the mirror's server opens
	native     bool   // FLUSH makes placed bytes durable

	ctx context.Context
	end context.CancelCauseFunc

	windowsMu sync.Mutex
	windows   map[word]oncrpc.Remote
}

// extent is bytes that were written, and how they went to the mirror.
type extent struct {
	medium.Range
	placed bool // by RDMA WRITE, unseen by the mirror's processor
}

// connect says hello, to a server that opens the store's format. The connection
// lasts no longer than ctx.
func (c *Copy) connect(ctx context.Context, within time.Duration, format uint32) (*outbound, error) {
	greeting, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	conn, err := c.dial(greeting)
	if err != nil {
		return nil, err
	}
	label := c.Label()
	h := hello{NewID(), label.Node, label.Pair, label.Epoch, label.SizeBytes, c.medium.Info().Align, c.options.Arbitrated}
	c.token.Store(&h.token)
	defer c.token.Store(nil)
	out := &outbound{copy: c, conn: conn, windows: map[word]oncrpc.Remote{}}
	if out.format, err = askFormat(greeting, conn, format); err == nil {
		err = exchange(greeting, conn, &oncrpc.Call{}, procHello, &h, &out.helloReply)
	}
	if err == nil && out.helloReply.superseded {
		err = ErrSuperseded
	}
	if err != nil {
		_ = conn.Close() // err says more
		return nil, err
	}
	if oneSided, ok := conn.(oncrpc.OneSided); ok && out.helloReply.exposable {
		out.oneSided, out.native = oneSided, out.helloReply.persists && oneSided.NativeFlush()
	}
	out.ctx, out.end = context.WithCancelCause(ctx)
	return out, nil
}

// watch pings until the connection ends, closes it, and returns when the
// mirror last answered.
func (o *outbound) watch() (heard time.Time) {
	defer func() { _ = o.conn.Close() }() // the cause is in o.ctx
	timeout := o.copy.options.Timeout
	for heard = time.Now(); ; {
		select {
		case <-o.ctx.Done():
			return heard
		case <-o.conn.Done():
			o.end(oncrpc.ErrDisconnected)
		case <-time.After(timeout / pingsPerTimeout):
			ctx, cancel := context.WithTimeout(o.ctx, timeout-timeout/pingsPerTimeout)
			if err := exchange(ctx, o.conn, &oncrpc.Call{}, procPing, xdr.Void{}, xdr.Void{}); err == nil {
				heard = time.Now()
			} else if o.ctx.Err() == nil && ctx.Err() != nil {
				o.end(fmt.Errorf("no answer for %v", timeout))
			} else {
				o.end(err)
			}
			cancel()
		}
	}
}

// do runs one operation, whose failure ends the connection.
func (o *outbound) do(operation func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(o.ctx, timeoutsPerOperation*o.copy.options.Timeout)
	defer cancel()
	if o.ctx.Err() == nil {
		err := operation(ctx)
		if err == nil {
			return nil
		}
		o.end(err)
	}
	return context.Cause(o.ctx)
}

func (o *outbound) call(number uint32, args, results xdr.Message) error {
	return o.do(func(ctx context.Context) error { return exchange(ctx, o.conn, &oncrpc.Call{}, number, args, results) })
}

func (o *outbound) mark(role Role) error { return o.call(procMark, new(word(role)), xdr.Void{}) }

// window returns the mirror's memory for a range that lies in one window, or
// false if the range must travel as a payload.
func (o *outbound) window(r medium.Range) (oncrpc.Remote, bool) {
	if o.oneSided == nil {
		return oncrpc.Remote{}, false
	}
	index := word(r.Offset / windowBytes)
	whole := windowAt(index, o.copy.Label().SizeBytes)
	o.windowsMu.Lock()
	defer o.windowsMu.Unlock()
	remote, asked := o.windows[index]
	if !asked {
		var g grant
		if o.call(procExpose, &index, &g) == nil && int64(g.Length) == whole.Length {
			remote = g.Remote
		}
		o.windows[index] = remote
	}
	return remote.Slice(int(r.Offset-whole.Offset), int(r.Length)), remote.Length > 0
}

// send forwards a write, and appends to sent what a flush must then cover.
func (o *outbound) send(sent []extent, data []byte, offset int64, pad bool) ([]extent, error) {
	for len(data) > 0 {
		piece := data[:min(int64(len(data)), windowBytes-offset%windowBytes)]
		e := extent{Range: medium.Range{Offset: offset, Length: int64(len(piece))}}
		if pad {
			e.Range = o.copy.medium.Info().Units(e.Offset, e.Length)
		}
		remote, placed := o.window(e.Range)
		err := o.do(func(ctx context.Context) error {
			if placed {
				return o.place(ctx, remote, piece)
			}
			return o.sendAsPayloads(ctx, piece, offset, pad)
		})
		if err != nil {
			return sent, err
		}
		e.placed = placed
		sent, data, offset = append(sent, e), data[len(piece):], offset+int64(len(piece))
	}
	return sent, nil
}

// place fills dst with data and then zeros, by RDMA WRITE.
func (o *outbound) place(ctx context.Context, dst oncrpc.Remote, data []byte) error {
	o.copy.counts.placedBytes.Add(uint64(len(data)))
	if len(data) == int(dst.Length) {
		return o.oneSided.Put(ctx, dst, data)
	}
	if len(data) > paddedCopyBytes {
		whole := len(data) &^ int(o.copy.medium.Info().Align-1)
		if err := o.oneSided.Put(ctx, dst.Slice(0, whole), data[:whole]); err != nil {
			return err
		}
		dst, data = dst.Slice(whole, int(dst.Length)-whole), data[whole:]
	}
	padded := make([]byte, dst.Length)
	copy(padded, data)
	return o.oneSided.Put(ctx, dst, padded)
}

// maxPayloadBytes is less than a piece where little memory may be pinned.
func (o *outbound) maxPayloadBytes() int {
	if limited, ok := o.conn.(interface{ MaxPayloadBytes() int }); ok {
		align := int(o.copy.medium.Info().Align)
		return max(min(pieceBytes, limited.MaxPayloadBytes()&^(align-1)), align)
	}
	return pieceBytes
}

// sendAsPayloads sends data as the payloads of calls.
func (o *outbound) sendAsPayloads(ctx context.Context, data []byte, offset int64, pad bool) error {
	o.copy.counts.carriedBytes.Add(uint64(len(data)))
	for piece := range slices.Chunk(data, o.maxPayloadBytes()) {
		if err := exchange(ctx, o.conn, &oncrpc.Call{Payload: piece}, procWrite, &write{offset, pad, uint32(len(piece))}, xdr.Void{}); err != nil {
			return err
		}
		offset += int64(len(piece))
	}
	return nil
}

// flush makes durable on the mirror what send has sent.
func (o *outbound) flush(sent []extent) error {
	placed, carried := placedRanges(sent)
	if o.native && !carried && len(placed) > 0 {
		for _, r := range placed {
			remote, _ := o.window(r)
			if err := o.do(func(ctx context.Context) error { return o.oneSided.FlushDurable(ctx, remote) }); err != nil {
				return err
			}
			o.copy.counts.nativeFlushes.Add(1)
		}
		return nil
	}
	for first := true; first || len(placed) > 0; first = false {
		batch := flush(placed[:min(len(placed), maxFlushRanges)])
		if err := o.call(procFlush, &batch, xdr.Void{}); err != nil {
			return err
		}
		o.copy.counts.requestedFlushes.Add(1)
		placed = placed[len(batch):]
	}
	return nil
}

// placedRanges joins the placed extents that touch within a window, and reports
// whether there are others.
func placedRanges(sent []extent) (placed []medium.Range, carried bool) {
	slices.SortFunc(sent, func(a, b extent) int { return cmp.Compare(a.Offset, b.Offset) })
	for _, e := range sent {
		switch last := len(placed) - 1; {
		case !e.placed:
			carried = true
		case last >= 0 && e.Offset <= placed[last].End() && e.Offset/windowBytes == placed[last].Offset/windowBytes:
			placed[last].Length = max(placed[last].End(), e.End()) - placed[last].Offset
		default:
			placed = append(placed, e.Range)
		}
	}
	return placed, carried
}

func (o *outbound) sums(args sumsArgs) (sums checksums, err error) {
	if err = o.call(procSums, &args, &sums); err == nil && len(sums) != len(args.ranges) {
		err = errors.New("the mirror sent the wrong number of checksums")
	}
	return sums, err
}

// read fetches the mirror's bytes. That the mirror cannot read them is no reason
// to give it up, so this goes around do.
func (o *outbound) read(into []byte, offset int64) error {
	ctx, cancel := context.WithTimeout(o.ctx, timeoutsPerOperation*o.copy.options.Timeout)
	defer cancel()
	for piece := range slices.Chunk(into, o.maxPayloadBytes()) {
		call := &oncrpc.Call{Into: piece, PayloadAt: readPayloadAt}
		if err := exchange(ctx, o.conn, call, procRead, &span{offset, int64(len(piece))}, new(word)); err != nil {
			return err
		}
		offset += int64(len(piece))
	}
	return nil
}
