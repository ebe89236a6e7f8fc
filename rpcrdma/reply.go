package rpcrdma

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/sys/offheap"
)

func badReply(why string) error { return fmt.Errorf("%w: %s", oncrpc.ErrBadReply, why) }

// finish turns a message into the call's reply. The windows are revoked, so
// what the server wrote into them can no longer change.
func (p *pendingCall) finish(ctx context.Context, message []byte) (oncrpc.Reply, error) {
	used := p.sent()
	defer func() { used.count(p.conn.meter) }()
	body, err := p.replyBody(message, &used)
	if err != nil {
		return oncrpc.Reply{}, err
	}
	xid, results, err := oncrpc.ParseReply(body)
	switch {
	case errors.Is(err, oncrpc.ErrMalformed):
		return oncrpc.Reply{}, badReply(err.Error())
	case xid != p.call.XID:
		return oncrpc.Reply{}, badReply("its two XIDs differ")
	case err != nil:
		return oncrpc.Reply{}, err
	}
	offset, found := 0, false
	if p.call.PayloadAt != nil {
		offset, found = p.call.PayloadAt(results)
	}
	if !found {
		return oncrpc.Reply{Results: bytes.Clone(results)}, nil
	}
	length, ok := oncrpc.PayloadLength(results, offset)
	if !ok || length > len(p.call.Into) {
		return oncrpc.Reply{}, badReply(fmt.Sprintf("its payload of %d bytes passes the %d asked for", length, len(p.call.Into)))
	}
	reply := oncrpc.Reply{Results: bytes.Clone(results[:offset]), PayloadBytes: length}
	if err := p.takePayload(ctx, p.call.Into[:length], results[offset:], &used); err != nil {
		return oncrpc.Reply{}, err
	}
	return reply, nil
}

func (p *pendingCall) sent() (used usage) {
	switch payloadBytes := len(p.call.Payload); {
	case p.route.fast:
		used.fast = payloadBytes
	case p.route.readChunk:
		used.readChunk = payloadBytes
	default:
		used.inline = payloadBytes
	}
	used.longCall = len(p.windows[longCallWindow].Memory)
	return used
}

// replyBody checks the transport's header and returns the RPC message.
func (p *pendingCall) replyBody(message []byte, used *usage) ([]byte, error) {
	h := &p.header
	body, err := h.parse(message)
	replyChunk := p.windows[replyWindow].Memory
	switch {
	case err != nil:
		return nil, badReply(err.Error())
	case h.kind == kindError && h.code == codeVersion:
		return nil, badReply("the server does not speak RPC-over-RDMA version 1")
	case h.kind == kindError:
		return nil, badReply("the server could not use the call's chunks, or its reply did not fit them")
	case len(h.whole) > 0, len(h.read) > 0 && !p.conn.terms.has(featureReadRead):
		return nil, badReply("it has a read list")
	case h.write.sizeBytes() > padded(len(p.windows[intoWindow].Memory)), h.reply.sizeBytes() > len(replyChunk):
		return nil, badReply("it fills a chunk past its end")
	case h.kind == kindMessage && h.reply.sizeBytes() == 0:
		return body, nil
	case h.kind == kindNoMessage && h.reply.sizeBytes() > 0:
		used.longReply = h.reply.sizeBytes()
		return replyChunk[:used.longReply], nil
	}
	return nil, badReply("its kind does not match its chunks")
}

// takePayload fills dst from wherever the server put the bytes.
func (p *pendingCall) takePayload(ctx context.Context, dst, inline []byte, used *usage) error {
	c, h := p.conn, &p.header
	switch written := h.write.sizeBytes(); {
	case len(h.read) > 0:
		used.readChunk += len(dst)
		return p.pullPayload(ctx, dst)
	case written > 0 && written != len(dst) && written != padded(len(dst)):
		return badReply("its payload and its write chunk differ in length")
	case written > 0:
		used.writeChunk = len(dst)
		if placed := p.windows[intoWindow].Memory; offheap.Address(placed) != offheap.Address(p.call.Into) {
			return c.meter.Copy(dst, placed)
		}
	case len(inline) < len(dst):
		return badReply("its payload ends early")
	default:
		used.inline += len(dst)
		return c.meter.Copy(dst, inline)
	}
	return nil
}

// pullPayload is the client's half of the Read-Read design.
func (p *pendingCall) pullPayload(ctx context.Context, dst []byte) error {
	c := p.conn
	if p.header.read.sizeBytes() != len(dst) {
		return c.abort(ctx, badReply("its payload and its read chunk differ in length"))
	}
	p.closeWindows() // pulling may need bounce memory of its own
	err := c.pull(ctx, dst, p.header.read)
	if err == nil {
		p.header.reset(p.call.XID, kindDone)
		err = c.conn.Send(ctx, p.header.append(p.head[:0]), nil, nil)
	}
	if err != nil {
		return c.abort(ctx, err)
	}
	return nil
}
