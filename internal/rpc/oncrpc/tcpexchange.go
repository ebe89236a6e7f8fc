package oncrpc

import (
	"context"
	"errors"
	"fmt"
)

// shortBodyBytes is the most that arguments take without being accounted for.
const shortBodyBytes = 8 << 10

// ErrAnswered is the error of an Exchange whose call has already ended.
var ErrAnswered = errors.New("the call was already answered")

// streamExchange reads and answers calls on a stream, one after another.
type streamExchange struct {
	stream  *stream
	request Request
	locate  PayloadLocator
	prefix  [prefixBytes]byte
	header  [markBytes + 32]byte

	payload       []byte
	staged        [][]byte
	reservedBytes int
	answered      bool
}

func newStreamExchange(s *stream) *streamExchange {
	x := &streamExchange{stream: s}
	x.locate = func(prefix []byte) (int, bool) { return s.handler.PayloadAt(x.request.Procedure, prefix) }
	return x
}

// read takes in one whole record. An error ends the connection.
func (x *streamExchange) read() (Refusal, error) {
	records, account := x.stream.records, x.stream.account
	if err := records.next(); err != nil {
		return Refusal{}, err
	}
	account.BeginTransfer()
	defer account.EndTransfer()
	err := x.readCall()
	refusal, refused := errors.AsType[Refusal](err)
	if err != nil && !refused {
		return Refusal{}, err
	}
	account.Spoke()
	return refusal, records.skip()
}

func (x *streamExchange) readCall() error {
	records := x.stream.records
	prefix, err := records.extend(x.prefix[:0], prefixBytes)
	if err != nil {
		return err
	}
	if err := ParseCall(prefix, &x.request); err != nil {
		return err
	}
	body, offset, err := x.readArgs()
	if x.request.Args = body; err != nil || offset < 0 {
		return err
	}
	length, ok := PayloadLength(body, offset)
	if !ok || length > x.stream.resources.MaxPayloadBytes() {
		return Refusal{Code: GarbageArgs}
	}
	begun := body[offset:]
	x.request.Args = body[:offset:offset]
	if length <= len(begun) && length < pageBytes {
		x.payload = begun[:length]
		return nil
	}
	if records.atMost(length)+len(begun) < length {
		return Refusal{Code: GarbageArgs}
	}
	x.untimed(func() { x.payload, err = x.stage(length) })
	if err != nil {
		return err
	}
	whole, err := records.readPayload(x.payload, begun)
	if err == nil && !whole {
		return Refusal{Code: GarbageArgs}
	}
	return err
}

func (x *streamExchange) readArgs() (body []byte, offset int, err error) {
	s := x.stream
	body, offset, err = s.records.readBody(x.request.Args, shortBodyBytes, x.locate)
	if !errors.Is(err, errTooLong) {
		return body, offset, err
	}
	sizeBytes := len(body) + s.records.atMost(MaxBodyBytes-len(body))
	x.untimed(func() { err = s.account.ReserveBody(s.ctx, sizeBytes) })
	if err != nil {
		return nil, 0, err
	}
	x.reservedBytes = sizeBytes
	if body, offset, err = s.records.readBody(body, MaxBodyBytes, x.locate); errors.Is(err, errTooLong) {
		err = Refusal{Code: GarbageArgs}
	}
	return body, offset, err
}

// untimed runs a wait, in the middle of a record, that is not the peer's fault.
func (x *streamExchange) untimed(wait func()) {
	x.stream.account.EndTransfer()
	defer x.stream.account.BeginTransfer()
	wait()
}

func (x *streamExchange) stage(sizeBytes int) ([]byte, error) {
	buffer, err := x.stream.account.Stage(x.stream.ctx, sizeBytes)
	if err == nil {
		x.staged = append(x.staged, buffer)
	}
	return buffer, err
}

func (x *streamExchange) serve(refusal Refusal) {
	defer x.release()
	if refusal.Code == 0 {
		x.request.Exchange = x
		x.stream.handler.Serve(&x.request)
		refusal.Code = SystemError
	}
	if !x.answered {
		_ = x.Refuse(refusal) // a failure has ended the connection
	}
}

func (x *streamExchange) release() {
	for _, buffer := range x.staged {
		x.stream.account.Unstage(buffer)
	}
	if x.reservedBytes > 0 {
		x.stream.account.ReleaseBody(x.reservedBytes)
	}
	x.request.Args, x.payload, x.staged, x.reservedBytes, x.answered = nil, nil, x.staged[:0], 0, false
}

func (x *streamExchange) PayloadBytes() int { return len(x.payload) }

func (x *streamExchange) Payload() ([]byte, error) { return x.payload, nil }

func (x *streamExchange) PayloadInto(dst []byte) error {
	if len(dst) < len(x.payload) {
		return x.abort(fmt.Errorf("a payload of %d bytes does not fit in %d", len(x.payload), len(dst)))
	}
	if err := x.stream.resources.Meter.Copy(dst, x.payload); err != nil {
		return x.abort(err)
	}
	return nil
}

func (x *streamExchange) Buffer(sizeBytes int) ([]byte, error) {
	buffer, err := x.stage(sizeBytes)
	if err != nil {
		return nil, x.abort(err)
	}
	return buffer, nil
}

// abort ends the call for a fault at this end.
func (x *streamExchange) abort(cause error) error {
	return errors.Join(cause, x.Refuse(Refusal{Code: SystemError}))
}

func (x *streamExchange) Reply(results, payload []byte) error {
	return x.send(AppendReply(x.header[:markBytes], x.request.XID), results, payload)
}

func (x *streamExchange) Refuse(why Refusal) error {
	return x.send(AppendRefusal(x.header[:markBytes], x.request.XID, why), nil, nil)
}

func (x *streamExchange) send(header, results, payload []byte) error {
	if x.answered {
		return ErrAnswered
	}
	x.answered = true
	s := x.stream
	s.resources.Meter.Stream.Add(len(x.payload) + len(payload))
	s.account.BeginTransfer()
	defer s.account.EndTransfer()
	if s.ctx.Err() != nil {
		return Disconnected(context.Cause(s.ctx))
	}
	if err := s.writer.write(header, results, payload); err != nil {
		s.fail(err)
		return Disconnected(err)
	}
	return nil
}
