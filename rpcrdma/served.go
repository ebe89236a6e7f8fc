package rpcrdma

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/sys/relay"
	"github.com/crfs/crfs/pincache"
)

// servedConn is the serving end of a connection.
type servedConn struct {
	mover
	listener *Listener
	terms    terms
	account  *oncrpc.Account
	handler  oncrpc.Handler
	fast     []pincache.Window
	ctx      context.Context
	cancel   context.CancelCauseFunc
	open     atomic.Bool // conn is set

	// sending is held from choosing a grant until it is sent, so that grants
	// reach the client in the order that they were backed.
	sending sync.Mutex

	mu         sync.Mutex
	spares     int
	unanswered int
	heardAt    time.Duration
}

func newServedConn(l *Listener, agreed terms) *servedConn {
	s := &servedConn{mover: mover{Memory: l.memory, meter: &l.resources.Meter}, listener: l, terms: agreed}
	s.ctx, s.cancel = context.WithCancelCause(l.ctx)
	return s
}

func (s *servedConn) peer(from fabric.Peer) oncrpc.Peer {
	peer := oncrpc.Peer{Transport: "rdma", Addr: from.Addr, Local: from.Local, Exposer: exposer{s}, Disconnect: s.disconnect}
	if p := from.Process; p != nil {
		peer.Transport, peer.Process = "shm", &oncrpc.Auth{Sys: true, UID: p.UID, GID: p.GID, Groups: p.Groups}
	}
	return peer
}

func (s *servedConn) accept(request fabric.Request) (err error) {
	ours := s.listener.offer
	ours.features = s.terms.features
	s.conn, err = request.Accept(ours.encode())
	s.open.Store(err == nil)
	return err
}

// accepted returns the connection, or nil while it is being admitted.
func (s *servedConn) accepted() fabric.Conn {
	if s.open.Load() {
		return s.conn
	}
	return nil
}

// run serves calls until the connection ends, and returns why it did.
func (s *servedConn) run() error {
	closed := make(chan error)
	go func() {
		select {
		case <-s.conn.Done():
			s.cancel(oncrpc.Disconnected(s.conn.Err()))
		case <-s.ctx.Done():
		}
		closed <- s.conn.Close()
	}()
	s.listener.resources.Relay(s.ctx.Done(), s.work)
	err := <-closed
	s.revokeFast()
	return errors.Join(context.Cause(s.ctx), err)
}

// drop ends the connection without waiting.
func (s *servedConn) drop() { s.cancel(oncrpc.Disconnected(errors.New("the server dropped it"))) }

// disconnect is drop, and returns once the peer has lost its access.
func (s *servedConn) disconnect() {
	s.drop()
	if conn := s.accepted(); conn != nil {
		_ = conn.Close() // run reports it
	}
}

// fail ends the connection, and returns the error for the call that found out.
func (s *servedConn) fail(cause error) error {
	s.cancel(oncrpc.Disconnected(cause))
	return oncrpc.Disconnected(cause)
}

// work starts with the turn to receive.
func (s *servedConn) work(turn *relay.Relay) {
	x := &exchange{served: s}
	for {
		isCall, err := x.receive()
		if err != nil {
			_ = s.fail(err) // no call is waiting for it
			return
		}
		switch {
		case !isCall:
		case s.terms.has(featureReadRead):
			x.serve() // which may receive the DONE
		case !turn.Serve(x.request.Kind(), x.transferBytes(), x.serve):
			return
		}
	}
}

// heard counts a message that needs an answer, and checks it had a credit.
func (s *servedConn) heard(at time.Duration) (unanswered int, err error) {
	s.account.Spoke()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.heardAt = at
	if s.unanswered++; s.unanswered > 1+s.spares {
		return 0, errors.New("the peer sent more calls than it has credits")
	}
	return s.unanswered, nil
}

func (s *servedConn) holdsIdleCredits(idleFor time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.spares > 0 && s.unanswered == 0 && oncrpc.Now()-s.heardAt > idleFor
}

// answer sends an encoded message, with a new grant in its header.
func (s *servedConn) answer(requested uint32, message []byte) error {
	// The call may have failed only because the connection is ending. Silence
	// has the client send it again, where a refusal would fail it.
	if s.ctx.Err() != nil {
		return oncrpc.Disconnected(context.Cause(s.ctx))
	}
	wanted := min(max(int(requested), 1), s.listener.resources.Limits.CallsPerConnection)
	if s.terms.has(featureReadRead) {
		wanted = 1
	}
	s.account.BeginTransfer()
	defer s.account.EndTransfer()
	s.sending.Lock()
	defer s.sending.Unlock()

	s.mu.Lock()
	s.unanswered--
	credits := s.listener.receives.regrant(&s.spares, wanted)
	s.mu.Unlock()
	if credits == 1 && wanted > 1 {
		s.listener.revokeIdleCredits()
	}
	setCredits(message, credits)
	if err := s.conn.Send(s.ctx, message, nil, nil); err != nil {
		return s.fail(err)
	}
	return nil
}

// control answers a CONTROL message, and reuses its header to do so.
func (s *servedConn) control(h *header, unanswered int) error {
	request, requested := h.code, h.credits
	h.reset(h.xid, kindControl)
	switch {
	case request == requestFast:
		h.fast = s.lendFast(h.fast)
	case request == requestRest && unanswered > 1:
		return errors.New("the peer came to rest with calls in flight")
	case request == requestRest:
		s.revokeFast()
		s.mu.Lock()
		s.listener.receives.release(0, s.spares)
		s.spares, requested = 0, 1
		s.mu.Unlock()
	}
	return s.answer(requested, h.append(nil))
}
