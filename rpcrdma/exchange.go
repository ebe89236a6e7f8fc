package rpcrdma

import (
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/pincache"
)

func (x *exchange) PayloadBytes() int { return x.payloadBytes }

func (x *exchange) Payload() ([]byte, error) {
	if x.place == inMessage {
		return x.payload, nil
	}
	buffer, err := x.Buffer(x.payloadBytes)
	if err == nil {
		err = x.PayloadInto(buffer)
	}
	if err != nil {
		return nil, err
	}
	x.place, x.payload = inMessage, buffer
	return buffer, nil
}

func (x *exchange) PayloadInto(dst []byte) error {
	switch {
	case x.answered && x.place != inMessage:
		return oncrpc.ErrAnswered
	case len(dst) < x.payloadBytes:
		return x.abort(fmt.Errorf("a payload of %d bytes does not fit in %d", x.payloadBytes, len(dst)))
	case x.place == inReadChunk:
		return x.pull(dst[:x.payloadBytes], x.header.read)
	}
	if err := x.served.meter.Copy(dst, x.payload); err != nil {
		return x.abort(err)
	}
	return nil
}

func (x *exchange) Buffer(sizeBytes int) ([]byte, error) {
	buffer, err := x.served.account.Stage(x.served.ctx, sizeBytes)
	if err != nil {
		return nil, x.abort(err)
	}
	x.staged = append(x.staged, buffer)
	return buffer, nil
}

// abort ends the call for a fault at this end.
func (x *exchange) abort(cause error) error {
	return errors.Join(cause, x.Refuse(oncrpc.Refusal{Code: oncrpc.SystemError}))
}

// lose ends the call and its connection.
func (x *exchange) lose(cause error) error {
	x.answered = true
	return x.served.fail(cause)
}

// transfer runs something that only the peer can bring to an end.
func (x *exchange) transfer(move func() error) error {
	x.served.account.BeginTransfer()
	defer x.served.account.EndTransfer()
	if err := move(); err != nil {
		return x.lose(err)
	}
	return nil
}

func (x *exchange) pull(dst []byte, src chunk) error {
	return x.transfer(func() error { return x.served.pull(x.served.ctx, dst, src) })
}

func (x *exchange) push(dst chunk, src []byte) error {
	return x.transfer(func() error { return x.served.push(x.served.ctx, dst, src) })
}

func (x *exchange) Refuse(why oncrpc.Refusal) error {
	var message [32]byte
	return x.send(oncrpc.AppendRefusal(message[:0], x.header.xid, why), nil, nil)
}

func (x *exchange) Reply(results, payload []byte) error {
	var message [oncrpc.ReplyHeaderBytes]byte
	return x.send(oncrpc.AppendReply(message[:0], x.header.xid), results, payload)
}

// reject answers with an ERROR, and returns why.
func (x *exchange) reject(why error) error {
	h := &x.header
	h.kind, h.code = kindError, codeChunk
	if errors.Is(why, errVersion) {
		h.code = codeVersion
	}
	x.head = h.append(x.head[:0])
	return errors.Join(why, x.answer())
}

func (x *exchange) answer() error {
	x.answered = true
	return x.served.answer(x.header.credits, x.head)
}

// send turns the call's header into the reply's, which echoes every segment
// with the length that was written to it.
func (x *exchange) send(rpcHeader, results, payload []byte) error {
	if x.answered {
		return oncrpc.ErrAnswered
	}
	s, h := x.served, &x.header
	h.kind, h.whole, h.read = kindMessage, h.whole[:0], h.read[:0]
	if len(h.write) > 0 {
		if err := x.fillWriteChunk(payload); err != nil {
			return err
		}
		payload = nil
	} else if len(payload) > 0 && s.terms.has(featureReadRead) {
		return x.offerPayload(rpcHeader, results, payload)
	}
	return x.sendMessage(rpcHeader, results, payload)
}

