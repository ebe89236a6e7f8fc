package inproc

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/store/dataserver"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/persist"
)

// ClusterKey is the key of every Cluster.
var ClusterKey = []byte("the key of a cluster in a test")

// Cluster is a name server and its data servers.
type Cluster struct {
	*Host
	NameDoor *Door
	Members  []Member // in the order of Add
}

// Member is a data server and its one door.
type Member struct {
	*Host
	DataDoor *Door
}

// StartCluster starts a name server that has no data servers yet.
func StartCluster(t testing.TB, options Options) *Cluster {
	t.Helper()
	options.Config.Cluster.Key = ClusterKey
	h := Start(t, options)
	return &Cluster{Host: h, NameDoor: h.Door(link.TCP)}
}

// Add joins a new data server, which listens on link.TCP or link.SHM, and waits until it is up.
func (c *Cluster) Add(scheme string, options Options) Member {
	c.t.Helper()
	m := c.Prepare(scheme, options)
	m.Boot()
	c.Members = append(c.Members, m)
	c.AwaitState(m, cluster.Active)
	return m
}

// Prepare makes a data server that is yet to boot.
func (c *Cluster) Prepare(scheme string, options Options) Member {
	c.t.Helper()
	h := format(c.t, options)
	door := h.Door(scheme)
	h.Options.Member = &dataserver.Config{Key: ClusterKey, Join: []string{c.NameDoor.URL.String()}, Advertise: []string{door.URL.String()}}
	return Member{h, door}
}

// AwaitState waits until the name server has a data server in a state.
func (c *Cluster) AwaitState(m Member, state cluster.State) {
	c.t.Helper()
	testenv.Await(c.t, "the data server is "+string(state), func() bool {
		return slices.ContainsFunc(c.Server.DataServers().Servers(), func(s cluster.Server) bool { return s.ID == m.Data.ID() && s.State == state })
	})
}

func (h *Host) bootData(ctx context.Context, m medium.Medium) (err error) {
	config := *h.Options.Member
	config.Survives, config.DataPath = m.Info().Survives, h.Options.Config.DataPath()
	data := dataserver.New(config)
	store, err := persist.OpenIf(m, persist.Options{Log: h.Options.Config.Logger}, func(info persist.Info) error { return data.Join(ctx, info) })
	if err != nil {
		return errors.Join(err, data.Close())
	}
	if err := data.Start(store); err != nil {
		return errors.Join(err, data.Close(), store.Close())
	}
	h.Store, h.Data = store, data
	return nil
}
