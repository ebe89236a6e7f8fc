package persist

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/crfs/crfs/internal/vfs"
)

// FuzzTable requires that a table which is accepted covers exactly its extent.
func FuzzTable(f *testing.F) {
	seed := appendTable(nil, 7, []vfs.Run{{Length: 100, Sum: 1}, {Length: vfs.MaxRunBytes, Sum: 2}})
	f.Add(seed[:len(seed)-4], uint32(100+vfs.MaxRunBytes))
	f.Fuzz(func(t *testing.T, body []byte, runBytes uint32) {
		count := min(len(body)/8, 0xff)
		encoded := make([]byte, tableBytes(count)-4)
		copy(encoded, body)
		encoded = binary.LittleEndian.AppendUint32(encoded, vfs.Sum(encoded)) // a good checksum, to reach what lies behind it
		e := extent{address: 1 << 20, table: newTable(0, count), runBytes: runBytes, sum: binary.LittleEndian.Uint32(encoded)}
		runs, err := e.decodeTable(nil, encoded)
		if err != nil {
			return
		}
		next := e.address
		for _, run := range runs {
			if run.Offset != next || run.Length == 0 || run.Length > vfs.MaxRunBytes {
				t.Fatalf("the run %+v follows %d", run, next)
			}
			next = run.End()
		}
		if next != e.run().End() || !bytes.Equal(appendTable(nil, e.sum, runs), encoded) {
			t.Errorf("%x gave %+v for %+v", encoded, runs, e)
		}
	})
}
