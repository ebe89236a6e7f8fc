package mirror

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/crfs/crfs/internal/store/medium"
)

const (
	// overlapFromBytes is where a write to memory takes longer than starting a
	// goroutine.
	overlapFromBytes = 64 << 10
	// maxUnflushed is how many writes are remembered before one forces a flush.
	maxUnflushed = 4096
)

// ErrSuperseded means that the other server has been promoted.
var ErrSuperseded = errors.New("the other server has been promoted")

// Arbiter keeps the mirror's status where both servers can see it.
type Arbiter interface {
	// Holds reports whether this server is still surely the primary.
	Holds() bool
	// SetMirror records which copy is current, or that none is. It keeps trying
	// until it knows the outcome, and fails only if this server is deposed.
	SetMirror(ctx context.Context, node ID) error
}

// Contents is the open store, as a catch-up needs it.
type Contents interface {
	// InUse returns what a stale mirror must copy.
	InUse() []medium.Range
	// Scrub reads the store's data, and so has [Primary.Repair] fix what is damaged.
	Scrub(ctx context.Context)
}

// LeadOptions configures a Primary.
type LeadOptions struct {
	// Roots are the ranges in which the store decides what else counts.
	Roots []medium.Range
	// LastRecord says how far the roots of a copy reach. It only reads.
	LastRecord func(medium.Medium) (uint64, error)
	// Arbiter is nil if an operator decides.
	Arbiter Arbiter
	// Promoted says that the mirror was the primary until now, and is not worth
	// waiting for.
	Promoted bool
}

// Primary is a [medium.Medium] that is durable on two servers.
//
// It never fails a call because of the mirror, or because it has been deposed,
// for the store would pass that error on to a client that another server could
// have satisfied. The call waits instead. When Deposed is closed, drop the
// clients first and then Close, which fails the calls that wait.
type Primary struct {
	copy    *Copy
	local   medium.Medium
	info    medium.Info
	mapped  bool
	options LeadOptions

	ctx        context.Context // ends on being deposed
	depose     context.CancelCauseFunc
	started    sync.Once
	supervisor sync.WaitGroup
	opened     chan Contents
	detach     chan chan error
	holdTurn   sync.Mutex    // one hold at a time
	format     atomic.Uint32 // the store's

	mu      sync.Mutex
	changed sync.Cond
	closed  bool
	out     *outbound // where writes are forwarded, if anywhere
	settled bool      // the store may write: the roots agree, or need not
	needed  bool      // fences wait for the mirror
	current bool      // and its status is recorded

	writing []medium.Range // writes under way
	held    medium.Range   // where no write may begin

	unflushed []extent
	flushing  bool
	writes    uint64 // how many have joined unflushed
	flushed   uint64 // how many of those are durable on the mirror
}

var (
	_ medium.Medium = (*Primary)(nil)
	_ medium.Paired = (*Primary)(nil)
)

// Lead returns the medium on which to open the store. The copy must be severed,
// and labelled as Leading. The mirror is left alone until the first write, so a
// store that proves too damaged to open does it no harm.
func (c *Copy) Lead(options LeadOptions) (*Primary, error) {
	label := c.Label()
	p := &Primary{
		copy: c, local: c.medium, info: c.medium.Info(), mapped: c.medium.Memory() != nil, options: options,
		opened: make(chan Contents, 1), detach: make(chan chan error),
		settled: label.Degraded(), needed: !label.Degraded(),
	}
	// A client's FLUSH would reach only this copy.
	p.info.Persistent, p.info.SizeBytes = false, label.SizeBytes
	p.changed.L = &p.mu

	// Recovery will build on what it reads, which an earlier primary may have
	// placed here and never flushed.
	for _, r := range options.Roots {
		if p.mapped {
			if err := p.local.WriteBack(r.Offset, r.Length); err != nil {
				return nil, err
			}
		}
	}
	if err := p.local.Fence(); err != nil {
		return nil, err
	}
	p.ctx, p.depose = context.WithCancelCause(context.Background())
	c.primary.Store(p)
	return p, nil
}

