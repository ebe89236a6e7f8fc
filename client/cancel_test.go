package client_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
)

var errGaveUp = errors.New("the test gave up")

// cancelAt returns a context that ends when the next call of proc reaches the
// server, which then holds that call until release.
func cancelAt(t *testing.T, door *inproc.Door, proc crfsproto.Proc) (ctx context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(t.Context())
	released := make(chan struct{})
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(release)
	door.Intercept(func(req *oncrpc.Request, serve, _ func()) {
		if req.Procedure == proc.Procedure() && ctx.Err() == nil {
			cancel(errGaveUp)
			<-released
		}
		serve()
	})
	return ctx, release
}

func callsWithAContext(c *client.Client, file *client.File) map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"Commit":    func(ctx context.Context) error { return c.Commit(ctx, "job/1") },
		"Uncommit":  func(ctx context.Context) error { return c.Uncommit(ctx, "job/1") },
		"Snapshot":  func(ctx context.Context) error { return c.Snapshot(ctx, "job/1", "job/2") },
		"Restore":   func(ctx context.Context) error { return c.Restore(ctx, "job/1", "job/2") },
		"SetPolicy": func(ctx context.Context) error { return c.SetPolicy(ctx, "job", client.Policy{Keep: 1}) },
		"Policy":    func(ctx context.Context) error { return errorOf(c.Policy(ctx, "job")) },
		"Latest":    func(ctx context.Context) error { return errorOf(c.Latest(ctx, "job")) },
		"FindLatest": func(ctx context.Context) error {
			return errorOf(c.FindLatest(ctx, "job", client.LatestOptions{SetAside: true}))
		},
		"ListCheckpoints": func(ctx context.Context) error { return errorOf(c.ListCheckpoints(ctx, "job")) },
		"StatCheckpoint":  func(ctx context.Context) error { return errorOf(c.StatCheckpoint(ctx, "job/1")) },
		"Verify":          func(ctx context.Context) error { return errorOf(c.Verify(ctx, "job/1")) },
		"Manifest":        func(ctx context.Context) error { return errorOf(c.Manifest(ctx, "job/1")) },
		"WaitDrained":     func(ctx context.Context) error { return c.WaitDrained(ctx, "job/1") },
		"Lock":            func(ctx context.Context) error { return file.Lock(ctx, client.Exclusive) },
		"LockRange":       func(ctx context.Context) error { return file.LockRange(ctx, client.Exclusive, 0, 0) },
	}
}

func TestContextsEndCallsThatTheServerHolds(t *testing.T) {
	for _, scheme := range []string{link.TCP, link.SHM} {
		door := inproc.Start(t, inproc.Options{}).Door(scheme)
		c := dial(t, door)
		must(t, c.MkdirAll("job/1", 0o777))
		for name, call := range callsWithAContext(c, create(t, c)) {
			t.Run(scheme+"/"+name, func(t *testing.T) {
				proc := crfsproto.ProcLookup
				if name == "Lock" || name == "LockRange" {
					proc = crfsproto.ProcSetLock
				}
				ctx, _ := cancelAt(t, door, proc)
				wantError(t, call(ctx), errGaveUp)
				must(t, c.WriteFile("meanwhile", []byte(name), 0o666))
			})
		}
		if reconnects := c.Stats().CRFS.Link.Reconnects; reconnects != 0 {
			t.Errorf("%s reconnected %d times", scheme, reconnects)
		}
	}
}

func TestContextsEndCallsWhileTheServerIsAway(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	c := dial(t, host.Door(link.SHM))
	must(t, c.MkdirAll("job/1", 0o777))
	file := create(t, c)
	host.Stop()
	for name, call := range callsWithAContext(c, file) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		if err := call(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s gave %v", name, err)
		}
		cancel()
	}
	host.Boot()
	must(t, file.Close())
	listing, err := c.ListCheckpoints(t.Context(), "job")
	if must(t, err); len(listing.Checkpoints) != 1 || listing.Checkpoints[0].State != client.Uncommitted {
		t.Errorf("cancelled calls left %+v", listing)
	}
}

func TestACommitThatWasSentOutlivesItsContext(t *testing.T) {
	door := inproc.Start(t, inproc.Options{}).Door(link.SHM)
	c := dial(t, door)
	must(t, c.MkdirAll("job/1", 0o777))
	ctx, release := cancelAt(t, door, crfsproto.ProcCheckpointChange)
	wantError(t, c.Commit(ctx, "job/1"), errGaveUp)
	release()
	testenv.Await(t, "the commit lands", func() bool { return errorOf(c.Latest(t.Context(), "job")) == nil })
}

func TestALockGrantedTooLateIsGivenBack(t *testing.T) {
	door := inproc.Start(t, inproc.Options{}).Door(link.SHM)
	file, prober := create(t, dial(t, door)), create(t, dial(t, door))
	must(t, errors.Join(file.LockRange(t.Context(), client.Shared, 0, 2), file.LockRange(t.Context(), client.Exclusive, 3, 1)))

	ctx, release := cancelAt(t, door, crfsproto.ProcSetLock)
	wantError(t, file.LockRange(ctx, client.Exclusive, 1, 0), errGaveUp)
	release()
	must(t, file.LockRange(t.Context(), client.Shared, 6, 1)) // it follows the undoing
	if got := holdings(t, prober); got != "ss.x..s." {
		t.Errorf("the ranges are %s", got)
	}

	ctx, release = cancelAt(t, door, crfsproto.ProcSetLock)
	wantError(t, file.Lock(ctx, client.Exclusive), errGaveUp)
	release()
	must(t, file.UnlockRange(0, 0))
	if got, err := prober.TryLock(client.Exclusive); !got {
		t.Errorf("the whole file is still locked (%v)", err)
	}
}
