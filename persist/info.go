package persist

import (
	"fmt"
	"slices"
	"time"

	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/vfs"
)

// Info describes a store.
type Info struct {
	UUID    string
	Version uint32
	Created time.Time
	Epoch   uint64 // grows with each Open

	SizeBytes                int64
	CapacityBytes, FreeBytes int64 // for file data

	Files, Extents int64
	Checkpoints    int
	Exports        []string

	Objects int64  // that data servers hold for this store
	Member  Member // zero unless the store is a data server's
}

// Inspect describes the store on a medium, and writes nothing.
func Inspect(m medium.Medium) (Info, error) {
	r, err := recoverStore(m, nil)
	if err != nil {
		return Info{}, err
	}
	return newStore(r, Options{}).Info(), nil
}

// Info describes the store.
func (s *Store) Info() Info {
	s.mu.Lock()
	defer s.mu.Unlock()
	id, l := s.super.UUID, s.super.Layout
	info := Info{
		UUID:    fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:]),
		Version: s.format, Created: time.Unix(0, int64(s.super.Created)), Epoch: uint64(s.epoch),
		SizeBytes: l.SizeBytes,
		Files:     s.files(), Extents: s.extents, Checkpoints: len(s.seals),
		Objects: s.objectCount, Member: s.member(),
	}
	info.CapacityBytes, info.FreeBytes = s.ownCapacity()
	for _, e := range s.exports {
		if !e.holdsObjects() {
			info.Exports = append(info.Exports, e.name)
		}
	}
	slices.Sort(info.Exports)
	return info
}

// Stats counts a store's work since it was opened, and says how full it is.
type Stats struct {
	CapacityBytes int64 `json:"capacity_bytes" help:"Bytes of file data that the empty store holds."`
	FreeBytes     int64 `json:"free_bytes" help:"Bytes of file data that still fit."`
	MetadataBytes int64 `json:"metadata_bytes" help:"Share of the metadata budget in use."`
	MetadataFull  bool  `json:"metadata_full" help:"Whether the metadata budget is so nearly spent that writes and new files are refused."`
	Files         int64 `json:"files" help:"Files of every type."`
	Extents       int64 `json:"extents" help:"Extents of file data."`
	FreeZones     int64 `json:"free_zones" help:"Zones that hold nothing."`

	WrittenBytes   uint64 `json:"written_bytes_total" help:"Bytes written to files."`
	PlacedBytes    uint64 `json:"placed_bytes_total" help:"Written bytes that arrived in place, with no copy by the store."`
	ReadBytes      uint64 `json:"read_bytes_total" help:"Bytes read from files, or located for direct reads."`
	Records        uint64 `json:"records_total" help:"Changes journalled."`
	Commits        uint64 `json:"commits_total" help:"Journal writes, which concurrent changes share."`
	JournalBytes   uint64 `json:"journal_bytes_total" help:"Bytes written to the journal."`
	JournalStalls  uint64 `json:"journal_stalls_total" help:"Times that a change waited for a metadata snapshot to empty the journal."`
	Snapshots      uint64 `json:"snapshots_total" help:"Snapshots of the metadata."`
	CompactedBytes uint64 `json:"compacted_bytes_total" help:"Bytes moved out of sparse zones."`
	ScrubbedBytes  uint64 `json:"scrubbed_bytes_total" help:"Bytes that the scrub has read."`
	Duplicates     uint64 `json:"duplicates_total" help:"Repeated requests that got their first answer."`
	FullRefusals   uint64 `json:"full_refusals_total" help:"Changes refused for lack of space, quota or metadata budget."`
	ChecksumErrors uint64 `json:"checksum_errors_total" help:"Stored runs that failed their checksum when read."`
}

// Stats returns the counts so far.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.zones.Reclaim(s.journal.Durable())
	stats := s.counters
	stats.CapacityBytes, stats.FreeBytes = s.ownCapacity()
	stats.MetadataBytes, stats.Files, stats.Extents = s.metadataBytes, s.files(), s.extents
	stats.MetadataFull = s.budget-s.metadataBytes < min(2*extentCost*vfs.MaxBatchRuns, s.budget/8) // what one write may need
	stats.FreeZones = int64(s.zones.FreeCount())
	stats.Commits, stats.JournalBytes = s.journal.Written()
	return stats
}

// Capacity returns the bytes of file data that the store holds when empty, and that
// still fit. On a name server it counts the servers that take data.
func (s *Store) Capacity() (totalBytes, freeBytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.capacity()
}

// WrittenBytes is that counter of Stats, alone.
func (s *Store) WrittenBytes() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.counters.WrittenBytes
}
