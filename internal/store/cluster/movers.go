package cluster

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/objects"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	// benchedFor is how long a server that could not use the drain gets no orders for it.
	benchedFor = 10 * time.Second
	// orderTries is how many servers are asked, before the name server does the work itself.
	orderTries = 3
	// fetchCost weighs the bytes that a server would have to fetch for a piece
	// against those that it is fetching already.
	fetchCost = 4
)

// Movers has the data servers write to the drain, read it back and check what
// they hold. It is the checkpoint service's interface of that name.
type Movers struct {
	c *Cluster
	// client has connections of its own, so that a slow drain delays no other call.
	client  *objects.Client
	tickets sync.Map // the files of the pieces that are being written, by crfsproto.OpenID

	mu     sync.Mutex
	movers map[vfs.ServerID]*mover
}

// mover is a data server's orders. The mutex of Movers guards it.
type mover struct {
	id       vfs.ServerID
	queues   map[crfsproto.Proc]*queue
	trouble  error // why it could not use the drain
	failedAt crfsproto.Proc
	benched  time.Time
}

// queue is a server's orders of one kind, which are served in the order of their coming.
type queue struct {
	lanes               chan struct{}
	bytes, fetchedBytes int64
}

// Movers returns the data servers as the checkpoint service uses them.
func (c *Cluster) Movers() *Movers { return c.movers }

// Count includes the servers that are away, which may be back before the work is done.
func (ms *Movers) Count() int {
	return len(ms.c.all(func(m *member) bool { return !m.State.lost() }))
}

// errand is an order that is yet to find its server.
type errand struct {
	call  crfsproto.Call
	bytes int64
	// fetched says how much of it a server would have to fetch, or is negative for one that cannot do it.
	fetched func(vfs.ServerID) int64
	// prepare, unless nil, runs once a server has been chosen.
	prepare func(vfs.ServerID) error
}

// Put leaves a piece undone if the name server holds most of it.
func (ms *Movers) Put(ctx context.Context, order drain.Order, file persist.File, pace func(vfs.ServerID) error) (string, bool) {
	held, dataBytes, err := file.Shares(order.Offset, order.Length)
	if err != nil || 2*held[vfs.NameServer] > dataBytes || order.Size <= vfs.SmallFileBytes {
		return "", false
	}
	ticket := crfsproto.OpenID(rand.Uint64())
	ms.tickets.Store(ticket, file)
	defer ms.tickets.Delete(ticket)
	var tag crfsproto.Blob
	args := &crfsproto.DrainOrder{Ticket: ticket, Order: crfsproto.PieceOrder(order)}
	done := ms.run(ctx, errand{
		call:  crfsproto.Call{Proc: crfsproto.ProcPutPiece, Args: args, Results: &tag, MaxResults: 4 + crfsproto.MaxTagBytes},
		bytes: order.Length, fetched: func(id vfs.ServerID) int64 { return dataBytes - held[id] }, prepare: pace,
	})
	return string(tag), done
}

// Sum goes to the server that has the least to read.
func (ms *Movers) Sum(ctx context.Context, order drain.Order) ([]byte, bool) {
	var sums crfsproto.Blob
	args := &crfsproto.DrainOrder{Order: crfsproto.PieceOrder(order)}
	done := ms.run(ctx, errand{
		call:  crfsproto.Call{Proc: crfsproto.ProcSumPiece, Args: args, Results: &sums, MaxResults: 4 + drain.MaxSumsBytes},
		bytes: order.Length, fetched: func(vfs.ServerID) int64 { return 0 },
	})
	return sums, done
}

// Check is content with one good copy.
func (ms *Movers) Check(ctx context.Context, part vfs.Part) bool {
	on := func(id vfs.ServerID) int {
		return slices.IndexFunc(part.Copies, func(stored vfs.Copy) bool { return stored.Server == id })
	}
	var source crfsproto.Source
	return ms.run(ctx, errand{
		call: crfsproto.Call{Proc: crfsproto.ProcCheck, Args: &source}, bytes: int64(part.Length()),
		fetched: func(id vfs.ServerID) int64 { return int64(min(0, on(id))) },
		prepare: func(id vfs.ServerID) error {
			source = ms.c.source(part.Copies[on(id)], part.Skip, part.Length())
			return nil
		},
	})
}

// run reports whether some server has done an errand.
func (ms *Movers) run(ctx context.Context, e errand) bool {
	for tried := []vfs.ServerID{}; len(tried) < orderTries && ctx.Err() == nil; {
		m := ms.choose(e, tried)
		if m == nil {
			break
		}
		err := ms.send(ctx, m, e)
		if ms.finish(m, e, err); err == nil {
			return true
		}
		if !errors.Is(err, errBenched) {
			tried = append(tried, m.id)
		}
	}
	return false
}

