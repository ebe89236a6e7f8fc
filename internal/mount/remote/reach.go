package remote

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/crfs/crfs/internal/vfs"
)

// Reach is whether this node can connect to a data server.
type Reach struct {
	Server vfs.ServerID
	Err    error
}

// ReachDataServers connects once to each data server that is on offer for new
// data, and returns them in order. A lone server has none.
func (fs *FS) ReachDataServers(ctx context.Context) (all []Reach, err error) {
	if !fs.inCluster() {
		return nil, nil
	}
	placing, err := directory{fs}.Place(fs.objects.Near())
	if err != nil {
		return nil, err
	}
	for _, offer := range placing.Offers {
		if offer.Server != vfs.NameServer {
			all = append(all, Reach{Server: offer.Server})
		}
	}
	slices.SortFunc(all, func(a, b Reach) int { return cmp.Compare(a.Server, b.Server) })
	var dials sync.WaitGroup
	for i := range all {
		dials.Go(func() { all[i].Err = fs.reach(ctx, all[i].Server) })
	}
	dials.Wait()
	return all, nil
}

func (fs *FS) reach(ctx context.Context, server vfs.ServerID) error {
	address, err := directory{fs}.Address(server)
	if err != nil {
		return err
	}
	conn, err := fs.objects.Dial(ctx, address)
	if err == nil {
		conn.Close()
	}
	return err
}
