package mirror

import "sync/atomic"

// State is how a primary stands with its mirror.
type State string

// The states of a primary.
const (
	InStep     State = "current"
	CatchingUp State = "catching up"
	Waiting    State = "lost: writes wait for it"
	Degraded   State = "stale: new writes have one copy"
)

// State returns how p stands with its mirror.
func (p *Primary) State() State {
	p.mu.Lock()
	defer p.mu.Unlock()
	connected := p.out != nil && p.out.ctx.Err() == nil
	switch {
	case connected && p.current:
		return InStep
	case connected:
		return CatchingUp
	case p.needed:
		return Waiting
	default:
		return Degraded
	}
}

type counts struct {
	placedBytes, carriedBytes, copiedBytes, skippedBytes atomic.Uint64
	nativeFlushes, requestedFlushes                      atomic.Uint64
	losses, repairs, refusedWindows                      atomic.Uint64
	owedPieces                                           atomic.Int64
}

// Stats describes a Copy. The counts are of its work as a primary.
type Stats struct {
	Primary          int64  `json:"primary" help:"1 if this server is the primary."`
	InStep           int64  `json:"in_step" help:"1 if the two copies are connected and the mirror is current."`
	Epoch            int64  `json:"epoch" help:"Grows with each promotion."`
	OwedBytes        int64  `json:"owed_bytes" help:"Roughly what a catch-up has yet to compare."`
	PlacedBytes      uint64 `json:"placed_bytes_total" help:"Bytes sent to the mirror by RDMA WRITE."`
	CarriedBytes     uint64 `json:"carried_bytes_total" help:"Bytes sent to the mirror as payloads of calls."`
	CopiedBytes      uint64 `json:"copied_bytes_total" help:"Bytes copied to bring the mirror into step."`
	SkippedBytes     uint64 `json:"skipped_bytes_total" help:"Bytes that the mirror turned out to hold already."`
	NativeFlushes    uint64 `json:"native_flushes_total" help:"RDMA FLUSH operations sent to the mirror."`
	RequestedFlushes uint64 `json:"requested_flushes_total" help:"Flushes that the mirror was asked to carry out."`
	Losses           uint64 `json:"losses_total" help:"Times that the mirror was recorded as stale."`
	Repairs          uint64 `json:"repairs_total" help:"Damaged blocks restored from the mirror."`
}

// Stats returns the copy's status and counts.
func (c *Copy) Stats() Stats {
	n, label := &c.counts, c.Label()
	stats := Stats{
		Epoch: int64(label.Epoch), OwedBytes: n.owedPieces.Load() * pieceBytes,
		PlacedBytes: n.placedBytes.Load(), CarriedBytes: n.carriedBytes.Load(),
		CopiedBytes: n.copiedBytes.Load(), SkippedBytes: n.skippedBytes.Load(),
		NativeFlushes: n.nativeFlushes.Load(), RequestedFlushes: n.requestedFlushes.Load(),
		Losses: n.losses.Load(), Repairs: n.repairs.Load(),
	}
	p := c.primary.Load()
	if p != nil {
		stats.Primary = 1
	}
	if (p != nil && p.State() == InStep) || (label.Role == Current && c.HearsPrimary()) {
		stats.InStep = 1
	}
	return stats
}
