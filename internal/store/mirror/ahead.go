package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/crfs/crfs/internal/store/medium"
)

// ErrBehind means that the roots have been replaced by the mirror's, and the
// store must be opened again. This copy is still the primary's.
var ErrBehind = errors.New("the mirror's journal was longer, and has been copied back")

// reconcileRoots makes the roots of the two copies equal after a restart. The copy
// with more records wins: a last record that has decayed looks like a torn end,
// and only the other copy can show that it was acknowledged.
func (c *copier) reconcileRoots() error {
	var differing []medium.Range
	for batch := range slices.Chunk(c.pieces(c.options.Roots), maxSumRanges) {
		found, err := c.compare(batch)
		if err != nil {
			return err
		}
		differing = append(differing, found...)
	}
	if len(differing) > 0 && c.mirrorIsAhead() {
		// Even half a copy back has changed what the open store was built on.
		err := cmp.Or(c.copyBack(differing), ErrBehind)
		if errors.Is(err, ErrMediumFailed) {
			c.depose(err)
		}
		c.depose(ErrBehind)
		return err
	}
	if err := context.Cause(c.to.ctx); err != nil {
		return err
	}
	for _, piece := range differing {
		if err := c.copyPiece(piece); err != nil {
			return err
		}
	}
	return c.flush()
}

func (c *copier) mirrorIsAhead() bool {
	theirs, err := c.options.LastRecord(mirrorView{c.Primary, c.to})
	if err != nil {
		return false
	}
	ours, err := c.options.LastRecord(c.local)
	return err != nil || theirs > ours
}

func (c *copier) copyBack(pieces []medium.Range) error {
	for _, piece := range pieces {
		data := c.buffer[:piece.Length]
		if err := c.to.read(data, piece.Offset); err != nil {
			return err
		}
		if err := cmp.Or(c.local.WriteAt(data, piece.Offset), c.local.Fence()); err != nil {
			return fmt.Errorf("%w: %w", ErrMediumFailed, err)
		}
	}
	return nil
}

// mirrorView reads the mirror's copy. It is not for writing.
type mirrorView struct {
	medium.Medium
	from *outbound
}

func (v mirrorView) ReadAt(b []byte, offset int64) error { return v.from.read(b, offset) }
func (mirrorView) Memory() []byte                        { return nil }
