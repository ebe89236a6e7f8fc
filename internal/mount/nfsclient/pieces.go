package nfsclient

import (
	"cmp"
	"slices"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
)

// piece is a stretch of a file, and the memory that holds or receives it.
type piece struct {
	offset int64
	data   []byte
}

func (p piece) end() int64           { return p.offset + int64(len(p.data)) }
func (p piece) from(start int) piece { return piece{p.offset + int64(start), p.data[start:]} }
func (p piece) upTo(end int) piece   { return piece{p.offset, p.data[:end]} }

func (p piece) args(h vfs.Handle) *nfs3.RangeArgs {
	return &nfs3.RangeArgs{Handle: h, Offset: uint64(p.offset), Count: uint32(len(p.data))}
}

// piecesOf returns what a batch leaves in the file, as pieces in order of offset.
// Bytes that a later run overwrites are left out. The pieces are thus disjoint,
// and may be sent in any order and any number of times.
func piecesOf(batch vfs.Batch) []piece {
	var joined []piece
	data := batch.Data
	for _, run := range batch.Runs {
		if last := len(joined) - 1; last >= 0 && joined[last].end() == run.Offset {
			joined[last].data = joined[last].data[:len(joined[last].data)+int(run.Length)]
		} else {
			joined = append(joined, piece{run.Offset, data[:run.Length]})
		}
		data = data[run.Length:]
	}
	disjoint := make([]piece, 0, len(joined))
	for _, p := range joined {
		disjoint = overlay(disjoint, p)
	}
	return disjoint
}

// overlay lays top over sorted, disjoint pieces.
func overlay(pieces []piece, top piece) []piece {
	first, _ := slices.BinarySearchFunc(pieces, top.offset, func(p piece, offset int64) int { return cmp.Compare(p.end()-1, offset) })
	past, _ := slices.BinarySearchFunc(pieces, top.end(), func(p piece, end int64) int { return cmp.Compare(p.offset, end) })
	replacement := make([]piece, 0, 3)
	if first < past && pieces[first].offset < top.offset {
		replacement = append(replacement, pieces[first].upTo(int(top.offset-pieces[first].offset)))
	}
	replacement = append(replacement, top)
	if first < past && pieces[past-1].end() > top.end() {
		replacement = append(replacement, pieces[past-1].from(int(top.end()-pieces[past-1].offset)))
	}
	return slices.Replace(pieces, first, past, replacement...)
}

// split cuts pieces so that none passes maxBytes, and drops empty ones.
func split(pieces []piece, maxBytes int) []piece {
	parts := make([]piece, 0, len(pieces))
	for _, p := range pieces {
		for len(p.data) > 0 {
			length := min(len(p.data), maxBytes)
			parts, p = append(parts, p.upTo(length)), p.from(length)
		}
	}
	return parts
}
