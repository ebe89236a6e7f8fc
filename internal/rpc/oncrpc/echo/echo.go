// Package echo is a small RPC program that keeps one range of memory, for
// testing and measuring transports without a filesystem behind them.
//
//	WRITE   offset | how | payload            →
//	READ    offset | length | how             →  payload
//	ECHO    any bytes                         →  the same bytes
//	EXPOSE  offset | length                   →  key | address | length
//	REVOKE                                    →
package echo

import (
	"encoding/binary"
	"sync"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

const (
	program = 0x20c4f5ec
	version = 1
)

// The procedures.
const (
	ProcNull = iota
	ProcWrite
	ProcRead
	ProcEcho
	ProcExpose
	ProcRevoke
)

// How says how the server moves a payload.
type How uint32

// The ways to move a payload.
const (
	InPlace How = iota // straight to or from the memory
	Staged             // through a buffer of the transport's
)

// Procedure returns the procedure with a number.
func Procedure(number uint32) oncrpc.Procedure {
	return oncrpc.Procedure{Program: program, Version: version, Number: number}
}

// Service serves Memory to everyone. Calls must keep to disjoint ranges.
type Service struct {
	Memory []byte
	// Before, if set, runs ahead of each call, and may block.
	Before func(req *oncrpc.Request)
	// Persist, if set, lets exposed memory be flushed to persistence.
	Persist func(offset, length int) error
	// Admitting, if set, can turn a peer away.
	Admitting func(peer oncrpc.Peer) error
}

// Admit implements oncrpc.Service.
func (s *Service) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	if s.Admitting != nil {
		if err := s.Admitting(peer); err != nil {
			return nil, err
		}
	}
	return &handler{service: s, peer: peer}, nil
}

type handler struct {
	service *Service
	peer    oncrpc.Peer

	mu      sync.Mutex
	windows []oncrpc.Window
}

func words(values ...uint32) []byte {
	return xdr.AppendWords(make([]byte, 0, 4*len(values)), values...)
}

func wordAt(buf []byte, index int) uint32 {
	if len(buf) < 4*index+4 {
		return 0
	}
	return binary.BigEndian.Uint32(buf[4*index:])
}

func (h *handler) PayloadAt(proc oncrpc.Procedure, prefix []byte) (int, bool) {
	return 12, proc == Procedure(ProcWrite) && len(prefix) >= 12
}

func (h *handler) Serve(req *oncrpc.Request) {
	if before := h.service.Before; before != nil {
		before(req)
	}
	_ = h.answer(req) // the transport has told the peer, or ended the connection
}

func (h *handler) answer(req *oncrpc.Request) error {
	switch {
	case req.Program != program:
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.ProgramUnavailable})
	case req.Version != version:
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.VersionMismatch, Low: version, High: version})
	}
	switch req.Number {
	case ProcNull:
		return req.Reply(nil, nil)
	case ProcEcho:
		return req.Reply(req.Args, nil)
	case ProcWrite:
		return h.within(req, req.PayloadBytes(), h.write)
	case ProcRead:
		return h.within(req, int(wordAt(req.Args, 1)), h.read)
	case ProcExpose:
		return h.within(req, int(wordAt(req.Args, 1)), h.expose)
	case ProcRevoke:
		h.Close()
		return req.Reply(nil, nil)
	}
	return req.Refuse(oncrpc.Refusal{Code: oncrpc.ProcedureUnavailable})
}

func (h *handler) within(req *oncrpc.Request, length int, use func(*oncrpc.Request, []byte) error) error {
	offset := int(wordAt(req.Args, 0))
	if offset+length > len(h.service.Memory) {
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.GarbageArgs})
	}
	return use(req, h.service.Memory[offset:offset+length])
}

func (h *handler) write(req *oncrpc.Request, memory []byte) (err error) {
	if How(wordAt(req.Args, 1)) == InPlace {
		err = req.PayloadInto(memory)
	} else {
		var payload []byte
		payload, err = req.Payload()
		copy(memory, payload)
	}
	if err != nil {
		return err
	}
	return req.Reply(nil, nil)
}

func (h *handler) read(req *oncrpc.Request, memory []byte) error {
	if How(wordAt(req.Args, 2)) == Staged {
		buffer, err := req.Buffer(len(memory))
		if err != nil {
			return err
		}
		memory = buffer[:copy(buffer, memory)]
	}
	return req.Reply(words(uint32(len(memory))), memory)
}

func (h *handler) expose(req *oncrpc.Request, memory []byte) error {
	if h.peer.Exposer == nil {
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.ProcedureUnavailable})
	}
	rights := oncrpc.RemoteRead | oncrpc.RemoteWrite
	if h.service.Persist != nil {
		rights |= oncrpc.RemotePersist
	}
	window, err := h.peer.Exposer.Expose(memory, rights, h.service.Persist)
	if err != nil {
		return req.Refuse(oncrpc.Refusal{Code: oncrpc.SystemError})
	}
	h.mu.Lock()
	h.windows = append(h.windows, window)
	h.mu.Unlock()
	r := window.Remote()
	return req.Reply(words(r.Key, uint32(r.Addr>>32), uint32(r.Addr), r.Length), nil)
}

func (h *handler) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, window := range h.windows {
		window.Revoke()
	}
	h.windows = nil
}
