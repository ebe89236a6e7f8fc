package persist

import "github.com/crfs/crfs/internal/vfs"

// shareRanges bounds what Shares looks at under the lock at once.
const shareRanges = 4096

// Shares returns how many bytes of a range each server holds, and how many are
// not in holes. What is evicted counts as the name server's.
func (f File) Shares(offset, length int64) (held map[vfs.ServerID]int64, dataBytes int64, err error) {
	held = map[vfs.ServerID]int64{}
	for end := offset + length; offset < end; {
		m, err := f.Map(offset, int(end-offset), shareRanges)
		if err != nil {
			return nil, 0, err
		}
		for _, part := range m.Parts {
			bytes := int64(part.Length())
			if dataBytes += bytes; len(part.Copies) == 0 {
				held[vfs.NameServer] += bytes
			}
			for _, stored := range part.Copies {
				held[stored.Server] += bytes
			}
		}
		offset, end = m.End, min(end, m.SizeBytes)
	}
	return held, dataBytes, nil
}
