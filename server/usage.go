package server

import (
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/store/checkpoint"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// ExportStats describes one export. Its metrics have the export as their only label.
type ExportStats struct {
	Name          string `json:"name" label:"export"`
	UsedBytes     int64  `json:"used_bytes" help:"Bytes that the export's files hold, every copy counted."`
	Files         int64  `json:"files" help:"Files of every type in the export."`
	QuotaBytes    int64  `json:"quota_bytes" help:"The export's quota, or 0 if it has none."`
	Sessions      int    `json:"sessions" help:"Clients with a session on the export."`
	WrittenBytes  uint64 `json:"written_bytes_total" help:"Bytes that clients have written to the export, on any server."`
	ReadBytes     uint64 `json:"read_bytes_total" help:"Bytes that clients have read from the export, or have located on data servers."`
	QuotaRefusals uint64 `json:"quota_refusals_total" help:"Changes that a quota refused."`
	checkpoint.Totals
}

// ExportUsage says who and what has filled an export.
type ExportUsage struct {
	ExportStats
	Users, Groups []persist.Account
	Parents       []checkpoint.Parent
}

// Space is that of the whole store, or of all the servers that take a cluster's data.
type Space struct {
	CapacityBytes  int64 `json:"capacity_bytes" help:"Bytes of file data that the store, or the whole cluster, holds when empty."`
	FreeBytes      int64 `json:"free_bytes" help:"Bytes of that which are free."`
	EvictableBytes int64 `json:"evictable_bytes" help:"Bytes of drained checkpoints, which are evicted when room is short."`
}

// Usage is what a server holds, and what it has yet to drain.
type Usage struct {
	Space   Space
	Exports []ExportUsage
	Drain   checkpoint.Queue
}

// Usage takes time in proportion to the checkpoints and the owners of files.
func (s *Server) Usage() (u Usage) {
	u.Space.CapacityBytes, u.Space.FreeBytes = s.store.Capacity()
	sessions := map[string]int{}
	for _, se := range s.sessions.all() {
		sessions[se.export.Name]++
	}
	summaries, queue := s.checkpoints.Summarize()
	for _, e := range s.exports.All() {
		held, summary := e.FS.Usage(), summaries[e.Name]
		u.Space.EvictableBytes += summary.EvictableBytes
		u.Exports = append(u.Exports, ExportUsage{ExportStats{
			Name: "/" + e.Name, UsedBytes: held.Total.Used.Bytes, Files: held.Total.Used.Files, QuotaBytes: held.Total.Limit.Bytes,
			Sessions: sessions[e.Name], WrittenBytes: e.Meter.Written.Load(), ReadBytes: e.Meter.Read.Load(),
			QuotaRefusals: e.QuotaRefusals.Load(), Totals: summary.Totals,
		}, held.Users, held.Groups, summary.Parents})
	}
	u.Drain = queue
	return u
}

// countRead counts as much of a range as lies within the file.
func (call *crfsCall) countRead(file persist.File, offset int64, length int) {
	if attr, err := file.Attr(); err == nil && offset >= 0 {
		call.session.meters().Read(max(0, min(int64(length), attr.Size-offset)))
	}
}

func (call *crfsCall) countWrite(runs []vfs.Run) {
	var bytes int64
	for _, run := range runs {
		bytes += int64(run.Length)
	}
	call.session.meters().Wrote(bytes)
}

// countMapped counts what a client is about to fetch from data servers. It reads the rest here.
func (call *crfsCall) countMapped(mapped crfsproto.Map) {
	var bytes int64
	for _, part := range mapped.Parts {
		for i := 0; len(part.Sources) > 0 && i < len(part.Ranges); i++ {
			bytes += int64(part.Ranges[i].Length)
		}
	}
	call.session.meters().Read(bytes)
}
