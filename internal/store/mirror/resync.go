package mirror

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// copier moves bytes of this copy to the mirror.
type copier struct {
	*Primary
	to     *outbound
	buffer []byte
	sent   []extent
}

func (p *Primary) withCopier(out *outbound, run func(*copier) error) error {
	buffer, err := offheap.Alloc("mirror", pieceBytes)
	if err != nil {
		return err
	}
	defer func() { _ = buffer.Close() }() // it holds nothing of worth
	return run(&copier{Primary: p, to: out, buffer: buffer.Bytes()})
}

func (p *Primary) everything() medium.Range { return medium.Range{Length: p.info.SizeBytes} }

// resume brings back a mirror that is current, and keeps it so throughout.
func (p *Primary) resume(out *outbound) error {
	if err := out.mark(Current); err != nil {
		return err
	}
	return p.hold(p.everything(), func() error {
		p.mu.Lock()
		err := p.await(func() bool { return !p.flushing })
		settled := p.settled
		var missed []medium.Range
		for _, e := range p.unflushed {
			missed = append(missed, e.Range)
		}
		p.mu.Unlock()
		if err != nil {
			return err
		}
		err = p.withCopier(out, func(c *copier) error {
			if !settled {
				return c.reconcileRoots()
			}
			for _, piece := range p.pieces(missed) {
				if err := c.copyPiece(piece); err != nil {
					return err
				}
			}
			return c.flush()
		})
		if err == nil {
			p.update(func() { p.out, p.settled, p.unflushed, p.flushed = out, true, nil, p.writes })
		}
		return err
	})
}

// catchUp makes a stale mirror current while the store goes on writing.
func (p *Primary) catchUp(out *outbound, store Contents) error {
	if err := out.mark(Stale); err != nil {
		return err
	}
	p.copy.options.Logger.Info("the mirror is catching up")
	// From here on every write is forwarded, so only what is in use now is owed.
	err := p.hold(p.everything(), func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if err := p.await(func() bool { return !p.flushing }); err != nil {
			return err
		}
		p.out, p.unflushed = out, nil
		return nil
	})
	if err != nil {
		return err
	}
	// Until it is overwritten, the mirror may hold the only good copy of a block.
	if out.helloReply.related {
		store.Scrub(out.ctx)
	}
	err = p.withCopier(out, func(c *copier) error {
		return c.reconcile(store.InUse())
	})
	if err != nil {
		return err
	}
	if err := p.requireMirror(out); err != nil {
		return err
	}
	if err := p.relabel(out.helloReply.node); err != nil {
		return err
	}
	return out.mark(Current)
}

// requireMirror makes fences wait for the mirror, and flushes what earlier ones
// did not wait for.
func (p *Primary) requireMirror(out *outbound) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.needed = true
	if err := p.await(func() bool { return !p.flushing }); err != nil {
		return err
	}
	if err := p.flushTo(out); err != nil {
		return err
	}
	return context.Cause(out.ctx)
}

// pieces cuts ranges into whole units of the store, at most pieceBytes long.
func (p *Primary) pieces(ranges []medium.Range) (pieces []medium.Range) {
	for _, r := range ranges {
		r = p.info.Units(r.Offset, r.Length)
		end := min(r.End(), p.info.SizeBytes)
		for at := max(r.Offset, medium.LabelBytes); at < end; at += pieceBytes {
			pieces = append(pieces, medium.Range{Offset: at, Length: min(pieceBytes, end-at)})
		}
	}
	return pieces
}

// reconcile durably makes the mirror equal in ranges. Comparing needs no hold:
// a byte that changes meanwhile is forwarded by its writer.
func (c *copier) reconcile(ranges []medium.Range) error {
	pieces, counts := c.pieces(ranges), &c.copy.counts
	counts.owedPieces.Store(int64(len(pieces)))
	defer counts.owedPieces.Store(0)
	for batch := range slices.Chunk(pieces, maxSumRanges) {
		differing, err := c.compare(batch)
		if err != nil {
			return err
		}
		for _, piece := range differing {
			if err := c.hold(piece, func() error { return c.copyReadable(piece) }); err != nil {
				return err
			}
		}
		if err := c.flush(); err != nil {
			return err
		}
		counts.owedPieces.Add(-int64(len(batch)))
	}
	return nil
}

func (c *copier) compare(batch []medium.Range) (differing []medium.Range, err error) {
	args := sumsArgs{seed: rand.Uint64(), ranges: batch}
	ours := make(checksums, len(batch)) // zero where a piece cannot be read
	var theirs checksums
	var lost error
	_ = both(true, func() error {
		for i, piece := range batch {
			if data, err := c.readPiece(piece); err == nil {
				ours[i] = sumOf(data, args.seed)
			}
		}
		return nil
	}, func() { theirs, lost = c.to.sums(args) })
	if lost != nil {
		return nil, lost
	}
	for i, piece := range batch {
		if ours[i] == theirs[i] && ours[i] != (checksum{}) {
			c.copy.counts.skippedBytes.Add(uint64(piece.Length))
		} else {
			differing = append(differing, piece)
		}
	}
	return differing, nil
}

var errUnreadable = errors.New("cannot read what the mirror lacks")

func (c *copier) readPiece(piece medium.Range) ([]byte, error) {
	data := c.buffer[:piece.Length]
	if err := c.local.ReadAt(data, piece.Offset); err != nil {
		return nil, fmt.Errorf("%w: %w", errUnreadable, err)
	}
	return data, nil
}

// copyPiece must run under a hold, or an older read could land on a newer write.
func (c *copier) copyPiece(piece medium.Range) error {
	data, err := c.readPiece(piece)
	if err == nil {
		c.sent, err = c.to.send(c.sent, data, piece.Offset, true)
		c.copy.counts.copiedBytes.Add(uint64(piece.Length))
	}
	return err
}

// copyReadable is copyPiece, except that it leaves out units of data that cannot
// be read. A failing medium needs its mirror most, and the store's checksums
// catch what the mirror holds there instead.
func (c *copier) copyReadable(piece medium.Range) error {
	err := c.copyPiece(piece)
	if !errors.Is(err, errUnreadable) {
		return err
	}
	if half := piece.Length / 2 &^ (c.info.Align - 1); half > 0 {
		if err := c.copyReadable(medium.Range{Offset: piece.Offset, Length: half}); err != nil {
			return err
		}
		return c.copyReadable(medium.Range{Offset: piece.Offset + half, Length: piece.Length - half})
	}
	if slices.ContainsFunc(c.options.Roots, func(root medium.Range) bool { return overlaps(root, piece) }) {
		return err
	}
	c.copy.options.Logger.Error("left out of the catch-up", "address", piece.Offset, "bytes", piece.Length, "error", err)
	return nil
}

// flush always asks the mirror's processor, whose fence also covers the bytes
// that it found equal.
func (c *copier) flush() error {
	err := c.to.flush(append(c.sent, extent{}))
	c.sent = c.sent[:0]
	return err
}
