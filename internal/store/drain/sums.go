package drain

import (
	"context"
	"encoding/binary"
	"fmt"
	"sort"

	"github.com/crfs/crfs/internal/sys/crc32c"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	sumBytes    = 4
	listedBytes = 8 + sumBytes
	// A file with fewer blocks of zeros than this keeps the form that format 1 has.
	manyZeroBlocks = 16 << 10
)

// blockSums is the checksums of a file's blocks, as they are stored. Either each
// block has its CRC32C, or those that are not zeros, and the last, are listed:
//
//	| offset, 8 bytes | CRC32C |
type blockSums struct {
	stored []byte
	listed bool
}

func blocksIn(size int64) int64 { return (size-1)/blockBytes + 1 }

// list adds a block that follows those listed.
func (b *blockSums) list(offset int64, sum uint32) {
	b.stored = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b.stored, uint64(offset)), sum)
}

// all yields the listed blocks' offsets and checksums.
func (b blockSums) all(yield func(int64, uint32) bool) {
	for rest := b.stored; len(rest) >= listedBytes; rest = rest[listedBytes:] {
		if !yield(int64(binary.BigEndian.Uint64(rest)), binary.BigEndian.Uint32(rest[listedBytes-sumBytes:])) {
			return
		}
	}
}

// liesWithin reports whether a list from another host is of blocks of a piece, in order.
func (b blockSums) liesWithin(piece Order) bool {
	next := piece.Offset
	for offset := range b.all {
		if offset < next || offset >= piece.end() || offset%blockBytes != 0 {
			return false
		}
		next = offset + 1
	}
	return len(b.stored)%listedBytes == 0
}

// whole combines a list into the checksum of its file.
func (b blockSums) whole(size int64) (whole uint32) {
	var shifter crc32c.Shifter
	var end int64
	for offset, sum := range b.all {
		length := min(blockBytes, size-offset)
		whole, end = shifter.Shift(crc32c.ExtendZeros(whole, offset-end), length)^sum, offset+length
	}
	return whole
}

// compact returns a list in the form that suits a file of this size.
func (b blockSums) compact(size int64) blockSums {
	if zeros := blocksIn(size) - b.count(); zeros >= manyZeroBlocks && int64(len(b.stored)) < blocksIn(size)*sumBytes {
		return b
	}
	var each []byte
	for block := range blocksIn(size) {
		each = binary.BigEndian.AppendUint32(each, b.at(block*blockBytes))
	}
	return blockSums{stored: each}
}

// count is how many blocks are listed.
func (b blockSums) count() int64 {
	if !b.listed {
		return 0
	}
	return int64(len(b.stored) / listedBytes)
}

// search returns the first listed block from start on, or else the last.
func (b blockSums) search(start int64) (offset int64, sum uint32) {
	offsetOf := func(i int) int64 { return int64(binary.BigEndian.Uint64(b.stored[i*listedBytes:])) }
	i := sort.Search(int(b.count())-1, func(i int) bool { return offsetOf(i) >= start })
	return offsetOf(i), binary.BigEndian.Uint32(b.stored[(i+1)*listedBytes-sumBytes:])
}

// at returns the checksum of the block that begins at start.
func (b blockSums) at(start int64) uint32 {
	if !b.listed {
		return binary.BigEndian.Uint32(b.stored[start/blockBytes*sumBytes:])
	}
	if offset, sum := b.search(start); offset == start {
		return sum
	}
	return zeroSum
}

// nextData passes the blocks that have the checksum of zeros, except the last.
func (b blockSums) nextData(offset int64) int64 {
	start := offset &^ (blockBytes - 1)
	if b.listed {
		start, _ = b.search(start)
	} else {
		for last := int64(len(b.stored)/sumBytes-1) * blockBytes; start < last && b.at(start) == zeroSum; {
			start += blockBytes
		}
	}
	return max(start, offset)
}

func (b blockSums) check(key string, offset int64, block []byte) error {
	if vfs.Sum(block) != b.at(offset) {
		return errWrongAt(key, offset)
	}
	return nil
}

// checkPiece compares what was found of a file with b.
func (b blockSums) checkPiece(key string, piece scanned) error {
	next := piece.start
	for offset, sum := range piece.sums.all {
		if promised := b.nextData(next); promised < offset {
			return errWrongAt(key, promised) // zeros have taken the place of data
		}
		if next = offset + blockBytes; sum != b.at(offset) {
			return errWrongAt(key, offset)
		}
	}
	if next < piece.end && b.nextData(next) < piece.end {
		return errWrongAt(key, b.nextData(next))
	}
	return nil
}

func errWrongAt(key string, offset int64) error {
	return fmt.Errorf("%s fails its checksum at offset %d: %w", key, offset, ErrDamaged)
}

func (d *Drain) writeChecksums(ctx context.Context, id ID, entries []Entry, sums []blockSums) error {
	var all []byte
	for i := range entries {
		if entries[i].Size > blockBytes {
			entries[i].Blocks = Blocks{Offset: int64(len(all)), Sum: vfs.Sum(sums[i].stored), Listed: sums[i].count()}
			all = append(all, sums[i].stored...)
		}
	}
	if len(all) == 0 {
		return nil
	}
	return d.putSmall(ctx, id.checksumsKey(), all)
}

func sumsKey(file Origin) string { return "sums " + file.Key }

func (d *Drain) freshBlockSums(ctx context.Context, file Origin) (blockSums, error) {
	d.cache.Remove(sumsKey(file))
	return d.blockSums(ctx, file)
}

func (d *Drain) blockSums(ctx context.Context, file Origin) (sums blockSums, err error) {
	if file.Size <= blockBytes {
		return blockSums{stored: binary.BigEndian.AppendUint32(nil, file.Sum)}, nil
	}
	sizeBytes := blocksIn(file.Size) * sumBytes
	if sums.listed = file.Blocks.Listed > 0; sums.listed {
		sizeBytes = min(file.Blocks.Listed, blocksIn(file.Size)) * listedBytes
	}
	// A manifest can claim any size, so see that the checksums exist before making room for many.
	if sizeBytes > blockBytes && !d.cache.Contains(sumsKey(file)) {
		if err := d.readRange(ctx, file.Copy, file.Copy.checksumsKey(), make([]byte, 1), max(file.Blocks.Offset, 0)+sizeBytes-1); err != nil {
			return sums, err
		}
	}
	sums.stored, err = d.cached(sumsKey(file), sizeBytes, func(stored []byte) error {
		err := d.readRange(ctx, file.Copy, file.Copy.checksumsKey(), stored, file.Blocks.Offset)
		if err == nil && vfs.Sum(stored) != file.Blocks.Sum {
			err = fmt.Errorf("the checksums of %s are wrong: %w", file.Key, ErrDamaged)
		}
		return err
	})
	return sums, err
}