// Opened gives p, once, the store that is open on it. It returns when the store
// may serve: when the mirror agrees or has been given up.
func (p *Primary) Opened(store Contents) error {
	p.opened <- store
	p.start()
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.await(func() bool { return p.settled })
}

func (p *Primary) start() { p.started.Do(func() { p.supervisor.Go(p.supervise) }) }

// Deposed is closed when this server must stop being the primary.
func (p *Primary) Deposed() <-chan struct{} { return p.ctx.Done() }

// Err says why Deposed is closed.
func (p *Primary) Err() error { return context.Cause(p.ctx) }

// Close fails the calls that wait, and all later ones. It returns when nothing
// more will be written, and leaves the local medium open.
func (p *Primary) Close() error {
	p.depose(os.ErrClosed)
	p.update(func() { p.closed = true })
	p.started.Do(func() {})
	p.supervisor.Wait()
	p.holdTurn.Lock()
	defer p.holdTurn.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.writing) > 0 {
		p.changed.Wait()
	}
	p.copy.primary.CompareAndSwap(p, nil)
	return nil
}

func (p *Primary) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.changed.Broadcast()
}

var errClosed = fmt.Errorf("this server is no longer the primary: %w", os.ErrClosed)

// await waits, with p.mu held, until ready or Close.
func (p *Primary) await(ready func() bool) error {
	for !p.closed && !ready() {
		p.changed.Wait()
	}
	if p.closed {
		return errClosed
	}
	return nil
}

// stepDown deposes p and waits for Close.
func (p *Primary) stepDown(cause error) error {
	p.depose(cause)
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.await(func() bool { return false })
}

// ErrMediumFailed is wrapped by Err when the mirror should take over from a
// primary whose own medium has failed.
var ErrMediumFailed = errors.New("the primary's medium has failed")

func (p *Primary) localFailure(err error) error {
	if err != nil && p.options.Arbiter != nil && !p.copy.Label().Degraded() {
		return errors.Join(err, p.stepDown(fmt.Errorf("%w: %w", ErrMediumFailed, err)))
	}
	return err
}

// Info implements [medium.Medium].
func (p *Primary) Info() medium.Info { return p.info }

// ReadAt implements [medium.Medium].
func (p *Primary) ReadAt(b []byte, offset int64) error { return p.local.ReadAt(b, offset) }

// Memory implements [medium.Medium].
func (p *Primary) Memory() []byte {
	if !p.mapped {
		return nil
	}
	return p.local.Memory()[:p.info.SizeBytes]
}

// WriteAt implements [medium.Medium].
func (p *Primary) WriteAt(data []byte, offset int64) error {
	if err := p.info.CheckWrite(offset, int64(len(data))); err != nil {
		return err
	}
	return p.write(data, p.info.Units(offset, int64(len(data))), true)
}

// WriteBack implements [medium.Medium].
func (p *Primary) WriteBack(offset, length int64) error {
	if err := p.info.CheckRange(offset, length); err != nil {
		return err
	}
	if !p.mapped {
		return errors.New("the medium is not mapped")
	}
	return p.write(p.local.Memory()[offset:offset+length], medium.Range{Offset: offset, Length: length}, false)
}

// write puts data in r on both copies. Unless it is to be padded, data is in
// place on this one already.
func (p *Primary) write(data []byte, r medium.Range, pad bool) error {
	if r.Offset < medium.LabelBytes {
		return fmt.Errorf("a write at offset %d would overwrite the mirror label", r.Offset)
	}
	p.start()
	out, err := p.beginWrite(r)
	if err != nil {
		return err
	}
	writeLocal := func() error {
		if pad {
			return p.local.WriteAt(data, r.Offset)
		}
		return p.local.WriteBack(r.Offset, r.Length)
	}
	var sent []extent
	if out == nil {
		err = writeLocal()
	} else {
		err = both(!p.mapped || len(data) >= overlapFromBytes, writeLocal, func() {
			var lost error
			if sent, lost = out.send(nil, data, r.Offset, pad); lost != nil {
				sent = nil
			}
		})
	}
	if p.endWrite(r, sent) > maxUnflushed && err == nil {
		return p.flushMirror(true)
	}
	return p.localFailure(err)
}