func (x *exchange) fillWriteChunk(payload []byte) error {
	write := x.header.write
	if len(payload) > write.sizeBytes() {
		return x.reject(fmt.Errorf("%w: a payload of %d bytes passes the write chunk's %d", errChunk, len(payload), write.sizeBytes()))
	}
	write.fill(len(payload))
	x.used.writeChunk = len(payload)
	return x.push(write, payload)
}

func (x *exchange) sendMessage(rpcHeader, results, payload []byte) error {
	s, h := x.served, &x.header
	sizeBytes := len(rpcHeader) + len(results) + padded(len(payload))
	x.head = h.append(x.head[:0])
	fits, roomBytes := len(x.head)+sizeBytes <= s.terms.sendBytes, h.reply.sizeBytes()
	switch {
	case sizeBytes <= roomBytes && len(x.head) <= s.terms.sendBytes && (!fits || s.terms.has(featureLongReplies)):
		message, err := x.appendMessage(make([]byte, 0, sizeBytes), rpcHeader, results, payload)
		if err != nil {
			return x.abort(err)
		}
		return x.sendLong(message)
	case !fits:
		return x.reject(fmt.Errorf("%w: a reply of %d bytes fits neither inline nor the reply chunk's %d", errChunk, sizeBytes, roomBytes))
	case roomBytes > 0:
		h.reply.fill(0)
		x.head = h.append(x.head[:0])
	}
	x.used.inline += len(payload)
	var err error
	if x.head, err = x.appendMessage(x.head, rpcHeader, results, payload); err != nil {
		return x.abort(err)
	}
	return x.answer()
}

// appendMessage copies the payload here, where a fault in its memory can be caught.
func (x *exchange) appendMessage(buf, rpcHeader, results, payload []byte) (_ []byte, err error) {
	buf = append(append(buf, rpcHeader...), results...)
	if start := len(buf); len(payload) > 0 {
		buf = append(buf, make([]byte, padded(len(payload)))...)
		err = x.served.meter.Copy(buf[start:], payload)
	}
	return buf, err
}

func (x *exchange) sendLong(message []byte) error {
	h := &x.header
	h.reply.fill(len(message))
	if err := x.push(h.reply, message); err != nil {
		return err
	}
	h.kind, x.used.longReply = kindNoMessage, len(message)
	x.head = h.append(x.head[:0])
	return x.answer()
}

// offerPayload is the server's half of the Read-Read design: it opens the
// payload to the client, and must keep it so until the client says DONE.
func (x *exchange) offerPayload(rpcHeader, results, payload []byte) error {
	s, h := x.served, &x.header
	window := []pincache.Window{{Memory: payload, Rights: fabric.RemoteRead}}
	err := s.Pins.Grant(s.ctx, s.conn, window)
	if errors.Is(err, fabric.ErrUnregistrable) {
		if window[0].Memory, err = x.Buffer(len(payload)); err != nil {
			return err
		}
		if err = s.meter.Copy(window[0].Memory, payload); err == nil {
			err = s.Pins.Grant(s.ctx, s.conn, window)
		}
	}
	if err != nil {
		return x.abort(err)
	}
	defer s.Pins.Revoke(s.conn, window)
	s.meter.Exposures.Add(1)
	x.used.readChunk += len(payload)
	h.position, h.read = uint32(len(rpcHeader)+len(results)), append(h.read, window[0].Remote)
	if err := x.sendMessage(rpcHeader, results, nil); err != nil {
		return err
	}
	return x.transfer(x.awaitDone)
}

func (x *exchange) awaitDone() error {
	conn := x.served.conn
	message, err := conn.Receive(x.served.ctx)
	if err != nil {
		return err
	}
	defer conn.Release(message)
	if len(message.Bytes) >= fixedBytes {
		if xid, _, k := peek(message.Bytes); k == kindDone && xid == x.header.xid {
			return nil
		}
	}
	return errors.New("the peer owed a DONE and sent something else")
}
