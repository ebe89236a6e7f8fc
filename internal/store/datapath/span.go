package datapath

import (
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// span is bytes of a file that lie side by side on the medium, or a hole.
type span struct {
	persist.Range // only its length, for a hole
	pieces        []persist.Piece
}

func (s span) isHole() bool { return len(s.pieces) == 0 }

func (s span) bytes(memory []byte) []byte {
	return memory[s.Offset : s.Offset+s.Length : s.Offset+s.Length]
}

// spansOf divides what was located, from offset on, into as few spans as it can.
func spansOf(located *persist.Located, offset int64) []span {
	var spans []span
	skipTo := func(next int64) {
		if next > offset {
			spans = append(spans, span{Range: persist.Range{Length: next - offset}})
		}
	}
	for i, piece := range located.Pieces {
		skipTo(piece.Offset)
		start := piece.Run.Offset + int64(piece.Skip)
		if n := len(spans); n == 0 || spans[n-1].isHole() || spans[n-1].Offset+spans[n-1].Length != start {
			spans = append(spans, span{Range: persist.Range{Offset: start}})
		}
		last := &spans[len(spans)-1]
		last.Length += int64(piece.Length)
		last.pieces = located.Pieces[i-len(last.pieces) : i+1]
		offset = piece.Offset + int64(piece.Length)
	}
	skipTo(located.End)
	return spans
}

// checks returns the span's checksums. A whole run has its writer's. Part of a
// run is checked and summed here, because the rest may be bytes that were
// overwritten or cut off, which no reader may see.
func (s span) checks(memory []byte) (crfsproto.Checks, error) {
	checks := make(crfsproto.Checks, len(s.pieces))
	for i, piece := range s.pieces {
		checks[i] = crfsproto.Check{Length: piece.Length, Sum: piece.Sum}
		if int64(piece.Length) == piece.Run.Length {
			continue
		}
		run, intact := memory[piece.Run.Offset:][:piece.Run.Length], false
		err := offheap.Guard(func() {
			checks[i].Sum = vfs.Sum(run[piece.Skip:][:piece.Length])
			intact = vfs.Sum(run) == piece.Sum
		})
		if err != nil {
			return nil, err
		}
		if !intact {
			return nil, vfs.ErrChecksum
		}
	}
	return checks, nil
}
