package persist

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"math/bits"
	"time"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// FormatOptions are the choices of Format. The zero value suits any medium.
type FormatOptions struct {
	// Force formats a medium that is not blank, and so destroys what it holds.
	Force bool
	// JournalBytes overrides the size that follows from the medium's.
	JournalBytes int64
}

// Format makes an empty store that fills the medium.
func Format(m medium.Medium, options FormatOptions) error {
	l := defaultLayout(m.Info().SizeBytes)
	l.JournalBytes = cmp.Or(options.JournalBytes, l.JournalBytes)
	if err := l.check(); err != nil {
		return err
	}
	if !options.Force {
		if blank, err := isBlank(m); !blank {
			return cmp.Or(err, ErrNotBlank)
		}
	}
	if err := erase(m, l); err != nil {
		return err
	}
	sb := superblock{Magic: magic, Version: formatVersion, Salt: random(), Created: vfs.Time(time.Now().UnixNano()), Layout: l}
	_, _ = rand.Read(sb.UUID[:]) // it cannot fail
	_, _ = rand.Read(sb.Secret[:])
	sb.UUID[6], sb.UUID[8] = sb.UUID[6]&0x0f|0x40, sb.UUID[8]&0x3f|0x80
	if err := writeSuperblocks(m, sb.encode(), 0, 1); err != nil {
		return err
	}
	if err := sb.ring(m).WriteMark(0); err != nil {
		return err
	}
	return m.Fence()
}

// erase zeroes the head of the medium, so that no crash leaves an old
// superblock beside a new one. On a disk it zeroes the journal too: a first
// write to a file's block makes fdatasync commit the host's own journal.
func erase(m medium.Medium, l layout) error {
	end := int64(journalStart)
	if m.Memory() == nil {
		end = l.zoneStart()
	}
	zeros := make([]byte, min(end, 4<<20))
	for offset := int64(0); offset < end; offset += int64(len(zeros)) {
		if err := m.WriteAt(zeros[:min(int64(len(zeros)), end-offset)], offset); err != nil {
			return err
		}
	}
	return m.Fence()
}

func defaultLayout(sizeBytes int64) layout {
	powerOfTwo := func(n int64) int64 { return 1 << bits.Len64(uint64(n)) >> 1 }
	return layout{
		SizeBytes:    sizeBytes,
		JournalBytes: min(max(powerOfTwo(sizeBytes/64), 512<<10), 256<<20),
		ZoneBytes:    max(min(powerOfTwo(sizeBytes/256), 4<<20), minZoneBytes, 2*powerOfTwo(sizeBytes/maxZones)),
	}
}

func random() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // it cannot fail
	return binary.LittleEndian.Uint64(b[:])
}
