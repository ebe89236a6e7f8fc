package drain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/crfs/crfs/internal/vfs"
)

const (
	// sharedBytes is the size of a piece that any mover could take.
	sharedBytes = 4 << 20
	// maxScanBytes bounds a piece that is read.
	maxScanBytes = 64 << 20
	// MaxSumsBytes bounds what [Drain.SumPiece] returns.
	MaxSumsBytes = maxScanBytes / blockBytes * listedBytes
)

// scanned is a piece that has been read, and the hole that lies before it.
type scanned struct {
	start, end int64
	sums       blockSums // listed
}

// scan reads an object of a known size through, and visits its pieces in any
// order, one at a time. If visit refuses what a mover has found, the piece is read again here.
func (d *Drain) scan(ctx context.Context, key string, size int64, visit func(scanned) error) error {
	stepBytes := int64(maxScanBytes)
	if d.count > 0 {
		stepBytes = min(max(size>>10&^(blockBytes-1), sharedBytes), stepBytes)
	}
	var holes io.Closer
	if size > stepBytes {
		var err error
		if holes, err = d.target.get(ctx, key, 0, 1); err != nil {
			return err
		}
		defer func() { _ = holes.Close() }() // nothing was read
	}
	var mu sync.Mutex
	starts := map[int64]int64{}
	orders := func(yield func(Order) bool) {
		for order, more := d.order(key, size), true; more; more = yield(order) && order.end() < size {
			start := order.end()
			order.Offset = skipHole(holes, start, size)
			order.Length = min(stepBytes, size-order.Offset)
			mu.Lock()
			starts[order.Offset] = start
			mu.Unlock()
		}
	}
	return cmp.Or(d.reading, newWindow(1)).run(ctx, orders, func(ctx context.Context, order Order) error {
		found := func(sums blockSums) error {
			mu.Lock()
			defer mu.Unlock()
			return visit(scanned{starts[order.Offset], order.end(), sums})
		}
		if d.count > 0 && size > vfs.SmallFileBytes {
			stored, done := d.movers.Sum(ctx, order)
			if sums := (blockSums{stored, true}); done && sums.liesWithin(order) && found(sums) == nil {
				return nil
			}
		}
		return d.doHere(ctx, func() error {
			sums, err := d.sumPiece(ctx, order, false)
			if err != nil {
				return err
			}
			return found(sums)
		})
	})
}

// sumPiece lists the checksums of the blocks that are not zeros, and of the file's last.
// A file that is shared among hosts is read backwards, or the filesystem would read ahead into
// the others' pieces, and fetch each several times.
func (d *Drain) sumPiece(ctx context.Context, order Order, shared bool) (sums blockSums, err error) {
	object, err := d.target.get(ctx, order.Key, order.Offset, max(1, order.Length))
	if err != nil {
		return sums, err
	}
	defer func() { err = errors.Join(err, object.Close()) }()
	var blocks []int64
	for at := skipHole(object, 0, order.Length); at < order.Length; at = skipHole(object, at+blockBytes, order.Length) {
		blocks = append(blocks, at)
	}
	file, seekable := object.(io.Seeker)
	if seekable && shared {
		slices.Reverse(blocks)
	}
	buffer, found := make([]byte, min(blockBytes, order.Length)), map[int64]uint32{}
	for _, at := range blocks {
		if seekable {
			if _, err := file.Seek(at, io.SeekStart); err != nil {
				return sums, err
			}
		}
		block := buffer[:min(blockBytes, order.Length-at)]
		if count, err := fill(ctx, object, block); err != nil {
			return sums, err
		} else if count < len(block) {
			return sums, fmt.Errorf("%s is cut short: %w", order.Key, ErrDamaged)
		}
		if sum := vfs.Sum(block); sum != zeroSum || order.Offset+at+int64(len(block)) == order.Size {
			found[order.Offset+at] = sum
		}
	}
	sums.listed = true
	for _, offset := range slices.Sorted(maps.Keys(found)) {
		sums.list(offset, found[offset])
	}
	return sums, nil
}

// fill is io.ReadFull, except that only a clean end counts as one: a broken
// connection says io.ErrUnexpectedEOF too, and must not pass for a short object.
func fill(ctx context.Context, from io.Reader, into []byte) (filled int, err error) {
	for err = ctx.Err(); filled < len(into) && err == nil; {
		var count int
		count, err = from.Read(into[filled:])
		filled += count
	}
	if err == io.EOF { //nolint:errorlint // a wrapped one is no clean end
		return filled, nil
	}
	return filled, err
}
