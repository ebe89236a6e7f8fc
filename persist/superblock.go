package persist

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"

	"github.com/crfs/crfs/internal/store/journal"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// The medium is laid out as:
//
//	0       8K      12K    60K     64K
//	| label | super | mark | super | journal | zone 0 | zone 1 | ...
const (
	blockBytes   = 4 << 10
	markOffset   = medium.LabelBytes + blockBytes
	journalStart = 64 << 10

	formatVersion = medium.NewestFormat
	knownFeatures = 0

	minJournalBytes = 32 << 10
	maxJournalBytes = 1 << 30
	minZoneBytes    = metaSnapshotBlockBytes
	minZones        = 12
	maxZones        = 1 << 20
)

var (
	superblockOffsets = [2]int64{medium.LabelBytes, journalStart - blockBytes}
	magic             = [8]byte{'c', 'r', 'f', 's', 't', 'o', 'r', 'e'}
)

// layout is chosen when the store is formatted, and only Grow changes it.
type layout struct {
	SizeBytes, JournalBytes, ZoneBytes int64
}

func (l layout) zoneStart() int64 { return journalStart + l.JournalBytes }
func (l layout) zoneCount() int   { return int((l.SizeBytes - l.zoneStart()) / l.ZoneBytes) }

func (l layout) check() error {
	switch {
	case l.JournalBytes < minJournalBytes || l.JournalBytes > maxJournalBytes || l.JournalBytes%blockBytes != 0:
		return fmt.Errorf("a journal of %d bytes: want a multiple of %d from %d to %d",
			l.JournalBytes, blockBytes, minJournalBytes, maxJournalBytes)
	case l.ZoneBytes < minZoneBytes || bits.OnesCount64(uint64(l.ZoneBytes)) != 1:
		return fmt.Errorf("zones of %d bytes: want a power of two, at least %d", l.ZoneBytes, minZoneBytes)
	case l.SizeBytes < l.zoneStart() || l.zoneCount() < minZones:
		return fmt.Errorf("%d bytes is %w, which needs 4 MiB", l.SizeBytes, ErrTooSmall)
	case l.zoneCount() > maxZones:
		return fmt.Errorf("zones of %d bytes are too small for a store of %d", l.ZoneBytes, l.SizeBytes)
	}
	return nil
}

// superblock is stored as its fields stand, little-endian, in a block whose
// last four bytes are the CRC32C of the rest.
type superblock struct {
	Magic    [8]byte
	Version  uint32
	Features uint32
	UUID     [16]byte
	Secret   [32]byte
	Salt     uint64 // seeds the checksums of frames, so none of another store's is valid
	Created  vfs.Time
	Layout   layout
	// Generation counts changes. Of two valid superblocks the later one holds.
	Generation   uint64
	MetaSnapshot metaSnapshotRoot
}

// metaSnapshotRoot says where the metadata snapshot is, and where the journal takes over.
type metaSnapshotRoot struct {
	ID       uint64
	Address  int64
	Blocks   int64
	Sequence uint64 // of the last record that it includes
	Position int64  // in the journal, at or before the next record
}

func (sb *superblock) ring(m medium.Medium) journal.Ring {
	return journal.Ring{Medium: m, Offset: journalStart, SizeBytes: sb.Layout.JournalBytes, MarkOffset: markOffset, Salt: sb.Salt}
}

func (sb *superblock) encode() []byte {
	block := make([]byte, blockBytes)
	if _, err := binary.Encode(block, binary.LittleEndian, sb); err != nil {
		panic(err)
	}
	binary.LittleEndian.PutUint32(block[blockBytes-4:], vfs.Sum(block[:blockBytes-4]))
	return block
}

// errUnreadable is a superblock that says nothing, where the other copy may.
var errUnreadable = errors.New("bad checksum")

func decodeSuperblock(block []byte) (superblock, error) {
	var sb superblock
	if _, err := binary.Decode(block, binary.LittleEndian, &sb); err != nil || len(block) != blockBytes || sb.Magic != magic {
		return sb, ErrForeign
	}
	if binary.LittleEndian.Uint32(block[blockBytes-4:]) != vfs.Sum(block[:blockBytes-4]) {
		return sb, errUnreadable
	}
	if !sb.knownVersion() || sb.Features&^knownFeatures != 0 {
		return sb, sb.unsupported()
	}
	root := sb.MetaSnapshot
	if sb.Layout.check() != nil || root.Blocks < 0 || root.Blocks > sb.Layout.SizeBytes/metaSnapshotBlockBytes ||
		root.Position < 0 || root.Position > maxNumber || root.Position%journal.LineBytes != 0 {
		return sb, errMalformed
	}
	return sb, nil
}

