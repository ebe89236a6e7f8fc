package failover

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/internal/sys/chans"
)

const renewalsPerLease = 5

var errLapsed = errors.New("the lease in etcd has lapsed")

// etcdLease is a primary's right to serve. Once it has lapsed it is never renewed.
type etcdLease struct {
	etcd   *etcdClient
	pair   mirror.ID
	id     etcd.LeaseID
	record record

	ctx      context.Context // ends when the lease does
	end      context.CancelCauseFunc
	until    atomic.Int64 // by sinceBoot
	renewing sync.WaitGroup
}

var _ mirror.Arbiter = (*etcdLease)(nil)

// sinceBoot runs on while the machine is suspended, unlike Go's monotonic clock.
func sinceBoot() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		panic(err) // every Linux has this clock
	}
	return time.Duration(now.Nano())
}

func startLease(r *etcdClient, pair mirror.ID, id etcd.LeaseID, claimed record, asked time.Duration) *etcdLease {
	l := &etcdLease{etcd: r, pair: pair, id: id, record: claimed}
	l.ctx, l.end = context.WithCancelCause(context.Background())
	l.extend(asked)
	l.renewing.Go(l.renew)
	return l
}

// extend counts from before etcd was asked, and stops a twentieth short, so
// that the lease ends here first even if the two clocks differ in rate.
func (l *etcdLease) extend(asked time.Duration) {
	l.until.Store(int64(asked + l.etcd.timeout - l.etcd.timeout/20))
}

// Holds implements mirror.Arbiter.
func (l *etcdLease) Holds() bool {
	if int64(sinceBoot()) >= l.until.Load() {
		l.end(errLapsed)
	}
	return l.ctx.Err() == nil
}

func (l *etcdLease) renew() {
	for delay := l.etcd.timeout / renewalsPerLease; l.sleep(delay); {
		ctx, cancel := l.etcd.withTimeout(l.ctx)
		asked := sinceBoot()
		_, err := l.etcd.client.KeepAliveOnce(ctx, l.id)
		cancel()
		switch delay = l.etcd.timeout / pollsPerTimeout; {
		case errors.Is(err, rpctypes.ErrLeaseNotFound):
			l.end(errLapsed)
		case err == nil && l.Holds():
			l.extend(asked)
			delay = l.etcd.timeout / renewalsPerLease
		}
	}
}

// sleep reports whether the lease still holds after a delay.
func (l *etcdLease) sleep(delay time.Duration) bool {
	chans.Sleep(l.ctx.Done(), delay)
	return l.Holds()
}

// SetMirror implements mirror.Arbiter. It writes the record even if that would
// not change, so that an earlier attempt still under way can no longer succeed.
func (l *etcdLease) SetMirror(ctx context.Context, node mirror.ID) error {
	next := l.record
	next.Mirror = nameOf(node)
	for delay := time.Duration(0); l.sleep(delay); delay = l.etcd.timeout / pollsPerTimeout {
		seen, err := l.etcd.read(ctx, l.pair)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err != nil:
		case seen.holder != l.id:
			l.end(errLapsed)
		case l.etcd.swap(ctx, l.pair, seen, etcd.OpPut(recordKey(l.pair), next.String())) == nil:
			return nil
		}
	}
	return context.Cause(l.ctx)
}

// release ends the lease early, so that the other server need not wait for it.
func (l *etcdLease) release() {
	l.end(errors.New("the lease was given up"))
	l.renewing.Wait()
	ctx, cancel := l.etcd.withTimeout(context.Background())
	defer cancel()
	_, _ = l.etcd.client.Revoke(ctx, l.id) // otherwise it runs out
}
