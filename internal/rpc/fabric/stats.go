package fabric

import "sync/atomic"

// Stats describes a fabric's work, over all its connections.
type Stats struct {
	Conns   int64 `json:"connections" help:"Open connections."`
	Regions int64 `json:"regions" help:"Memory regions now registered."`
	Grants  int64 `json:"grants" help:"Ranges now open to a peer."`

	Registrations uint64 `json:"registrations_total" help:"Memory registrations made, those for grants included."`
	Sends         uint64 `json:"sends_total" help:"SEND operations posted."`
	Reads         uint64 `json:"reads_total" help:"RDMA READ operations posted."`
	Writes        uint64 `json:"writes_total" help:"RDMA WRITE operations posted, with or without immediate."`
	Flushes       uint64 `json:"flushes_total" help:"RDMA FLUSH operations posted."`
	CopiedBytes   uint64 `json:"copied_bytes_total" help:"Bytes of one-sided operations that this end's CPU copied."`
	Sleeps        uint64 `json:"sleeps_total" help:"Waits that outlasted polling."`
	Overruns      uint64 `json:"overruns_total" help:"Connections ended by a message that found no buffer."`
}

// Counters is where a fabric keeps its Stats.
type Counters struct {
	Conns, Regions, Grants                       atomic.Int64
	Registrations, Sends, Reads, Writes, Flushes atomic.Uint64
	CopiedBytes, Sleeps, Overruns                atomic.Uint64
}

// Stats reads the counters.
func (c *Counters) Stats() Stats {
	return Stats{
		Conns: c.Conns.Load(), Regions: c.Regions.Load(), Grants: c.Grants.Load(),
		Registrations: c.Registrations.Load(), Sends: c.Sends.Load(), Reads: c.Reads.Load(),
		Writes: c.Writes.Load(), Flushes: c.Flushes.Load(), CopiedBytes: c.CopiedBytes.Load(),
		Sleeps: c.Sleeps.Load(), Overruns: c.Overruns.Load(),
	}
}