// both runs local and remote, at the same time if overlap is set.
func both(overlap bool, local func() error, remote func()) error {
	if !overlap {
		defer remote()
		return local()
	}
	done := make(chan error, 1)
	go func() { done <- local() }()
	remote()
	return <-done
}

func overlaps(a, b medium.Range) bool { return a.Offset < b.End() && b.Offset < a.End() }

func (p *Primary) beginWrite(r medium.Range) (*outbound, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.await(func() bool { return p.settled && !overlaps(r, p.held) }); err != nil {
		return nil, err
	}
	p.writing = append(p.writing, r)
	return p.out, nil
}

// endWrite remembers a write until the mirror has flushed it, and returns how
// many are remembered. One that was not sent will be, if the mirror returns.
func (p *Primary) endWrite(r medium.Range, sent []extent) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	at := slices.Index(p.writing, r)
	p.writing = slices.Delete(p.writing, at, at+1)
	if p.needed || p.out != nil {
		if len(sent) == 0 {
			sent = []extent{{Range: r}}
		}
		p.unflushed = append(p.unflushed, sent...)
		p.writes++
	}
	if p.held.Length > 0 || p.closed {
		p.changed.Broadcast()
	}
	return len(p.unflushed)
}

// hold runs a function while nothing writes r.
func (p *Primary) hold(r medium.Range, run func() error) error {
	p.holdTurn.Lock()
	defer p.holdTurn.Unlock()
	defer p.update(func() { p.held = medium.Range{} })
	p.mu.Lock()
	p.held = r
	err := p.await(func() bool {
		return !slices.ContainsFunc(p.writing, func(w medium.Range) bool { return overlaps(w, r) })
	})
	p.mu.Unlock()
	if err != nil {
		return err
	}
	return run()
}

// Fence implements [medium.Medium], for both copies.
func (p *Primary) Fence() error {
	var closed error
	err := both(!p.mapped, p.local.Fence, func() { closed = p.flushMirror(false) })
	switch {
	case closed != nil:
		return closed
	case err != nil:
		return p.localFailure(err)
	case p.ctx.Err() != nil || (p.options.Arbiter != nil && !p.options.Arbiter.Holds()):
		return p.stepDown(errors.New("the lease in etcd has lapsed"))
	}
	return nil
}

// flushMirror returns when the writes so far are durable on the mirror, or
// need not be. If eager, it also flushes a mirror that is only catching up.
func (p *Primary) flushMirror(eager bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	target := p.writes
	connected := func() bool { return p.out != nil && p.out.ctx.Err() == nil }
	done := func() bool { return p.flushed >= target || (!p.needed && (!eager || !connected())) }
	for {
		if err := p.await(func() bool { return done() || (connected() && !p.flushing) }); err != nil || done() {
			return err
		}
		_ = p.flushTo(p.out) // the connection has ended, and supervise takes it from there
	}
}

// flushTo flushes all that is unflushed. It is called with p.mu held and no
// flush under way.
func (p *Primary) flushTo(out *outbound) error {
	batch, covered := p.unflushed, p.writes
	p.unflushed, p.flushing = nil, true
	p.mu.Unlock()
	err := out.flush(batch)
	p.mu.Lock()
	if p.flushing = false; err == nil {
		p.flushed = covered
	} else {
		p.unflushed = append(p.unflushed, batch...)
	}
	p.changed.Broadcast()
	return err
}
