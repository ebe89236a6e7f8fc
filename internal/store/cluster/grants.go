package cluster

import (
	"slices"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

const (
	grantIDs         = 256 // in one grant
	maxSessionGrants = 256 // beyond which its oldest lapses
	minGrantLife     = 10 * time.Second
	// ownSession holds the grants of the name server itself.
	ownSession = 0
)

// grantTable is the IDs that writers may still publish. An ID is one of the
// store's epochs and then a count, so none is given out twice.
type grantTable struct {
	placement persist.Placement
	life      time.Duration

	numbering sync.Mutex // taken before the store's lock
	next      vfs.ObjectID
	floor     uint32 // for the next epoch

	mu        sync.Mutex
	byFirst   map[vfs.ObjectID]*grant
	bySession map[uint64][]*grant // oldest first
}

type grant struct {
	first   vfs.ObjectID
	session uint64
	made    time.Time
	used    [grantIDs / 64]uint64
}

func (t *grantTable) init(placement persist.Placement, life time.Duration) {
	t.placement, t.life = placement, life
	t.byFirst, t.bySession = map[vfs.ObjectID]*grant{}, map[uint64][]*grant{}
}

// grant returns a right that is yet to be signed.
func (t *grantTable) grant(session uint64) (crfsproto.Right, error) {
	t.numbering.Lock()
	defer t.numbering.Unlock()
	if uint32(t.next) == 0 {
		epoch, err := t.placement.NewEpoch(t.floor)
		if err != nil {
			return crfsproto.Right{}, err
		}
		t.next = vfs.ObjectID(epoch) << 32
	}
	g := &grant{first: t.next, session: session, made: time.Now()}
	t.next += grantIDs

	t.mu.Lock()
	defer t.mu.Unlock()
	t.byFirst[g.first], t.bySession[session] = g, append(t.bySession[session], g)
	t.lapse(session, len(t.bySession[session])-maxSessionGrants)
	return crfsproto.Right{Session: session, ID: g.first, Count: grantIDs}, nil
}

// lapse ends so many of a session's oldest grants.
func (t *grantTable) lapse(session uint64, count int) {
	grants := t.bySession[session]
	for ; count > 0; count, grants = count-1, grants[1:] {
		delete(t.byFirst, grants[0].first)
	}
	if t.bySession[session] = grants; len(grants) == 0 {
		delete(t.bySession, session)
	}
}

func (t *grantTable) endSession(session uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lapse(session, len(t.bySession[session]))
}

func (t *grantTable) expire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for session, grants := range t.bySession {
		count := 0
		for count < len(grants) && time.Since(grants[count].made) > t.life {
			count++
		}
		t.lapse(session, count)
	}
}

// open returns the grant of an ID that may still be published, or nil.
func (t *grantTable) open(id vfs.ObjectID) *grant {
	if g := t.byFirst[id-id%grantIDs]; g != nil && g.used[id%grantIDs/64]&(1<<(id%64)) == 0 {
		return g
	}
	return nil
}

// use ends the grants of a session's copies, and reports whether all had one.
func (t *grantTable) use(session uint64, copies []vfs.Copy) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := true
	for _, c := range copies {
		if g := t.open(c.ID); g != nil && g.session == session {
			g.used[c.ID%grantIDs/64] |= 1 << (c.ID % 64)
		} else {
			all = false
		}
	}
	return all
}

// skipPast sees to it that no ID up to this one is granted from now on. One that
// is yet to be granted can exist if the store has gone back in time.
func (t *grantTable) skipPast(id vfs.ObjectID) {
	t.numbering.Lock()
	defer t.numbering.Unlock()
	if id >= t.next {
		t.next, t.floor = 0, max(t.floor, uint32(id>>32))
	}
}

// split separates the IDs that may still be published from those that never can be.
func (t *grantTable) split(ids []vfs.ObjectID) (open, settled []vfs.ObjectID) {
	for step := range slices.Chunk(ids, crfsproto.MaxIDs) {
		t.skipPast(slices.Max(step))
		t.mu.Lock()
		for _, id := range step {
			if t.open(id) != nil {
				open = append(open, id)
			} else {
				settled = append(settled, id)
			}
		}
		t.mu.Unlock()
	}
	return open, settled
}
