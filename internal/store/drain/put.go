package drain

import (
	"cmp"
	"context"
	"errors"
	"io"
	"iter"
	"strings"
	"sync"
)

// Spread is content that lies on other hosts, which can write it themselves.
type Spread interface {
	// Holder numbers the host that has most of a range, or gives Nobody.
	Holder(offset, length int64) int64
	// Send has a host write a piece: another, by [Drain.PutPiece], or this one, by here.
	Send(ctx context.Context, order Order, here func() (tag string, err error)) (tag string, err error)
}

// Nobody holds a range that is scattered, or is a hole.
const Nobody = -1

// shape is how a target likes a file to be written.
type shape struct {
	leastBytes, mostBytes int64 // of a piece, in whole blocks; the last may be shorter
	streams               int   // how many of one file's pieces a lone host writes at once
	sparse                bool  // holes need no piece
}

// put stores an object durably and atomically. content may be [Sparse] and [Spread].
func (d *Drain) put(ctx context.Context, key string, content io.ReaderAt, size int64) (err error) {
	whole, shape := d.order(key, size), d.target.shape(size)
	spread, _ := content.(Spread)
	holder := func(int64) int64 { return 0 }
	if spread != nil && d.count > 0 {
		holder = func(offset int64) int64 { return spread.Holder(offset, blockBytes) }
	}
	last, tags, keep, err := d.beginOrResume(ctx, whole, shape.cut(0, size, holder) < size)
	if err != nil {
		return err
	}
	whole.Upload = last.Upload
	var mu sync.Mutex
	err = cmp.Or(d.writing, newWindow(shape.streams)).run(ctx, shape.pieces(last, content, holder), func(ctx context.Context, order Order) (err error) {
		here := func() (tag string, err error) {
			err = d.doHere(ctx, func() error {
				tag, err = d.target.putPiece(ctx, order, content)
				return err
			})
			return tag, err
		}
		var tag string
		if spread != nil && d.count > 0 {
			tag, err = spread.Send(ctx, order, here)
		} else {
			tag, err = here()
		}
		mu.Lock()
		defer mu.Unlock()
		tags[order.Number] = tag
		return err
	})
	if err == nil {
		err = d.target.complete(ctx, whole, tags)
		keep = keep && !refused(err)
	}
	if err != nil && !keep {
		d.target.abort(ctx, whole)
	}
	return err
}

// beginOrResume returns the piece after which to go on, and the tags up to it. If
// keep is set, the next attempt would find what this one leaves.
func (d *Drain) beginOrResume(ctx context.Context, whole Order, several bool) (last Order, tags map[int]string, keep bool, err error) {
	// Only under a file's key is the content always the same.
	if target, ok := d.target.(resumable); ok && several && strings.HasPrefix(whole.Key, "data/") {
		last, tags, err = target.unfinished(ctx, whole)
		if keep = !errors.Is(err, errUnlisted); keep && (err != nil || last.Upload != "") {
			return last, tags, keep, err
		}
	}
	whole.Upload, err = d.target.begin(ctx, whole.Key, several)
	return whole, map[int]string{}, keep, err
}

// pieces yields those that follow order. A file has at least one, and the last ends it.
func (s shape) pieces(order Order, content io.ReaderAt, holder func(offset int64) int64) iter.Seq[Order] {
	return func(yield func(Order) bool) {
		for more := order.Number == 0 || order.end() < order.Size; more; more = order.end() < order.Size && more {
			if order.Offset = order.end(); s.sparse {
				order.Offset = skipHole(content, order.Offset, order.Size)
			}
			order.Length, order.Number = s.cut(order.Offset, order.Size, holder)-order.Offset, order.Number+1
			more = yield(order)
		}
	}
}

// cut ends a piece where its holder's blocks do. One that must take in another's
// blocks stays as short as it may, since those cross the network twice.
func (s shape) cut(start, size int64, holder func(offset int64) int64) int64 {
	first, length, rest := holder(start), int64(blockBytes), size-start
	most := s.mostBytes
	if first == Nobody {
		most = min(most, sharedBytes) // so that all take their turn
	}
	for length < min(most, rest) && holder(start+length) == first {
		length += blockBytes
	}
	return start + min(max(length, s.leastBytes), rest)
}
