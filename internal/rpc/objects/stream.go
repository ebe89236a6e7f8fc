package objects

import (
	"slices"
	"sync"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
)

// keptMaps is enough for the reads that a reader has under way.
const keptMaps = 4

// MapAhead returns a file that maps more than it is asked for, and more each
// time, so that a sequential reader seldom calls the name server.
func MapAhead(file File) File { return &mappedAhead{File: file} }

type mappedAhead struct {
	File

	mu         sync.Mutex // held during a call, whose answer the others want too
	kept       []keptMap
	aheadBytes int
	crowded    bool // a map cannot hold even what one read asks for
}

type keptMap struct {
	crfsproto.Map
	start int64
}

func (f *mappedAhead) Map(offset int64, length int) (crfsproto.Map, error) {
	if m, err := f.find(offset, length); m != nil || err != nil {
		return m.cut(offset, length), err
	}
	return f.File.Map(offset, length)
}

// find returns a map that has the byte at offset, or nil if maps are not worth keeping.
func (f *mappedAhead) find(offset int64, length int) (*keptMap, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.kept {
		if m.start <= offset && offset < m.End {
			return &m, nil
		}
	}
	if f.crowded {
		return nil, nil
	}
	f.aheadBytes = min(max(4*f.aheadBytes, length), crfsproto.MaxMapLength)
	m, err := f.File.Map(offset, f.aheadBytes)
	if err != nil {
		return nil, err
	}
	f.crowded = m.End < min(offset+int64(length), m.SizeBytes)
	f.kept = append(f.kept[max(0, len(f.kept)+1-keptMaps):], keptMap{m, offset})
	return &keptMap{m, offset}, nil
}

// cut returns the map of only some bytes. A part's ranges are in the file's order.
func (m *keptMap) cut(offset int64, length int) crfsproto.Map {
	if m == nil {
		return crfsproto.Map{}
	}
	cut := crfsproto.Map{End: min(m.End, offset+int64(length)), SizeBytes: m.SizeBytes}
	for _, part := range m.Parts {
		var ranges []vfs.Range
		skip := 0
		for _, r := range part.Ranges {
			start, end := max(r.Offset, offset), min(r.Offset+int64(r.Length), cut.End)
			if skip += int(min(start-r.Offset, int64(r.Length))); start < end {
				ranges = append(ranges, vfs.Range{Offset: start, Length: int(end - start)})
			}
		}
		if ranges == nil {
			continue
		}
		sources := slices.Clone(part.Sources)
		for i := range sources {
			sources[i].Skip += skip
		}
		cut.Parts = append(cut.Parts, crfsproto.Part{Sources: sources, Ranges: ranges})
	}
	return cut
}
