package rpcrdma

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// maxLongCallBytes leaves room for the RPC header beside the longest arguments.
const maxLongCallBytes = oncrpc.MaxBodyBytes + pageBytes

// place is where a call's payload is.
type place uint8

const (
	inMessage place = iota
	inFastBuffer
	inReadChunk
)

// exchange receives and answers calls on a connection, one after another.
type exchange struct {
	served  *servedConn
	request oncrpc.Request
	header  header
	// message is a copy of the receive buffer, which is posted again at once: a
	// handler may use its arguments after the reply that returns the credit.
	message []byte
	head    []byte // of the reply
	fault   error  // why the call cannot be run

	place         place
	payload       []byte // unless it is still in a read chunk
	payloadBytes  int
	staged        [][]byte
	reservedBytes int
	used          usage
	answered      bool
}

// receive takes one message, and reports whether it is a call to serve. An
// error ends the connection.
func (x *exchange) receive() (isCall bool, err error) {
	s, h := x.served, &x.header
	if err := x.takeMessage(); err != nil || len(x.message) < minHeaderBytes {
		return false, err
	}
	body, fault := h.parse(x.message)
	if !errors.Is(fault, errVersion) && (h.kind == kindDone || h.kind == kindError) {
		return false, nil
	}
	unanswered, err := s.heard(oncrpc.Now())
	switch {
	case err != nil:
		return false, err
	case fault != nil:
		x.fault = fault
	case h.kind == kindControl && s.terms.has(featureControl):
		return false, s.control(h, unanswered)
	case h.kind == kindMessage && len(h.whole) == 0:
		x.fault = x.parseCall(body)
	case h.kind == kindNoMessage && len(h.whole) > 0 && x.place != inFastBuffer:
		x.fault, x.used.longCall = nil, h.whole.sizeBytes()
	default:
		x.fault = errChunk
	}
	return true, nil
}

func (x *exchange) takeMessage() error {
	s := x.served
	message, err := s.conn.Receive(context.Background()) // closing the connection ends the wait
	if err != nil {
		return err
	}
	defer s.conn.Release(message)
	x.place, x.payload, x.payloadBytes, x.used, x.answered = inMessage, nil, 0, usage{}, false
	head := message.Bytes
	if message.WasWrite {
		x.place = inFastBuffer
		if head, x.payload, err = s.fastCall(message); err != nil {
			return err
		}
	}
	x.message = append(x.message[:0], head...)
	return context.Cause(s.ctx)
}

// parseCall fills the request from an RPC message, and finds its payload.
func (x *exchange) parseCall(message []byte) error {
	h, req := &x.header, &x.request
	if len(message) < 4 || binary.BigEndian.Uint32(message) != h.xid {
		return errChunk
	}
	if err := oncrpc.ParseCall(message, req); err != nil {
		return err
	}
	offset, found := x.served.handler.PayloadAt(req.Procedure, req.Args)
	beside := len(h.read) > 0 || x.place == inFastBuffer
	switch {
	case !found && beside:
		return errChunk
	case !found:
		return nil
	case beside:
		return x.findPayloadBeside(len(message)-len(req.Args), offset)
	}
	var ok bool
	if req.Args, x.payload, ok = oncrpc.SplitPayload(req.Args, offset); !ok {
		return oncrpc.Refusal{Code: oncrpc.GarbageArgs}
	}
	x.payloadBytes, x.used.inline = len(x.payload), len(x.payload)
	x.served.meter.CountCopy(len(x.payload))
	return nil
}

// findPayloadBeside checks that what came beside the message is its payload.
func (x *exchange) findPayloadBeside(argsAt, offset int) error {
	h, req := &x.header, &x.request
	length, ok := oncrpc.PayloadLength(req.Args, offset)
	switch {
	case !ok:
		return errChunk
	case x.place == inFastBuffer:
		if len(h.read) > 0 || length != len(x.payload) {
			return errChunk
		}
		x.used.fast = length
	case int(h.position) != argsAt+offset, h.read.sizeBytes() < length, h.read.sizeBytes() > padded(length):
		return errChunk
	case length > x.served.listener.resources.MaxPayloadBytes():
		return oncrpc.Refusal{Code: oncrpc.GarbageArgs}
	default:
		x.place, x.used.readChunk = inReadChunk, length
	}
	req.Args, x.payloadBytes = req.Args[:offset:offset], length
	return nil
}

// transferBytes returns how much the call may move by RDMA.
func (x *exchange) transferBytes() int {
	h := &x.header
	return h.whole.sizeBytes() + h.read.sizeBytes() + h.write.sizeBytes()
}

func (x *exchange) serve() {
	defer x.release()
	if x.fault == nil && x.header.kind == kindNoMessage {
		x.fault = x.pullCall()
	}
	if x.fault == nil {
		x.request.Exchange = x
		x.served.handler.Serve(&x.request)
		x.fault = oncrpc.Refusal{Code: oncrpc.SystemError}
	}
	if x.answered {
		return
	}
	// A failure to answer has ended the connection.
	if why, ok := errors.AsType[oncrpc.Refusal](x.fault); ok {
		_ = x.Refuse(why)
	} else {
		_ = x.reject(x.fault)
	}
}

func (x *exchange) pullCall() error {
	s, sizeBytes := x.served, x.header.whole.sizeBytes()
	if sizeBytes == 0 || sizeBytes > maxLongCallBytes {
		return errChunk
	}
	if err := s.account.ReserveBody(s.ctx, sizeBytes); err != nil {
		return err
	}
	x.reservedBytes = sizeBytes
	message := make([]byte, sizeBytes)
	if err := x.pull(message, x.header.whole); err != nil {
		return err
	}
	return x.parseCall(message)
}

func (x *exchange) release() {
	account := x.served.account
	for _, buffer := range x.staged {
		account.Unstage(buffer)
	}
	if x.reservedBytes > 0 {
		account.ReleaseBody(x.reservedBytes)
	}
	x.used.count(x.served.meter)
	x.request.Args, x.payload, x.staged, x.reservedBytes = nil, nil, x.staged[:0], 0
}
