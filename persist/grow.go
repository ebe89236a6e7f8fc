package persist

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/zones"
)

// Growth is what enlarging a store would do.
type Growth struct {
	FromBytes, ToBytes int64
	// WidensZones says that there would be too many zones, so that they are merged.
	// That writes a metadata snapshot. Otherwise only the superblocks change.
	WidensZones bool
	// The journal cannot grow, because data follows it. A new store would have UsualJournalBytes.
	JournalBytes, UsualJournalBytes int64

	layout layout
}

// PlanGrowth checks a new size for a store, whatever that of its medium. It writes nothing.
func PlanGrowth(m medium.Medium, sizeBytes int64) (Growth, error) {
	t, err := readSuperblocks(m)
	if err != nil {
		return Growth{}, err
	}
	old, l := t.Layout, t.Layout
	if l.SizeBytes = sizeBytes &^ (blockBytes - 1); l.SizeBytes < old.SizeBytes {
		return Growth{}, fmt.Errorf("the store has %s (%d bytes), and cannot shrink", humanize.IBytes(uint64(old.SizeBytes)), old.SizeBytes)
	}
	for l.zoneCount() > maxZones {
		l.ZoneBytes *= 2
	}
	return Growth{
		FromBytes: old.SizeBytes, ToBytes: l.SizeBytes, WidensZones: l.ZoneBytes != old.ZoneBytes,
		JournalBytes: l.JournalBytes, UsualJournalBytes: defaultLayout(l.SizeBytes).JournalBytes, layout: l,
	}, nil
}

// Grow enlarges a store that is not in service, within its medium. It keeps the
// store's format. A crash leaves the store whole, at one size or the other.
func Grow(m medium.Medium, sizeBytes int64) error {
	g, err := PlanGrowth(m, sizeBytes)
	if err != nil || g.ToBytes == g.FromBytes {
		return err
	}
	if err := m.Info().CheckRange(0, g.ToBytes); err != nil {
		return err
	}
	r, err := recoverStore(m, nil)
	if err != nil {
		return err
	}
	r.setLayout(g.layout)
	s := newStore(r, Options{})
	if g.WidensZones && s.spareZones(housekeeping, 0) < 0 {
		return errors.New("the store is too full for the wider zones of that size; remove files, or give a larger size")
	}
	if err := r.makeDurable(); err != nil {
		return err
	}
	if s.latest.Layout = g.layout; g.WidensZones { // the last metadata snapshot fills zones of the old width
		return s.writeMetaSnapshot()
	}
	return s.updateSuperblocks(func(*superblock) {})
}

// setLayout counts what has been recovered into the zones of a larger layout.
func (r *recovery) setLayout(l layout) {
	st := r.state
	st.zones = zones.New(l.zoneStart(), l.ZoneBytes, l.zoneCount())
	for _, zone := range r.metaSnapshotZones {
		st.zones.Hold(zone)
	}
	for _, n := range st.inodes {
		for _, e := range n.extents.All() {
			if e.object == 0 {
				st.countZones(e, +1, false)
			}
		}
	}
}
