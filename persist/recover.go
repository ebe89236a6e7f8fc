package persist

import (
	"fmt"

	"github.com/crfs/crfs/internal/store/journal"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// recovery rebuilds the state from the metadata snapshot and the journal. It writes
// nothing.
type recovery struct {
	medium medium.Medium
	super  superblockPair
	state  *state
	// salvage, if set, is told of damage, and recovery goes on past it.
	salvage *salvage

	journal           *journal.Reader
	metaSnapshotZones []Range
	window            []byte // of the metadata snapshot
}

func recoverStore(m medium.Medium, s *salvage) (*recovery, error) {
	if align := m.Info().Align; align > blockBytes {
		return nil, fmt.Errorf("the medium writes in units of %d bytes, and the most is %d", align, blockBytes)
	}
	t, err := readSuperblocks(m)
	if err != nil {
		return nil, err
	}
	r := &recovery{medium: m, super: t, state: newState(t.Layout), salvage: s, journal: t.ring(m).Reader(t.MetaSnapshot.Position, t.MetaSnapshot.Sequence)}
	r.state.format = t.Version
	r.journal.Salvage, r.journal.Arrived = s != nil, r.arrived
	if err := r.loadMetaSnapshot(); err != nil {
		return nil, err
	}
	if err := r.journal.Replay(r.applyAll, r.damaged); err != nil {
		return nil, err
	}
	for _, e := range r.state.exports {
		if s == nil && !hasRoot(r.state, e) { // a salvage reports it by its path
			return nil, r.damaged("export %q has no top directory", e.name)
		}
	}
	return r, nil
}

// damaged returns the error for damage, or nil if recovery should go on.
func (r *recovery) damaged(format string, args ...any) error {
	problem := fmt.Sprintf(format, args...)
	if r.salvage == nil {
		return fmt.Errorf("%w: %s", ErrDamaged, problem)
	}
	r.salvage.lost(r.state, problem)
	return nil
}

func (r *recovery) applyAll(encoded []byte) error {
	defer r.state.sweep(&walk{})
	if r.salvage != nil {
		return decodeOps(encoded, func(o *op) error { r.salvage.apply(r.state, o); return nil })
	}
	return decodeOps(encoded, r.state.apply)
}

// arrived reports whether the runs that a record maps match their checksums. What
// cannot be read or decoded is damage, which is left for others to report.
func (r *recovery) arrived(record []byte) bool {
	whole, data := true, make([]byte, vfs.MaxRunBytes)
	_ = decodeOps(record, func(o *op) error {
		if e := o.extent; o.kind == opMap && e.object == 0 && whole && e.runBytes <= vfs.MaxRunBytes && r.medium.ReadAt(data[:e.runBytes], e.address) == nil {
			whole = vfs.Sum(data[:e.runBytes]) == e.sum
		}
		return nil
	})
	return whole
}

// read fills p. In a salvage, blocks that cannot be read are zeros, which fail
// their checksums.
func (r *recovery) read(p []byte, offset int64) error {
	if r.salvage == nil {
		return r.medium.ReadAt(p, offset)
	}
	journal.ReadAround(r.medium, p, offset)
	return nil
}

// makeDurable fences what recovery relied on. A process that was killed
// leaves writes that can be read, but that a power cut would still take.
func (r *recovery) makeDurable() error {
	if r.medium.Memory() != nil {
		if err := r.journal.WriteBack(); err != nil {
			return err
		}
		if err := r.medium.WriteBack(medium.LabelBytes, journalStart-medium.LabelBytes); err != nil {
			return err
		}
	}
	if err := r.medium.Fence(); err != nil || !r.super.differ {
		return err
	}
	return writeSuperblocks(r.medium, r.super.encode(), 1-r.super.holder)
}

// LastRecord returns the number of the last record that a medium holds with no
// gap before it. It reads only the roots.
func LastRecord(m medium.Medium) (uint64, error) {
	t, err := readSuperblocks(m)
	if err != nil {
		return 0, err
	}
	return t.ring(m).Reader(t.MetaSnapshot.Position, t.MetaSnapshot.Sequence).LastUnbroken()
}
