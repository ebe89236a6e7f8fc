package remote_test

import (
	"testing"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/internal/vfs"
)

// The medium is simulated, so only the allocations, of both ends together, mean much.
func BenchmarkSmallWrite(b *testing.B) {
	file, _ := create(b, dial(b, doorOf(inproc.Start(b, inproc.Options{}), link.SHM), remote.Options{}), "f", nil)
	batch := vfs.NewBatch(testenv.Bytes(1, 4096), 0)
	b.ReportAllocs()
	for b.Loop() {
		check(b, second(file.Write(batch)))
	}
}
