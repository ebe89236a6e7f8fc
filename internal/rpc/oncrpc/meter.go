package oncrpc

import (
	"sync/atomic"

	"github.com/crfs/crfs/internal/sys/offheap"
)

// Meter counts the traffic of any number of connections, at one end of them.
type Meter struct {
	Stream, Inline, Fast, ReadChunk, WriteChunk, LongCall, LongReply, Put, Get PathMeter

	RoundTrips, Flushes, Copies, CopiedBytes, Exposures, CreditStalls atomic.Uint64
}

// PathMeter counts the transfers that took one path.
type PathMeter struct{ transfers, bytes atomic.Uint64 }

// Add counts one transfer.
func (p *PathMeter) Add(sizeBytes int) {
	p.transfers.Add(1)
	p.bytes.Add(uint64(sizeBytes))
}

func (p *PathMeter) load() (transfers, bytes uint64) { return p.transfers.Load(), p.bytes.Load() }

// Copy is the built-in copy, counted. Either side may be mapped from a file or a
// device, and a fault there is an error.
func (m *Meter) Copy(dst, src []byte) error {
	m.CountCopy(min(len(dst), len(src)))
	return offheap.Guard(func() { copy(dst, src) })
}

// CountCopy counts a payload that was copied as part of its message.
func (m *Meter) CountCopy(sizeBytes int) {
	if sizeBytes > 0 {
		m.Copies.Add(1)
		m.CopiedBytes.Add(uint64(sizeBytes))
	}
}

// Traffic describes a Meter. Bytes are those of payloads, except that
// long calls and long replies count whole messages.
type Traffic struct {
	StreamCalls     uint64 `json:"tcp_calls_total" help:"Calls over TCP."`
	StreamBytes     uint64 `json:"tcp_bytes_total" help:"Payload bytes over TCP."`
	InlineCalls     uint64 `json:"inline_calls_total" help:"Calls whose payload, if any, rode in a SEND."`
	InlineBytes     uint64 `json:"inline_bytes_total" help:"Payload bytes that rode in a SEND."`
	FastCalls       uint64 `json:"fast_calls_total" help:"Calls written into a fast buffer."`
	FastBytes       uint64 `json:"fast_bytes_total" help:"Payload bytes written into fast buffers."`
	ReadChunkCalls  uint64 `json:"read_chunk_calls_total" help:"Calls whose payload the server pulled."`
	ReadChunkBytes  uint64 `json:"read_chunk_bytes_total" help:"Bytes in read chunks."`
	WriteChunkCalls uint64 `json:"write_chunk_calls_total" help:"Calls whose reply's payload was placed directly."`
	WriteChunkBytes uint64 `json:"write_chunk_bytes_total" help:"Bytes in write chunks."`
	LongCalls       uint64 `json:"long_calls_total" help:"Calls too long to send inline."`
	LongCallBytes   uint64 `json:"long_call_bytes_total" help:"Bytes in long calls."`
	LongReplies     uint64 `json:"long_replies_total" help:"Replies that came in a reply chunk."`
	LongReplyBytes  uint64 `json:"long_reply_bytes_total" help:"Bytes in long replies."`
	Puts            uint64 `json:"direct_writes_total" help:"RDMA WRITEs straight into the server's memory."`
	PutBytes        uint64 `json:"direct_write_bytes_total" help:"Bytes written directly."`
	Gets            uint64 `json:"direct_reads_total" help:"RDMA READs straight from the server's memory."`
	GetBytes        uint64 `json:"direct_read_bytes_total" help:"Bytes read directly."`
	Flushes         uint64 `json:"native_flushes_total" help:"RDMA FLUSH operations."`
	RoundTrips      uint64 `json:"round_trips_total" help:"Calls, RDMA READs and FLUSHes that this end waited for."`
	Copies          uint64 `json:"copies_total" help:"Payload copies that the transport made, the fabric's own apart."`
	CopiedBytes     uint64 `json:"copied_bytes_total" help:"Bytes in those copies."`
	Exposures       uint64 `json:"exposures_total" help:"Keys made for the peer and later revoked."`
	CreditStalls    uint64 `json:"credit_stalls_total" help:"Calls that waited for a credit."`
}

// Traffic returns the counts so far.
func (m *Meter) Traffic() Traffic {
	t := Traffic{
		Flushes: m.Flushes.Load(), RoundTrips: m.RoundTrips.Load(),
		Copies: m.Copies.Load(), CopiedBytes: m.CopiedBytes.Load(),
		Exposures: m.Exposures.Load(), CreditStalls: m.CreditStalls.Load(),
	}
	t.StreamCalls, t.StreamBytes = m.Stream.load()
	t.InlineCalls, t.InlineBytes = m.Inline.load()
	t.FastCalls, t.FastBytes = m.Fast.load()
	t.ReadChunkCalls, t.ReadChunkBytes = m.ReadChunk.load()
	t.WriteChunkCalls, t.WriteChunkBytes = m.WriteChunk.load()
	t.LongCalls, t.LongCallBytes = m.LongCall.load()
	t.LongReplies, t.LongReplyBytes = m.LongReply.load()
	t.Puts, t.PutBytes = m.Put.load()
	t.Gets, t.GetBytes = m.Get.load()
	return t
}
