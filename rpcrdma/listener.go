package rpcrdma

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// idleCreditFactor times Limits.Patience is how long an idle connection may
// keep spare credits while others go without.
const idleCreditFactor = 10

// ListenOptions tunes the serving end. Zero is the default.
type ListenOptions struct {
	// SpareReceives is how many receives are posted, beyond one for each
	// connection that the limits allow, to grant as credits: 512.
	SpareReceives int
	// FastBuffers is how many the connections share: 256, of 68 KiB each.
	FastBuffers int
	// ReadRead allows the Read-Read design to clients that ask for it.
	ReadRead bool
	Logger   *slog.Logger
}

// Listener serves a Service on a fabric.
type Listener struct {
	listener  fabric.Listener
	service   oncrpc.Service
	memory    Memory
	resources *oncrpc.Resources
	log       *slog.Logger
	offer     terms
	receives  receivePool
	fast      *fastPool

	ctx      context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup
	sweptAt  atomic.Int64
	recalled atomic.Uint64

	mu    sync.Mutex
	conns map[*servedConn]struct{}
}

// ListenerStats describes what a listener has promised.
type ListenerStats struct {
	Receives        int64  `json:"receives" help:"Buffers in the shared receive queue."`
	Promised        int64  `json:"receives_promised" help:"Receives that are reserved or granted as credits."`
	PeakPromised    int64  `json:"receives_promised_peak" help:"Most receives ever promised at once."`
	FastBuffers     int64  `json:"fast_buffers" help:"Size of the pool of fast buffers."`
	FastBuffersLent int64  `json:"fast_buffers_lent" help:"Fast buffers that clients hold."`
	Recalled        uint64 `json:"idle_connections_closed_total" help:"Idle connections closed to get their credits back."`
}

// Listen starts to serve at address on a fabric.
func Listen(on fabric.Fabric, address string, service oncrpc.Service, memory Memory, resources *oncrpc.Resources, options ListenOptions) (*Listener, error) {
	allowed := featureControl | featureLongReplies
	if options.ReadRead {
		allowed |= featureReadRead
	}
	ours, err := offer(defaultInlineBytes, allowed)
	if err != nil {
		return nil, err
	}
	if min(options.SpareReceives, options.FastBuffers) < 0 {
		return nil, errors.New("counts of receives and fast buffers cannot be negative; use 0 for the default")
	}
	l := &Listener{
		service: service, memory: memory, resources: resources, log: cmp.Or(options.Logger, slog.Default()),
		offer: ours, conns: map[*servedConn]struct{}{},
	}
	if l.fast, err = newFastPool(cmp.Or(options.FastBuffers, 256)); err != nil {
		return nil, err
	}
	limits := resources.Limits
	spares := min(cmp.Or(options.SpareReceives, 512), limits.Connections*limits.CallsPerConnection)
	queue := fabric.Queue{
		MessageBytes: ours.sendBytes, Receives: limits.Connections*ours.reservedReceives() + spares,
		ReceivesPerConn: limits.CallsPerConnection + 1,
	}
	if l.listener, err = on.Listen(address, queue); err != nil {
		return nil, errors.Join(err, l.fast.arena.Close())
	}
	if posted := l.listener.Receives(); posted >= queue.Receives {
		l.receives.init(posted, spares)
	} else {
		l.receives.init(posted, min(spares, posted/2))
		l.log.Warn("fewer RDMA connections fit than the limit allows; "+fabric.MemlockRemedy, "connections", l.receives.reserved)
	}
	l.ctx, l.stop = context.WithCancel(context.Background())
	l.running.Go(func() { oncrpc.AcceptAll(l.listener.Accept, l.serve, &l.running, l.log) })
	return l, nil
}

// Addr returns an address that Dial takes.
func (l *Listener) Addr() string { return l.listener.Addr() }

// Stats returns what is promised now.
func (l *Listener) Stats() ListenerStats {
	p := &l.receives
	p.mu.Lock()
	defer p.mu.Unlock()
	return ListenerStats{
		Receives: int64(p.reserved + p.spares), Promised: int64(p.promisedLocked()), PeakPromised: int64(p.peak),
		FastBuffers: int64(l.fast.count), FastBuffersLent: int64(l.fast.lent()), Recalled: l.recalled.Load(),
	}
}

// Close ends every connection, and waits until their handlers are closed.
func (l *Listener) Close() error {
	l.stop()
	err := l.listener.Close()
	l.running.Wait()
	return errors.Join(err, l.fast.arena.Close())
}

func (l *Listener) serve(request fabric.Request) {
	s := newServedConn(l, l.offer.agree(parseTerms(request.Private())))
	defer s.drop()
	peer := s.peer(request.Peer())
	refuse := func(why error) {
		l.resources.LogRefusal(l.log, peer, why)
		request.Reject(why.Error())
	}
	var err error
	if s.account, err = l.resources.Open(s.drop); err != nil {
		refuse(err)
		return
	}
	defer s.account.Close()
	peer.Account = s.account
	if !l.receives.reserve(s.terms.reservedReceives()) {
		refuse(errors.New("the server has no receive buffer left"))
		return
	}
	defer func() { l.receives.release(s.terms.reservedReceives(), s.spares) }()
	if s.handler, err = l.service.Admit(peer); err != nil {
		refuse(err)
		return
	}
	defer s.handler.Close()
	if err = s.accept(request); err == nil {
		defer l.track(s)()
		err = s.run()
	}
	l.log.Debug("a connection ended", "transport", peer.Transport, "peer", peer.Addr, "cause", err)
}

func (l *Listener) track(s *servedConn) (untrack func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns[s] = struct{}{}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.conns, s)
	}
}

// revokeIdleCredits is called when spares have run out. A crfs client gives them
// back by itself. From any other, the protocol has one way to take them: close
// the connection, which the client makes anew when it next has a call.
func (l *Listener) revokeIdleCredits() {
	timeout, swept := l.resources.Limits.Patience, l.sweptAt.Load()
	if oncrpc.Now()-time.Duration(swept) < timeout || !l.sweptAt.CompareAndSwap(swept, int64(oncrpc.Now())) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for s := range l.conns {
		if s.holdsIdleCredits(idleCreditFactor * timeout) {
			l.recalled.Add(1)
			s.drop()
		}
	}
}
