package dataserver

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/objects"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/datapath"
	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
)

// maxDrainOrders bounds the threads that a drain which hangs can take.
const maxDrainOrders = 8 * drain.Lanes

// drainAccess is this host's way to the drain that the name server last named.
type drainAccess struct {
	mu     sync.Mutex
	drain  *drain.Drain
	orders int
}

// acquire takes S3's endpoint and credentials from this server's own environment.
func (a *drainAccess) acquire(location string) (*drain.Drain, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.orders == maxDrainOrders {
		return nil, fmt.Errorf("drain %s: %d earlier orders are stuck", location, a.orders)
	}
	if a.drain == nil || a.drain.String() != location {
		var err error
		if a.drain, err = drain.Open(location); err != nil {
			return nil, err
		}
	}
	a.orders++
	return a.drain, nil
}

func (a *drainAccess) release() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.orders--
}

// useDrain answers in time even if work is stuck in a filesystem that hangs.
func (s *Server) useDrain(order drain.Order, work func(context.Context, *drain.Drain) ([]byte, error)) (xdr.Message, error) {
	d, err := s.drain.acquire(order.Location)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(s.life, crfsproto.OrderTimeout(order.Length))
	defer cancel()
	var result crfsproto.Blob
	done := make(chan error, 1)
	go func() {
		defer s.drain.release()
		var err error
		result, err = work(ctx, d)
		done <- err
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	switch {
	case err == nil:
		return &result, nil
	case s.life.Err() != nil:
		return nil, blameless(err)
	}
	return nil, fmt.Errorf("drain %s: %w", d, err)
}

// blameless marks a failure that does not show that this server cannot use the drain.
func blameless(err error) error { return fmt.Errorf("%w: %s", vfs.ErrLater, err.Error()) }

func (call *call) putPiece(args *crfsproto.DrainOrder) (xdr.Message, error) {
	s, order := call.server, drain.Order(args.Order)
	return s.useDrain(order, func(ctx context.Context, d *drain.Drain) ([]byte, error) {
		content := &pieceReader{server: s, ctx: ctx, ticket: args.Ticket, end: order.Offset + order.Length}
		tag, err := d.PutPiece(ctx, order, content)
		if failure := content.close(); err != nil && failure != nil {
			err = blameless(failure)
		}
		return []byte(tag), err
	})
}

func (call *call) sumPiece(args *crfsproto.DrainOrder) (xdr.Message, error) {
	order := drain.Order(args.Order)
	return call.server.useDrain(order, func(ctx context.Context, d *drain.Drain) ([]byte, error) {
		sums, err := d.SumPiece(ctx, order)
		if errors.Is(err, drain.ErrDamaged) {
			err = blameless(err)
		}
		return sums, err
	})
}

func (call *call) check(args *crfsproto.Source) (xdr.Message, error) {
	if args.Right.Length > vfs.MaxBatchBytes {
		return nil, datapath.ErrGarbage
	}
	buffer := buffers.Get().(*objectBuffer)
	defer buffers.Put(buffer)
	return nil, call.server.readOwn(args.Right, buffer[:args.Right.Length])
}

// readOwn fills into with checked bytes of an object that is here.
func (s *Server) readOwn(right crfsproto.Right, into []byte) error {
	file, offset, err := s.objects.find(right.ID, false)
	if err == nil {
		_, err = file.Read(into, offset+int64(right.Skip))
	}
	return err
}

type objectBuffer [vfs.MaxBatchBytes]byte

var buffers = sync.Pool{New: func() any { return new(objectBuffer) }}

// pieceReader reads the file of an order, wherever its bytes are. It reads ahead,
// since the library for S3 asks for little at a time.
type pieceReader struct {
	server *Server
	ctx    context.Context
	ticket crfsproto.OpenID
	end    int64

	mu      sync.Mutex // an HTTP request may read on after it has failed
	buffer  *objectBuffer
	window  []byte
	start   int64 // of window
	failure error
}

func (r *pieceReader) ReadAt(into []byte, offset int64) (count int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for count < len(into) && r.failure == nil {
		if at := offset + int64(count) - r.start; at >= 0 && at < int64(len(r.window)) {
			count += copy(into[count:], r.window[at:])
		} else {
			r.failure = r.load(offset + int64(count))
		}
	}
	return count, r.failure
}

// close returns why the file could not be read, if it could not.
func (r *pieceReader) close() (failure error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.buffer != nil {
		buffers.Put(r.buffer)
	}
	failure, r.failure = r.failure, context.Canceled
	return failure
}

func (r *pieceReader) load(offset int64) error {
	if r.buffer == nil {
		r.buffer = buffers.Get().(*objectBuffer)
	}
	var m crfsproto.Map
	length := min(r.end-offset, int64(len(r.buffer)))
	args := &crfsproto.MapRange{Range: crfsproto.Range{ID: r.ticket, Offset: offset, Length: int(length)}, Near: r.server.id}
	if err := r.server.name.call(r.ctx, &crfsproto.Call{Proc: crfsproto.ProcMapPiece, Args: args, Results: &m, MaxResults: crfsproto.MaxMapBytes}); err != nil {
		return err
	}
	if m.End <= offset || m.End > offset+length {
		return errors.New("the file has changed")
	}
	if _, err := objects.CheckParts(m.Parts, offset, int(m.End-offset)); err != nil {
		return err
	}
	r.window, r.start = r.buffer[:m.End-offset], offset
	clear(r.window)
	var elsewhere []crfsproto.Part
	for _, part := range m.Parts {
		var err error
		if own := slices.IndexFunc(part.Sources, func(s crfsproto.Source) bool { return s.Server == r.server.id }); own >= 0 {
			err = r.loadOwn(part.Sources[own].Right, part.Ranges)
		} else if len(part.Sources) == 0 {
			err = r.loadRelayed(part.Ranges)
		} else {
			elsewhere = append(elsewhere, part)
		}
		if err != nil {
			return err
		}
	}
	return r.server.peers.Get(r.ctx, elsewhere, r.window, offset)
}

func (r *pieceReader) at(place vfs.Range) []byte {
	return r.window[place.Offset-r.start:][:place.Length]
}

func (r *pieceReader) loadOwn(right crfsproto.Right, ranges []vfs.Range) error {
	if len(ranges) == 1 {
		return r.server.readOwn(right, r.at(ranges[0]))
	}
	buffer := buffers.Get().(*objectBuffer)
	defer buffers.Put(buffer)
	data := buffer[:right.Length]
	if err := r.server.readOwn(right, data); err != nil {
		return err
	}
	for _, place := range ranges {
		data = data[copy(r.at(place), data):]
	}
	return nil
}

// loadRelayed reads what the name server holds, or must wait for.
func (r *pieceReader) loadRelayed(ranges []vfs.Range) error {
	for _, place := range ranges {
		offset := place.Offset
		for step := range slices.Chunk(r.at(place), crfsproto.MaxBlobBytes) {
			var data crfsproto.Blob
			args := &crfsproto.Range{ID: r.ticket, Offset: offset, Length: len(step)}
			if err := r.server.name.call(r.ctx, &crfsproto.Call{Proc: crfsproto.ProcReadPiece, Args: args, Results: &data, MaxResults: 8 + len(step)}); err != nil {
				return err
			}
			if offset += int64(len(step)); copy(step, data) < len(step) {
				return errors.New("the file has changed")
			}
		}
	}
	return nil
}
