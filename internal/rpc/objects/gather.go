package objects

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/vfs"
)

const (
	// fanOut is how many calls one read has under way.
	fanOut = 8
	// From this size a part's own round trip costs less than gathering's two copies.
	minLoneBytes = 256 << 10
	// maxGatherBytes is what one call gathers.
	maxGatherBytes = 1 << 20
)

// bundle is parts that one call can fetch from their first source.
type bundle struct {
	parts     []crfsproto.Part
	sizeBytes int
}

func lengthOf(part crfsproto.Part) int { return vfs.Part{Ranges: part.Ranges}.Length() }

func bundles(parts []crfsproto.Part) (all []bundle) {
	open := map[vfs.ServerID]int{} // by index in all
	for i, part := range parts {
		length := lengthOf(part)
		if len(part.Sources) == 0 || length >= minLoneBytes {
			all = append(all, bundle{parts[i : i+1], length})
			continue
		}
		server := part.Sources[0].Server
		at, isOpen := open[server]
		if !isOpen || all[at].sizeBytes+length > maxGatherBytes || len(all[at].parts) == crfsproto.MaxMapRanges {
			at, all = len(all), append(all, bundle{})
			open[server] = at
		}
		all[at] = bundle{append(all[at].parts, part), all[at].sizeBytes + length}
	}
	return all
}

// getEach gathers the small parts that share a server. It calls getOne for the
// other parts, and for those that gathering fails to get.
func (c *Client) getEach(ctx context.Context, parts []crfsproto.Part, into []byte, offset int64, getOne func(crfsproto.Part) error) error {
	if len(parts) == 1 {
		return getOne(parts[0])
	}
	var group errgroup.Group
	group.SetLimit(fanOut)
	for _, b := range bundles(parts) {
		group.Go(func() (err error) {
			if len(b.parts) > 1 && !c.shunsAll(b.parts[0].Sources[:1]) && c.gather(ctx, b, into, offset) == nil {
				return nil
			}
			for i := 0; i < len(b.parts) && err == nil; i++ {
				err = getOne(b.parts[i])
			}
			return err
		})
	}
	return group.Wait()
}

func (c *Client) gather(ctx context.Context, b bundle, into []byte, offset int64) error {
	args := make(crfsproto.Gather, len(b.parts))
	for i, part := range b.parts {
		args[i] = crfsproto.Slice{Right: part.Sources[0].Right, Skip: part.Sources[0].Skip, Length: lengthOf(part)}
	}
	data, giveBack := borrow(b.sizeBytes)
	defer giveBack()
	err := c.transfer(ctx, b.parts[0].Sources[0].Server, func(ctx context.Context, conn *Conn) error {
		if b.sizeBytes > conn.conn.MaxPayloadBytes() {
			return fmt.Errorf("the connection carries only %d bytes at once", conn.conn.MaxPayloadBytes())
		}
		return conn.data.ReadWith(ctx, conn.Send, crfsproto.ProcGather, &args, data)
	})
	if err != nil {
		return err
	}
	c.readBytes.Add(uint64(len(data)))
	for _, part := range b.parts {
		data = scatter(data, part, into, offset)
	}
	return nil
}
