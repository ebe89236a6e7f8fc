package journal

import (
	"slices"

	"github.com/crfs/crfs/internal/store/medium"
)

// FindBadBlocks reads the whole ring, after Replay. It returns how many blocks are
// unreadable, the first one's offset, and whether they may hide the last records.
func (r *Reader) FindBadBlocks() (count int, first int64, mayHideEnd bool) {
	g, buffer := r.ring, make([]byte, 1<<20)
	for offset := int64(0); offset < g.SizeBytes; offset += int64(len(buffer)) {
		r.badBlocks = append(r.badBlocks, ReadAround(g.Medium, buffer[:min(int64(len(buffer)), g.SizeBytes-offset)], g.Offset+offset)...)
	}
	if len(r.badBlocks) == 0 {
		return 0, 0, false
	}
	end := r.lastFrame.End()
	return len(r.badBlocks), r.badBlocks[0], r.mayHideFrame(end) || r.mayHideFrame(medium.RoundUp(end, blockBytes))
}

// mayHideFrame reports whether a frame at a position would touch a bad block.
func (r *Reader) mayHideFrame(position int64) bool {
	ringBytes, length := r.ring.SizeBytes, int64(HeaderBytes)
	if p, err := r.read(position, length); err == nil && PeekFrame(p).Position == position {
		length += min(PeekFrame(p).Length, ringBytes)
	}
	for at := position &^ (blockBytes - 1); at < position+length; at += blockBytes {
		if _, bad := slices.BinarySearch(r.badBlocks, r.ring.Offset+at%ringBytes); bad {
			return true
		}
	}
	return false
}

// SkipLap has Resume start a lap on, where no old frame can pass for a new one.
func (r *Reader) SkipLap() {
	r.lastFrame = medium.Span(medium.RoundUp(r.tail+2*r.ring.SizeBytes, blockBytes), 0)
}

// RewriteBadBlocks zeroes them, since a disk replaces a bad sector when it is
// written. Nothing may need the old records any more.
func (r *Reader) RewriteBadBlocks() error {
	zeros := make([]byte, blockBytes)
	for _, offset := range r.badBlocks {
		if err := r.ring.Medium.WriteAt(zeros, offset); err != nil {
			return err
		}
	}
	return r.ring.Medium.Fence()
}

// ReadAround fills p, with zeros for the blocks that cannot be read, and
// returns their offsets.
func ReadAround(m medium.Medium, p []byte, offset int64) (bad []int64) {
	if m.ReadAt(p, offset) == nil {
		return nil
	}
	for done := 0; done < len(p); done += blockBytes {
		if block := p[done:min(len(p), done+blockBytes)]; m.ReadAt(block, offset+int64(done)) != nil {
			clear(block)
			bad = append(bad, offset+int64(done))
		}
	}
	return bad
}
