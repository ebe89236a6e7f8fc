package shm

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// grantSlots bounds the grants of each end of a connection.
const grantSlots = 1024

// grantSlot is one of the dialler's grants, in the segment. Its state is
//
//	63       32   31   30        0
//	|   key   | open |  writers  |
//
// The dialler fills the other fields, then stores the key with open set. It
// revokes by clearing open, which needs no word from the acceptor:
//
//   - To write, the acceptor counts itself in writers, and the dialler waits
//     for those to leave.
//   - To read, it copies and then checks that the key is still open. If not, the
//     operation fails, so a revocation never waits for a reader.
type grantSlot struct {
	state  atomic.Uint64
	offset atomic.Uint64 // in the memfd, and also the grant's address
	length atomic.Uint32
	share  atomic.Uint32
	rights atomic.Uint32
	_      [cacheLineBytes - 28]byte
}

const (
	slotOpen    = 1 << 31
	slotWriters = slotOpen - 1
)

func openState(key uint32) uint64 { return uint64(key)<<32 | slotOpen }

func opens(state uint64, key uint32) bool { return state&^slotWriters == openState(key) }

func (s *segment) slotOf(key uint32) *grantSlot { return &s.grants[key%grantSlots] }

// keys hands out keys whose low bits are a free slot. The rest count up from a
// random start, so that a stale or foreign key opens nothing.
type keys struct {
	serial uint32
	live   []uint32 // by slot; zero if free
	free   []uint32 // the warmest last
}

var errNoKeys = fmt.Errorf("%w: a connection holds at most %d grants", fabric.ErrLimit, grantSlots)

func newKeys() keys { return keys{serial: rand.Uint32()} }

func (k *keys) take() (key uint32, err error) {
	slot := uint32(len(k.live))
	if last := len(k.free) - 1; last >= 0 {
		slot, k.free = k.free[last], k.free[:last]
	} else if slot == grantSlots {
		return 0, errNoKeys
	} else {
		k.live = append(k.live, 0)
	}
	for key == 0 {
		k.serial++
		key = k.serial*grantSlots + slot
	}
	k.live[slot] = key
	return key, nil
}

func (k *keys) isLive(key uint32) bool {
	slot := int(key % grantSlots)
	return key != 0 && slot < len(k.live) && k.live[slot] == key
}

// put frees a key, and reports whether it was live.
func (k *keys) put(key uint32) bool {
	if !k.isLive(key) {
		return false
	}
	k.live[key%grantSlots] = 0
	k.free = append(k.free, key%grantSlots)
	return true
}

func (k *keys) count() int { return len(k.live) - len(k.free) }
