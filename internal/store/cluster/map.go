package cluster

import (
	"slices"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Map says where some bytes of a view of a file are, with the rights to read them.
func (c *Cluster) Map(file persist.File, stride vfs.Stride, offset int64, length int) (crfsproto.Map, error) {
	var parts []vfs.Part
	m, room := crfsproto.Map{End: offset}, crfsproto.MaxMapRanges
	for at, r := range stride.Ranges(offset, length) {
		record, err := file.Map(r.Offset, r.Length, room)
		if err != nil {
			return m, err
		}
		ranges := 0
		for _, part := range record.Parts {
			for i := range part.Ranges {
				part.Ranges[i].Offset += at - r.Offset
			}
			parts, ranges = appendPart(parts, part), ranges+len(part.Ranges)
		}
		m.End, m.SizeBytes = record.End+at-r.Offset, stride.Size(record.SizeBytes)
		if room -= max(ranges, 1); room <= 0 || record.End < r.Offset+int64(r.Length) {
			break
		}
	}
	m.Parts = c.sourced(parts)
	return m, nil
}

// appendPart joins records that lie back to back in both the view and their
// object, as they do when a rank had a mount to itself.
func appendPart(parts []vfs.Part, part vfs.Part) []vfs.Part {
	if n := len(parts); n > 0 && len(part.Copies) > 0 && len(part.Ranges) == 1 && len(parts[n-1].Ranges) == 1 {
		last, r := parts[n-1], &parts[n-1].Ranges[0]
		if slices.Equal(last.Copies, part.Copies) && last.Skip+r.Length == part.Skip && r.Offset+int64(r.Length) == part.Ranges[0].Offset {
			r.Length += part.Ranges[0].Length
			return parts
		}
	}
	return append(parts, part)
}
