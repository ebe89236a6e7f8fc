package drain

import (
	"bytes"
	"context"

	"github.com/crfs/crfs/internal/vfs"
)

// Sparse is content that knows where its holes are, which are then not read.
type Sparse interface {
	// NextData returns where the hole at offset ends: offset itself if there is
	// none or that cannot be told, and the size or more if no data follows.
	NextData(offset int64) int64
}

var (
	zeroBlock [blockBytes]byte
	zeroSum   = vfs.Sum(zeroBlock[:])
)

// skipHole returns the start of the first block from offset on that must be
// read. The last always must, since it shows that nothing was cut off.
func skipHole(content any, offset, size int64) int64 {
	last := (size - 1) &^ (blockBytes - 1)
	if sparse, ok := content.(Sparse); ok && offset < last {
		return max(offset, min(last, sparse.NextData(offset)&^(blockBytes-1)))
	}
	return offset
}

func isZero(block []byte) bool { return bytes.Equal(block, zeroBlock[:len(block)]) }

// NextData is that of [Sparse] for a drained file. It passes only what is a
// hole in the target and has the checksum of one. Whatever goes wrong is left
// for the read at offset to report.
func (d *Drain) NextData(ctx context.Context, file Origin, offset int64) int64 {
	sums, err := d.blockSums(ctx, file)
	if err != nil || offset >= file.Size {
		return offset
	}
	promised := sums.nextData(offset)
	if promised == offset {
		return offset
	}
	object, err := d.target.get(ctx, file.Key, 0, 1)
	if err != nil {
		return offset
	}
	defer func() { _ = object.Close() }() // nothing was read
	return min(promised, skipHole(object, offset, file.Size))
}
