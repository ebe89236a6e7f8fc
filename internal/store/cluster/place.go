package cluster

import (
	"math"
	"math/rand/v2"
	"slices"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// Place grants a session some IDs, and says which servers take new data.
func (c *Cluster) Place(session uint64) (crfsproto.Placing, error) {
	right, err := c.grants.grant(session)
	if err != nil {
		return crfsproto.Placing{}, err
	}
	return crfsproto.Placing{Right: c.keys.SignRight(right), Offers: c.offers()}, nil
}

func (m *member) takesData() bool { return m.up && m.State == Active && m.report.Problem == "" }

// offers weighs each server by its free space, and against the writes that queue there.
func (c *Cluster) offers() []crfsproto.Offer {
	var offers []crfsproto.Offer
	var writes []float64
	var meanWrites float64
	c.mu.RLock()
	for _, m := range c.members {
		if m.takesData() {
			offers, writes = append(offers, crfsproto.Offer{Server: m.id}), append(writes, float64(m.report.Writes))
			meanWrites += (float64(m.report.Writes) - meanWrites) / float64(len(writes))
		}
	}
	c.mu.RUnlock()
	if c.config.KeepsData {
		offers, writes = append(offers, crfsproto.Offer{Server: vfs.NameServer}), append(writes, meanWrites)
	}
	for i := range offers {
		o := &offers[i]
		h := c.placement.Holding(o.Server)
		if o.FreeBytes = h.FreeBytes; o.Server == vfs.NameServer {
			o.FreeBytes -= h.TotalBytes / 8 // for names and small files, while others have room
		}
		queue := max(1, writes[i]/(2*meanWrites+8))
		o.Weight = uint32(min(max(float64(o.FreeBytes>>20)/queue, 1), math.MaxUint32))
	}
	offers = slices.DeleteFunc(offers, func(o crfsproto.Offer) bool { return o.FreeBytes <= 0 })
	rand.Shuffle(len(offers), func(i, j int) { offers[i], offers[j] = offers[j], offers[i] })
	return offers[:min(len(offers), crfsproto.MaxOffers)]
}

// Address says how a caller of some rank reaches a data server.
func (c *Cluster) Address(rank crfsproto.Rank, id vfs.ServerID) (crfsproto.Address, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	m := c.members[id]
	if m == nil || m.State.lost() {
		return crfsproto.Address{}, vfs.Errorf(syscall.ENODEV, "the cluster has no data server %d", id)
	}
	return crfsproto.Address{URLs: m.URLs, Pass: c.keys.Pass(rank, id)}, nil
}

// Redeem checks that receipts are a session's, and are for the bytes of runs,
// and has publish record their object. Unless it does, the copies are garbage.
func (c *Cluster) Redeem(session uint64, runs []vfs.Run, receipts []crfsproto.Receipt, publish func(persist.Object) error) error {
	length, sum := vfs.Total(runs)
	copies := make([]vfs.Copy, len(receipts))
	for i, r := range receipts {
		if !c.keys.SignReceipt(session, r).Token.Equal(r.Token) {
			return crfsproto.ErrNotGranted // or was signed for a session that has been lost since
		}
		if int64(r.Length) != length || r.Sum != sum || slices.ContainsFunc(copies[:i], func(c vfs.Copy) bool { return c.Server == r.Server }) {
			return vfs.Errorf(syscall.EINVAL, "the receipt of object %d is not for these bytes", r.ID)
		}
		copies[i] = r.Copy
	}
	claimed := false
	err := publish(persist.Object{Copies: copies, Claim: func() error {
		if claimed = true; !c.grants.use(session, copies) || !c.current(receipts) {
			return crfsproto.ErrNotGranted
		}
		return nil
	}})
	if !claimed {
		c.grants.use(session, copies)
	}
	return err
}

// current reports whether the receipts are all from servers that are staying, and
// have not restarted since. The inventory after a restart would overlook them.
func (c *Cluster) current(receipts []crfsproto.Receipt) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return !slices.ContainsFunc(receipts, func(r crfsproto.Receipt) bool {
		m := c.members[r.Server]
		return m == nil || m.State != Active || m.boot != r.Boot
	})
}

// EndSession makes garbage of what a session has written and not published.
func (c *Cluster) EndSession(session uint64) {
	if c != nil {
		c.grants.endSession(session)
	}
}

// Map says where some of a file's bytes are, with the rights to read them.
func (c *Cluster) Map(file persist.File, offset int64, length int) (crfsproto.Map, error) {
	mapping, err := file.Map(offset, length, crfsproto.MaxMapRanges)
	return crfsproto.Map{Parts: c.sourced(mapping.Parts), End: mapping.End, SizeBytes: mapping.SizeBytes}, err
}

// sourced leaves out the copies on servers that are not up.
func (c *Cluster) sourced(parts []vfs.Part) []crfsproto.Part {
	sourced := make([]crfsproto.Part, len(parts))
	for i, part := range parts {
		sourced[i].Ranges = part.Ranges
		for _, stored := range part.Copies {
			if c.stateOf(stored.Server).answers() && len(sourced[i].Sources) < crfsproto.MaxSources {
				sourced[i].Sources = append(sourced[i].Sources, c.source(stored, part.Skip, part.Length()))
			}
		}
	}
	return sourced
}

func (c *Cluster) source(stored vfs.Copy, skip, length int) crfsproto.Source {
	return crfsproto.Source{Server: stored.Server, Right: c.keys.SignRight(crfsproto.Right{ID: stored.ID, Skip: skip, Length: length})}
}

func (s State) answers() bool { return s == Active || s == Retiring }

// stateOf takes a server whose record is lost to be away: it will join again.
func (c *Cluster) stateOf(id vfs.ServerID) State {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if m := c.members[id]; m != nil {
		return m.state()
	}
	return Away
}

func (m *member) state() State {
	if m.up || m.State.lost() {
		return m.State
	}
	return Away
}
