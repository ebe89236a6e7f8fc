package objects

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	// placingLife is how long a Placing is used, and so how soon a new server gets writes.
	placingLife = time.Second
	// A write is given up once it has taken this long, and this many times as long as most.
	minPatience, patienceFactor = 3 * time.Second, 8
	// maxLapses is how often the name server may refuse an object's ID before Put gives up.
	maxLapses = 3
)

// ErrNoServer means that no server on offer took a write. Nothing was published.
var ErrNoServer = errors.New("no data server took the write")

// placer chooses servers and IDs.
type placer struct {
	crfsproto.Placing
	used    uint32 // of its IDs
	asked   time.Time
	typical time.Duration // of recent writes
}

// choice is where one try of a write goes.
type choice struct {
	server   *server
	right    crfsproto.Right
	id       vfs.ObjectID
	patience time.Duration // 0 if there is nowhere else to go
}

// MaxObjectBytes returns the most that every connection so far could carry in one call.
func (c *Client) MaxObjectBytes() int { return int(c.maxObjectBytes.Load()) }

// Put writes a batch to a data server and calls publish, whose error it returns.
// If the name server is on offer it may call keep instead. A server that is
// slow, full or away is passed over, so Put fails only with ErrNoServer, or
// because the batch or the name server does.
func (c *Client) Put(batch vfs.Batch, keep func() error, publish func(crfsproto.Receipt) error) error {
	var tried []vfs.ServerID
	failure := ErrNoServer
	for lapses := 0; lapses < maxLapses; {
		to, err := c.choose(len(batch.Data), tried)
		if err != nil {
			return err
		}
		if to.server == nil {
			break
		}
		if len(tried)+lapses > 0 {
			c.redirectedWrites.Add(1)
		}
		if to.server.id == vfs.NameServer {
			err = keep()
			if c.finish(to, err); !errors.Is(err, syscall.ENOSPC) {
				return err
			}
			tried = append(tried, vfs.NameServer)
			continue
		}
		receipt, err := c.write(to, batch)
		switch c.finish(to, err); {
		case errors.Is(err, vfs.ErrChecksum) && batch.Verify() != nil:
			return err
		case err != nil:
			tried, failure = append(tried, to.server.id), fmt.Errorf("%w: server %d: %s", ErrNoServer, to.server.id, err.Error())
			continue
		}
		if err = publish(receipt); !errors.Is(err, crfsproto.ErrNotGranted) {
			return err
		}
		lapses++
		c.forget(to.right)
	}
	return failure
}

// Refresh has the next write ask the name server afresh where it may go.
func (c *Client) Refresh() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.placer.asked = time.Time{}
}

func (c *Client) forget(right crfsproto.Right) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.placer.Right == right {
		c.placer.asked = time.Time{}
	}
}

// choose returns no server if none that is on offer will do.
func (c *Client) choose(sizeBytes int, tried []vfs.ServerID) (choice, error) {
	c.refreshing.Lock()
	defer c.refreshing.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	p := &c.placer
	if p.used == p.Right.Count || time.Since(p.asked) > placingLife {
		c.mu.Unlock()
		placing, err := c.directory.Place()
		c.mu.Lock()
		if err != nil {
			return choice{}, err
		}
		c.adopt(placing)
	}
	var best *server
	var offer *crfsproto.Offer
	choices := 0
	for i := range p.Offers {
		o := &p.Offers[i]
		s := c.server(o.Server)
		if o.FreeBytes < int64(sizeBytes) || s.shunned() || slices.Contains(tried, s.id) {
			continue
		}
		// Under load the quickest servers get the most. Otherwise the weights decide.
		if choices++; best == nil || s.writes < best.writes || s.writes == best.writes && s.turn < best.turn {
			best, offer = s, o
		}
	}
	if best == nil || p.used == p.Right.Count {
		return choice{}, nil
	}
	best.writes++
	best.turn += float64(sizeBytes) / float64(max(offer.Weight, 1))
	offer.FreeBytes -= int64(sizeBytes)
	to := choice{server: best, right: p.Right, id: p.Right.ID + vfs.ObjectID(p.used)}
	if p.used++; choices > 1 {
		to.patience = max(minPatience, patienceFactor*p.typical)
	}
	return to, nil
}

// adopt takes a new Placing. A server that was not on offer starts level with
// those that were, and at a random place among them so that clients differ.
func (c *Client) adopt(placing crfsproto.Placing) {
	p := &c.placer
	level := 0.0
	for i, o := range p.Offers {
		if turn := c.server(o.Server).turn; i == 0 || turn < level {
			level = turn
		}
	}
	for _, o := range placing.Offers {
		s, stride := c.server(o.Server), vfs.MaxBatchBytes/float64(max(o.Weight, 1))
		if slices.ContainsFunc(p.Offers, func(old crfsproto.Offer) bool { return old.Server == o.Server }) {
			s.turn = min(s.turn-level, 2*stride)
		} else {
			s.turn = rand.Float64() * stride
		}
	}
	p.Placing, p.used, p.asked = placing, 0, time.Now()
}

func (c *Client) finish(to choice, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	to.server.writes--
	if !errors.Is(err, syscall.ENOSPC) {
		return
	}
	for i, o := range c.placer.Offers {
		if o.Server == to.server.id {
			c.placer.Offers[i].FreeBytes = 0
		}
	}
}

func (c *Client) write(to choice, batch vfs.Batch) (receipt crfsproto.Receipt, err error) {
	ctx, began := context.Background(), time.Now()
	if to.patience > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, to.patience)
		defer cancel()
	}
	args := crfsproto.Write{ID: crfsproto.OpenID(to.id), Runs: slices.Clone(batch.Runs)}
	for i, offset := 0, int64(0); i < len(args.Runs); i++ {
		args.Runs[i].Offset, offset = offset, offset+int64(args.Runs[i].Length)
	}
	err = c.transfer(ctx, to.server.id, func(ctx context.Context, conn *Conn) error {
		if most := max(1, conn.conn.MaxPayloadBytes()); most < len(batch.Data) {
			c.maxObjectBytes.Store(int64(min(most, c.MaxObjectBytes())))
			return fmt.Errorf("the connection carries only %d bytes at once", most)
		}
		return classify(conn.data.Write(ctx, conn.with(to.right), args, batch.Data, &receipt))
	})
	if err == nil {
		c.writtenBytes.Add(uint64(len(batch.Data)))
	}
	if err == nil || ctx.Err() != nil { // if all are slow, patience grows
		c.mu.Lock()
		defer c.mu.Unlock()
		c.placer.typical += (time.Since(began) - c.placer.typical) / 8
	}
	return receipt, err
}