func (sb *superblock) knownVersion() bool {
	return sb.Version >= medium.FirstFormat && sb.Version <= formatVersion
}

func (sb *superblock) unsupported() error {
	return fmt.Errorf("%w (version %d, features %#x)", ErrUnsupported, sb.Version, sb.Features)
}

// superblockPair is what the two superblocks say.
type superblockPair struct {
	superblock
	holder  int  // the copy that it was read from
	differ  bool // the other is older, or invalid
	invalid bool
}

func readSuperblocks(m medium.Medium) (superblockPair, error) {
	var copies [2]superblock
	errs := [2]error{ErrForeign, ErrForeign}
	block := make([]byte, blockBytes)
	for i, offset := range superblockOffsets {
		if offset+blockBytes > m.Info().SizeBytes {
			continue
		}
		if errs[i] = m.ReadAt(block, offset); errs[i] == nil {
			copies[i], errs[i] = decodeSuperblock(block)
		}
		if errors.Is(errs[i], ErrUnsupported) {
			return superblockPair{}, errs[i]
		}
	}
	holder := 0
	if errs[0] != nil || errs[1] == nil && copies[1].Generation > copies[0].Generation {
		holder = 1
	}
	if errs[holder] != nil {
		return superblockPair{}, explainNoSuperblock(m, copies, errs)
	}
	invalid := errs[1-holder] != nil
	t := superblockPair{copies[holder], holder, invalid || copies[0] != copies[1], invalid}
	if size := m.Info().SizeBytes; size < t.Layout.SizeBytes {
		return superblockPair{}, fmt.Errorf("%w, from %d bytes to %d", ErrCut, t.Layout.SizeBytes, size)
	}
	return t, nil
}

func explainNoSuperblock(m medium.Medium, copies [2]superblock, errs [2]error) error {
	if errors.Is(errs[0], ErrForeign) && errors.Is(errs[1], ErrForeign) {
		switch blank, err := isBlank(m); {
		case err != nil:
			return err
		case blank:
			return ErrBlank
		}
		return ErrForeign
	}
	// Another version may keep its checksum elsewhere.
	if copies[0].Magic == magic && !copies[0].knownVersion() && !copies[1].knownVersion() {
		return copies[0].unsupported()
	}
	return fmt.Errorf("%w (%s; %s)", ErrNoSuperblock, errs[0].Error(), errs[1].Error())
}

// Roots returns the ranges in which a store decides what the rest of its medium
// means: its superblocks and its journal. Anything else is durable before a
// root points to it, so two copies that have had the same fences are the same
// store once their roots are equal.
func Roots(m medium.Medium) ([]Range, error) {
	t, err := readSuperblocks(m)
	if err != nil {
		return nil, err
	}
	return []Range{span(medium.LabelBytes, t.Layout.zoneStart()-medium.LabelBytes)}, nil
}

// updateSuperblocks durably changes both copies.
func (s *Store) updateSuperblocks(change func(*superblock)) error {
	s.updating.Lock()
	defer s.updating.Unlock()
	change(&s.latest)
	s.latest.Generation++
	return writeSuperblocks(s.medium, s.latest.encode(), 0, 1)
}

// writeSuperblocks writes the given copies in turn, so a crash tears only one.
func writeSuperblocks(m medium.Medium, block []byte, copies ...int) error {
	for _, i := range copies {
		if err := m.WriteAt(block, superblockOffsets[i]); err != nil {
			return err
		}
		if err := m.Fence(); err != nil {
			return err
		}
	}
	return nil
}

// isBlank looks at both ends, where every known format leaves a signature, and
// at samples between them.
func isBlank(m medium.Medium) (bool, error) {
	const endBytes, sampleBytes, samples = 1 << 20, 64 << 10, 64
	size := m.Info().SizeBytes
	ranges := []Range{span(0, endBytes), span(size-endBytes, endBytes)}
	for i := range int64(samples) {
		ranges = append(ranges, span(size/samples*i&^(blockBytes-1), sampleBytes))
	}
	buffer := make([]byte, endBytes)
	for _, r := range ranges {
		if r = medium.Overlap(r, span(0, size)); r.Length == 0 {
			continue
		}
		if err := m.ReadAt(buffer[:r.Length], r.Offset); err != nil {
			return false, err
		}
		if !isZero(buffer[:r.Length]) {
			return false, nil
		}
	}
	return true, nil
}

func isZero(p []byte) bool { return len(p) == 0 || p[0] == 0 && bytes.Equal(p[1:], p[:len(p)-1]) }
