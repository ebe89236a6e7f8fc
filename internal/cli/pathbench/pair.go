package pathbench

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/pincache"
	"github.com/crfs/crfs/rpcrdma"
)

// pair is a server and one connection to it. Both count in the same places.
type pair struct {
	host          *link.Host
	resources     *oncrpc.Resources
	conn          *rpcrdma.Conn
	local, served []byte
	exposed       oncrpc.Remote
	opened        []io.Closer
}

func (p *pair) open(ctx context.Context, u link.URL, m method, sizeBytes int) (err error) {
	for _, memory := range []*[]byte{&p.local, &p.served} {
		mapping, err := offheap.Alloc("paths", sizeBytes)
		if err != nil {
			return err
		}
		*memory, p.opened = mapping.Bytes(), append(p.opened, mapping)
	}
	if p.host, err = link.NewHost(pincache.Options{RegisterEachIO: m.uncached}); err != nil {
		return err
	}
	p.opened = append(p.opened, p.host)
	if p.resources, err = oncrpc.NewResources(oncrpc.Limits{Connections: 1}); err != nil {
		return err
	}
	p.opened = append(p.opened, p.resources)
	listener, err := link.Listen(u, &echo.Service{Memory: p.served},
		link.ListenOptions{Resources: p.resources, Host: p.host, RDMA: rpcrdma.ListenOptions{ReadRead: m.readRead}})
	if err != nil {
		return err
	}
	p.opened = append(p.opened, listener)
	return p.dial(ctx, listener.URL(), m)
}

func (p *pair) dial(ctx context.Context, u link.URL, m method) error {
	tuning := rpcrdma.DialOptions{Path: m.path, ReadRead: m.readRead, RestAfter: time.Hour}
	conn, err := link.Dial(ctx, u, link.DialOptions{Host: p.host, Meter: &p.resources.Meter, RDMA: tuning})
	if err != nil {
		return err
	}
	p.conn, p.opened = conn.(*rpcrdma.Conn), append(p.opened, conn)
	if !m.direct {
		return nil
	}
	reply, err := conn.Do(ctx, echo.Expose(0, len(p.served)))
	p.exposed = echo.Exposed(reply)
	return err
}

func (p *pair) close() (err error) {
	for _, closer := range slices.Backward(p.opened) {
		err = errors.Join(err, closer.Close())
	}
	return err
}

type counts struct{ roundTrips, copiedBytes, keys, registrations, hits, misses uint64 }

func (p *pair) counts() counts {
	traffic, host := p.resources.Meter.Traffic(), p.host.Stats()
	return counts{
		roundTrips: traffic.RoundTrips, copiedBytes: traffic.CopiedBytes, keys: traffic.Exposures,
		registrations: host.SHM.Registrations + host.Verbs.Registrations, hits: host.Pins.Hits, misses: host.Pins.Misses,
	}
}

func (c counts) since(before counts, transfers, sizeBytes int) Row {
	each := func(now, then uint64) float64 { return float64(now-then) / float64(transfers) }
	row := Row{
		RoundTrips: each(c.roundTrips, before.roundTrips), Copies: each(c.copiedBytes, before.copiedBytes) / float64(sizeBytes),
		Registrations: each(c.registrations, before.registrations), Keys: each(c.keys, before.keys),
	}
	if hits, misses := c.hits-before.hits, c.misses-before.misses; hits+misses > 0 {
		row.PinHitRate = new(float64(hits) / float64(hits+misses))
	}
	return row
}
