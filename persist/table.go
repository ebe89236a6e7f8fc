package persist

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"syscall"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// table says where the runs of a folded extent are listed: the list's address,
// times 256, and their number. The list is 32-bit words:
//
//	| the extent's checksum | length | checksum | length | checksum ... | CRC32C of all that |
type table uint64

// cachedTableBlocks spares most reads of a disk a second trip. They describe 28 GiB.
const cachedTableBlocks = 1024

// tableSum is the checksum of every table, as of any bytes that end with their own.
var tableSum = vfs.Sum(make([]byte, 4))

func newTable(address int64, runs int) table { return table(address)<<8 | table(runs) }

func (t table) runs() int    { return int(t & 0xff) }
func (t table) place() Range { return span(int64(t>>8), tableBytes(t.runs())) }

func tableBytes(runs int) int64 { return 8 + 8*int64(runs) }

func (e extent) folded() bool { return e.table != 0 }

// plain reports whether the extent is of one run, in this store.
func (e extent) plain() bool { return e.object == 0 && e.table == 0 }

func appendTable(encoded []byte, sum uint32, runs []vfs.Run) []byte {
	le, start := binary.LittleEndian, len(encoded)
	encoded = le.AppendUint32(encoded, sum)
	for _, run := range runs {
		encoded = le.AppendUint32(le.AppendUint32(encoded, run.Length), run.Sum)
	}
	return le.AppendUint32(encoded, vfs.Sum(encoded[start:]))
}

var errBadTable = errors.New("the table of its checksums is damaged")

// decodeTable appends the runs of a folded extent. Their offsets are addresses.
func (e extent) decodeTable(runs []vfs.Run, encoded []byte) ([]vfs.Run, error) {
	le, address := binary.LittleEndian, e.address
	if vfs.Sum(encoded) != tableSum || le.Uint32(encoded) != e.sum {
		return nil, errBadTable
	}
	for entry := encoded[4:]; len(entry) > 4; entry = entry[8:] {
		run := vfs.Run{Offset: address, Length: le.Uint32(entry), Sum: le.Uint32(entry[4:])}
		if run.Length == 0 || run.Length > vfs.MaxRunBytes {
			return nil, errBadTable
		}
		runs, address = append(runs, run), run.End()
	}
	if address != e.run().End() {
		return nil, errBadTable
	}
	return runs, nil
}

// readTable is decodeTable, from the medium itself.
func (e extent) readTable(m medium.Medium) ([]vfs.Run, error) {
	encoded := make([]byte, e.table.place().Length)
	if err := m.ReadAt(encoded, e.table.place().Offset); err != nil {
		return nil, fmt.Errorf("%w: %w", errBadTable, err)
	}
	return e.decodeTable(nil, encoded)
}

// rebuildTable makes runs from data that matches the extent's own checksum, so
// that the loss of a table alone loses nothing.
func (e extent) rebuildTable(m medium.Medium) ([]vfs.Run, error) {
	data := make([]byte, e.runBytes)
	if err := readChecked(m, data, e.address, e.sum); err != nil {
		return nil, err
	}
	return vfs.NewBatch(data, e.address).Runs, nil
}

// runsOf returns the runs of a folded extent that is held. It may use scratch for them.
func (s *Store) runsOf(e extent, scratch []vfs.Run) ([]vfs.Run, error) {
	place := e.table.place()
	buffer := runBuffers.Get().(*[vfs.MaxRunBytes]byte)
	defer runBuffers.Put(buffer)
	encoded := buffer[:place.Length]
	if s.readCached(encoded, place.Offset) == nil {
		if runs, err := e.decodeTable(scratch[:0], encoded); err == nil {
			return runs, nil
		}
	}
	s.forgetTables(place)
	if s.readRun(encoded, place.Offset, tableSum) == nil { // which repairs it, or logs why not
		if runs, err := e.decodeTable(scratch[:0], encoded); err == nil {
			return runs, nil
		}
	}
	runs, err := e.rebuildTable(s.medium)
	if err != nil {
		return nil, fmt.Errorf("%w, and so is its data: %w: %w", errBadTable, err, syscall.EIO)
	}
	return runs, nil
}

// readCached reads part of a table. No write shares a block of a disk with
// another, so a block does not change while any table in it is held.
func (s *Store) readCached(into []byte, address int64) error {
	if s.medium.Info().Align != blockBytes {
		return s.medium.ReadAt(into, address)
	}
	for len(into) > 0 {
		start := address &^ (blockBytes - 1)
		block, cached := s.tableBlocks.Get(start)
		if !cached {
			block = make([]byte, blockBytes)
			if err := s.medium.ReadAt(block, start); err != nil {
				return err
			}
			s.tableBlocks.Add(start, block)
		}
		count := copy(into, block[address-start:])
		into, address = into[count:], address+int64(count)
	}
	return nil
}

func (s *Store) forgetTables(r Range) {
	for start := r.Offset &^ (blockBytes - 1); start < r.End(); start += blockBytes {
		s.tableBlocks.Remove(start)
	}
}

// unfolded yields the plain extents that a folded one at an offset stands for, given its runs.
func unfolded(offset int64, e extent, runs []vfs.Run) iter.Seq2[int64, extent] {
	return func(yield func(int64, extent) bool) {
		start := offset - e.used().Offset // where address 0 would be in the file
		for _, run := range runs {
			plain := extent{address: run.Offset, runBytes: run.Length, sum: run.Sum, length: run.Length}
			if at, part := plain.within(start+run.Offset, offset, offset+int64(e.length)); part.length > 0 && !yield(at, part) {
				return
			}
		}
	}
}

// hold keeps an extent's run and table where they are, until letGo.
func (s *Store) hold(e extent) {
	if s.zones.Hold(e.run()); e.folded() {
		s.zones.Hold(e.table.place())
	}
}

func (s *Store) letGo(e extent) {
	if s.zones.Release(e.run()); e.folded() {
		s.zones.Release(e.table.place())
	}
}