// choose prefers the server that has the bytes, and of equals the least busy.
func (ms *Movers) choose(e errand, tried []vfs.ServerID) (best *mover) {
	up := ms.c.all(func(m *member) bool { return m.state().answers() })
	ms.mu.Lock()
	defer ms.mu.Unlock()
	var least []int64
	for _, member := range up {
		m, fetched := ms.mover(member.id), e.fetched(member.id)
		if fetched < 0 || m.sitsOut(e) || slices.Contains(tried, m.id) {
			continue
		}
		q := m.queues[e.call.Proc]
		if cost := []int64{q.fetchedBytes + fetchCost*fetched, q.bytes}; best == nil || slices.Compare(cost, least) < 0 {
			best, least = m, cost
		}
	}
	if best != nil {
		best.count(e, +1)
	}
	return best
}

func (ms *Movers) mover(id vfs.ServerID) *mover {
	if ms.movers[id] == nil {
		m := &mover{id: id, queues: map[crfsproto.Proc]*queue{}}
		for _, proc := range []crfsproto.Proc{crfsproto.ProcPutPiece, crfsproto.ProcSumPiece, crfsproto.ProcCheck} {
			m.queues[proc] = &queue{lanes: make(chan struct{}, drain.Lanes)}
		}
		ms.movers[id] = m
	}
	return ms.movers[id]
}

func (m *mover) count(e errand, sign int64) {
	q := m.queues[e.call.Proc]
	q.bytes, q.fetchedBytes = q.bytes+sign*e.bytes, q.fetchedBytes+sign*e.fetched(m.id)
}

func (e errand) usesDrain() bool { return e.call.Proc != crfsproto.ProcCheck }

func (m *mover) sitsOut(e errand) bool { return e.usesDrain() && time.Since(m.benched) < benchedFor }

// An errand was not sent to the server chosen, which is not to blame.
var (
	errUnsent  = errors.New("the order was not sent")
	errBenched = errors.Join(errUnsent, errors.New("its server has failed meanwhile"))
)

func (ms *Movers) send(ctx context.Context, m *mover, e errand) error {
	if e.prepare != nil && e.prepare(m.id) != nil {
		return errUnsent
	}
	lanes := m.queues[e.call.Proc].lanes
	select {
	case lanes <- struct{}{}:
		defer func() { <-lanes }()
	case <-ctx.Done():
		return errUnsent
	}
	ms.mu.Lock()
	benched := m.sitsOut(e)
	ms.mu.Unlock()
	if benched || !ms.c.stateOf(m.id).answers() {
		return errBenched
	}
	// The server gives up first, and can then say why.
	ctx, cancel := context.WithTimeout(ctx, crfsproto.OrderTimeout(e.bytes)+syncTimeout)
	defer cancel()
	return ms.client.Call(ctx, m.id, &e.call)
}

// finish logs the start and the end of a server's trouble with the drain, not each failure.
func (ms *Movers) finish(m *mover, e errand, err error) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	switch m.count(e, -1); {
	case !e.usesDrain():
	case err == nil:
		// One that may only read the drain is still in trouble.
		if m.trouble != nil && e.call.Proc == m.failedAt {
			m.trouble = nil
			ms.c.log.Info("a data server can use the drain again", "server", m.id)
		}
	case objects.Answered(err) && !errors.Is(err, vfs.ErrLater) && !errors.Is(err, errUnsent):
		if m.trouble == nil {
			m.failedAt = e.call.Proc
			ms.c.log.Warn("a data server cannot use the drain, so others do its share", "server", m.id, "why", err)
		}
		m.trouble, m.benched = err, time.Now()
	}
}

// trouble returns why a server could not use the drain, if it has not since.
func (ms *Movers) trouble(id vfs.ServerID) error {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	return ms.mover(id).trouble
}

func (ms *Movers) file(ticket crfsproto.OpenID) (persist.File, error) {
	file, known := ms.tickets.Load(ticket)
	if !known {
		return persist.File{}, vfs.Errorf(syscall.ESTALE, "the order has been withdrawn")
	}
	return file.(persist.File), nil
}

func (call *call) mapPiece(args *crfsproto.MapRange) (xdr.Message, error) {
	c := call.conn.cluster
	file, err := c.movers.file(args.ID)
	if err != nil {
		return nil, err
	}
	mapped, err := c.Map(file, args.Offset, args.Length, args.Near)
	return &mapped, err
}

func (call *call) readPiece(args *crfsproto.Range) (xdr.Message, error) {
	file, err := call.conn.cluster.movers.file(args.ID)
	if err != nil {
		return nil, err
	}
	if args.Length > crfsproto.MaxBlobBytes {
		return nil, datapath.ErrGarbage
	}
	data := make(crfsproto.Blob, args.Length)
	count, err := file.Read(data, args.Offset)
	return new(data[:count]), err
}
