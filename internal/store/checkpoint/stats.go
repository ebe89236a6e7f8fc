package checkpoint

import (
	"cmp"
	"sync/atomic"
)

// Stats is a snapshot of the service's work.
type Stats struct {
	Checkpoints     int     `json:"checkpoints" help:"Committed checkpoints."`
	WaitingToDrain  int     `json:"waiting_to_drain" help:"Checkpoints that have no drained copy yet."`
	Damaged         int     `json:"damaged" help:"Checkpoints that are known to be damaged."`
	DrainFailing    bool    `json:"drain_failing" help:"Whether the last attempt to use the drain failed."`
	WritersWaiting  bool    `json:"writers_waiting" help:"Whether writers are waiting for the drain to make room."`
	RoomWaitSeconds float64 `json:"room_wait_seconds" help:"For how long writers have been waiting for room, or 0."`
	RoomWaits       uint64  `json:"room_waits_total" help:"Times that a change was told to wait for the drain to make room."`
	Drained         uint64  `json:"drained_total" help:"Checkpoints copied to the drain."`
	DrainedBytes    uint64  `json:"drained_bytes_total" help:"Bytes sent to the drain."`
	Evicted         uint64  `json:"evicted_total" help:"Checkpoints whose data has left the store."`
	ReadBackBytes   uint64  `json:"read_back_bytes_total" help:"Bytes of evicted files read from the drain."`
	Removed         uint64  `json:"removed_total" help:"Checkpoints removed by retention."`
	Adopted         uint64  `json:"adopted_total" help:"Checkpoints of an earlier store taken over from the drain."`
}

type counters struct {
	drained, drainedBytes, evicted, readBackBytes, removed, adopted, roomWaits atomic.Uint64
}

func (s *Service) drainFailure() error {
	return cmp.Or(s.scanner.failure(), s.drainer.failure(), s.pruner.failure(), s.evictor.failure())
}

// Stats returns the counters.
func (s *Service) Stats() Stats {
	c := &s.counters
	waited, waiting := s.pressure.lasted()
	stats := Stats{
		DrainFailing:   s.drainFailure() != nil,
		WritersWaiting: waiting, RoomWaitSeconds: waited.Seconds(), RoomWaits: c.roomWaits.Load(),
		Drained: c.drained.Load(), DrainedBytes: c.drainedBytes.Load(), Evicted: c.evicted.Load(),
		ReadBackBytes: c.readBackBytes.Load(), Removed: c.removed.Load(), Adopted: c.adopted.Load(),
	}
	ix := &s.index
	ix.mu.Lock()
	defer ix.mu.Unlock()
	s.dropWithdrawn()
	stats.Checkpoints, stats.Damaged, stats.WaitingToDrain = len(ix.byDir), ix.damaged, ix.waitingToDrain
	return stats
}
