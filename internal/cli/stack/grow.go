package stack

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"

	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/persist"
)

// Grow enlarges the store at path, and its file. With no size, the store comes to
// fill its medium. The notes say what the operator has yet to do or know.
func Grow(path string, wanted size.Bytes) (grown size.Bytes, notes []string, err error) {
	device, err := medium.Open(path, medium.Options{})
	if errors.Is(err, medium.ErrInUse) {
		return 0, nil, fmt.Errorf("%s is %w: stop its server, grow the store, and start the server again; clients wait meanwhile", path, medium.ErrInUse)
	} else if err != nil {
		return 0, nil, err
	}
	grown = cmp.Or(wanted, size.Bytes(device.Info().SizeBytes)) &^ 4095
	notes, err = grow(device, int64(grown))
	return grown, notes, errors.Join(Explain(path, err), device.Close())
}

func grow(device *medium.Device, sizeBytes int64) (notes []string, err error) {
	label, err := mirror.ReadLabel(device)
	if err != nil {
		return nil, err
	}
	if label.Role != mirror.Unpaired && label.Role != mirror.Leading {
		if sizeBytes < label.SizeBytes {
			return nil, fmt.Errorf("the store has %v, and cannot shrink", size.Bytes(label.SizeBytes))
		}
		notes = []string{"this is a mirror's copy, which now has the room; the store grows when you grow the primary's copy"}
		return notes, device.Extend(device.Info().SizeBytes, sizeBytes)
	}
	g, err := persist.PlanGrowth(device, sizeBytes)
	switch {
	case err != nil:
		return nil, err
	case g.ToBytes == g.FromBytes:
		return []string{"the store has that size already"}, nil
	case g.WidensZones && label.Role == mirror.Leading && !label.Degraded():
		// After a restart, a pair compares only its superblocks and journal.
		return nil, errors.New("that size needs wider zones, which the mirror must catch up with; stop the mirror, " +
			"and run 'crfsd detach' here or wait until etcd has it as stale, before you grow the store")
	}
	if err := device.Extend(g.FromBytes, g.ToBytes); err != nil {
		return nil, err
	}
	if label.Role == mirror.Leading { // first, since a primary shows the store only so much of the medium
		label.SizeBytes = max(label.SizeBytes, g.ToBytes)
		if err := mirror.WriteLabel(device, label); err != nil {
			return nil, err
		}
		notes = append(notes, "this is a primary's copy; grow the mirror's too, or it will be refused as too small")
	}
	if g.JournalBytes < g.UsualJournalBytes/4 {
		notes = append(notes, fmt.Sprintf("the journal stays at %v, where a new store of this size has %v; with many files, writes may wait for it",
			size.Bytes(g.JournalBytes), size.Bytes(g.UsualJournalBytes)))
	}
	return notes, persist.Grow(device, g.ToBytes)
}

// LogStart logs what is being served, at the size that is in use.
func (s *Stack) LogStart(log *slog.Logger) {
	info := s.Device.Info()
	usedBytes := info.SizeBytes
	if opened, release := s.Hold(); opened != nil {
		usedBytes = opened.Store.Info().SizeBytes
		release()
	} else if label, err := mirror.ReadLabel(s.Device); err == nil { // a copy that has held no store has no size yet
		usedBytes = cmp.Or(label.SizeBytes, usedBytes)
	}
	log.Info("serving", "store", info.Path, "medium", info.Kind, "size", size.Bytes(usedBytes).String(), "survives", info.Survives)
	if info.Unreserved {
		log.Warn("the store's file is sparse or copied on write, so its writes will fail if its filesystem fills; reserve the space, or use a block device")
	}
	if usedBytes < info.SizeBytes {
		log.Warn("the medium is longer than its store; to use the rest, stop the server and run 'crfsd grow'",
			"unused", size.Bytes(info.SizeBytes-usedBytes).String())
	}
}
