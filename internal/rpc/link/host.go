package link

import (
	"errors"
	"log/slog"
	"sync"

	"github.com/crfs/crfs/bufpool"
	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/shm"
	"github.com/crfs/crfs/internal/rpc/fabric/verbs"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/pincache"
	"github.com/crfs/crfs/rpcrdma"
)

// bounceBytes holds the largest payload and the longest messages of one call.
// Only the pages that are used cost anything.
const bounceBytes = 2 * oncrpc.MaxPayloadBytes

// Host is what rdma and shm connections share: the fabrics, the pin cache and
// bounce memory. The kernel limits pinned memory by process, so a process
// should have one, and gets it by leaving every Host option nil.
type Host struct {
	shm, verbs fabric.Fabric
	memory     rpcrdma.Memory
}

// HostStats describes a Host.
type HostStats struct {
	Pins  pincache.Stats `json:"pin_cache"`
	SHM   fabric.Stats   `json:"shm"`
	Verbs fabric.Stats   `json:"verbs"`
}

// NewHost returns a Host with a pin cache of its own.
func NewHost(pins pincache.Options) (*Host, error) {
	bounce, err := bufpool.New(bounceBytes, bounceBytes)
	if err != nil {
		return nil, err
	}
	return &Host{
		shm: shm.New(), verbs: verbs.New(verbs.Options{}),
		memory: rpcrdma.Memory{Pins: pincache.New(pins), Bounce: bounce},
	}, nil
}

var sharedHost = sync.OnceValues(func() (*Host, error) { return NewHost(pincache.Options{Log: slog.Default()}) })

func (h *Host) orShared() (*Host, error) {
	if h == nil {
		return sharedHost()
	}
	return h, nil
}

func (h *Host) fabric(u URL) fabric.Fabric {
	if u.Scheme == SHM {
		return h.shm
	}
	return h.verbs
}

// Stats returns the counts of h or, if h is nil, of the shared Host.
func (h *Host) Stats() HostStats {
	h, err := h.orShared()
	if err != nil {
		return HostStats{} // then nothing has used it
	}
	return HostStats{Pins: h.memory.Pins.Stats(), SHM: h.shm.Stats(), Verbs: h.verbs.Stats()}
}

// Close frees the memory of a Host from NewHost. Close its connections first.
func (h *Host) Close() error { return errors.Join(h.memory.Pins.Close(), h.memory.Bounce.Close()) }
