package shm

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// shares is the dialler's domain: the memfds that its acceptor has mapped.
type shares struct {
	conn    *conn
	turn    chan struct{} // one registration at a time, so results need no id
	results chan shareResult
	lastID  uint32

	mu        sync.Mutex
	byMapping map[*offheap.Mapping]*share
}

type share struct {
	id      uint32
	mapping *offheap.Mapping
	regions int
}

type region struct {
	domain *shares
	share  *share
	memory []byte
}

// shareResult is the acceptor's answer to a memfd.
type shareResult uint32

const (
	shareMapped shareResult = iota
	shareOverLimit
	shareUnusable
)

var (
	errNotShareable = fmt.Errorf("%w: a server on this host can map only sealed memfds", fabric.ErrUnregistrable)
	errShareLimit   = fmt.Errorf("%w: the server maps at most %d memfds and %d GiB for a connection; use fewer, larger buffers",
		fabric.ErrLimit, maxSharesPerConn, maxShareBytesPerConn>>30)
	errWrongRegion = errors.New("the memory is not in a region of this connection")
)

func newShares(c *conn) *shares {
	return &shares{
		conn:      c,
		turn:      make(chan struct{}, 1),
		results:   make(chan shareResult, 1),
		byMapping: map[*offheap.Mapping]*share{},
	}
}

func (s *shares) Traits() fabric.Traits { return fabric.Traits{} }
func (s *shares) Done() <-chan struct{} { return s.conn.Done() }

func (s *shares) Register(ctx context.Context, memory []byte) (fabric.Region, error) {
	mapping, _ := offheap.Find(memory)
	if mapping == nil || mapping.File() == nil {
		return nil, errNotShareable
	}
	if err := s.conn.Enter(); err != nil {
		return nil, err
	}
	defer s.conn.Leave()
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	shared, err := s.hold(ctx, mapping)
	if err != nil {
		return nil, err
	}
	s.conn.counters.Registrations.Add(1)
	s.conn.counters.Regions.Add(1)
	return &region{s, shared, memory}, nil
}

// hold counts one more region in a mapping, and shares it if it is the first.
func (s *shares) hold(ctx context.Context, mapping *offheap.Mapping) (*share, error) {
	s.mu.Lock()
	shared := s.byMapping[mapping]
	if shared != nil {
		shared.regions++
	}
	s.mu.Unlock()
	if shared != nil {
		return shared, nil
	}
	s.lastID++
	if err := s.offer(ctx, s.lastID, mapping); err != nil {
		return nil, err
	}
	shared = &share{id: s.lastID, mapping: mapping, regions: 1}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.byMapping[mapping] = shared
	return shared, nil
}

func (s *shares) offer(ctx context.Context, id uint32, mapping *offheap.Mapping) error {
	if err := s.conn.socket.send(control{kind: controlShare, value: id}, int(mapping.File().Fd())); err != nil {
		return s.conn.fail(err)
	}
	select {
	case result := <-s.results:
		switch result {
		case shareMapped:
			return nil
		case shareOverLimit:
			return errShareLimit
		default:
			return errNotShareable
		}
	case <-s.conn.Done():
		return s.conn.Err()
	case <-ctx.Done():
		return s.conn.fail(context.Cause(ctx))
	}
}

// locate returns the share that holds memory, and its offset there.
func (s *shares) locate(memory fabric.Local) (id uint32, offset uint64, err error) {
	r, ok := memory.Region.(*region)
	if !ok || r.domain != s || !fabric.Holds(r.memory, memory.Bytes) {
		return 0, 0, errWrongRegion
	}
	return r.share.id, uint64(offheap.Address(memory.Bytes) - offheap.Address(r.share.mapping.Bytes())), nil
}

func (r *region) Deregister() error {
	s := r.domain
	s.conn.counters.Regions.Add(-1)
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.share.regions--; r.share.regions > 0 {
		return nil
	}
	delete(s.byMapping, r.share.mapping)
	// Ending the connection also makes the acceptor unmap.
	if s.conn.Enter() == nil {
		defer s.conn.Leave()
		if err := s.conn.socket.send(control{kind: controlUnshare, value: r.share.id}, noFile); err != nil {
			_ = s.conn.fail(err)
		}
	}
	return nil
}
