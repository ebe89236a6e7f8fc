package drain

import (
	"context"
	"errors"
	"io"
	"iter"

	"golang.org/x/sync/errgroup"
)

// Lanes is how many orders of one kind a mover should work on at once.
const Lanes = 4

// Order is work on one piece of a file, which any host that sees the drain can do.
type Order struct {
	Location, Mark string // of the drain
	Key            string
	Size           int64 // of the whole file
	Offset, Length int64
	// A piece to be written is part of an upload, and has a number from 1.
	Upload string
	Number int
}

func (o Order) end() int64 { return o.Offset + o.Length }

// Movers are other hosts that may see the drain. What one of them fails to do is
// done here, so only this host's failures say anything about a copy.
type Movers interface {
	Count() int
	// Sum has one of them call [Drain.SumPiece].
	Sum(ctx context.Context, order Order) (sums []byte, done bool)
}

// crew is who works on one task.
type crew struct {
	movers Movers
	count  int // of movers, when the task began
	mark   string
	// The task's files share these. Reading has its own, since a link carries both ways at once.
	writing, reading *window
	here             chan struct{} // bounds this host's own share
}

// With returns the drain as one task uses it, with the help of movers, which
// work only on a drain that has the mark. This host takes parallel pieces at once.
func (d *Drain) With(movers Movers, mark string, parallel int) *Drain {
	count := movers.Count()
	if count == 0 || mark == "" {
		return d
	}
	helped, width := *d, parallel+2*Lanes*count // each lane has its next order ready
	helped.crew = crew{movers, count, mark, newWindow(width), newWindow(width), make(chan struct{}, parallel)}
	return &helped
}

// doHere runs work once this host has room for it.
func (c *crew) doHere(ctx context.Context, work func() error) error {
	if c.here != nil {
		select {
		case c.here <- struct{}{}:
			defer func() { <-c.here }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return work()
}

// window bounds the pieces under way. Files take it in turn, so that they finish
// one after another, and a crash wastes few.
type window struct{ turn, slots chan struct{} }

func newWindow(width int) *window { return &window{make(chan struct{}, 1), make(chan struct{}, width)} }

// run does a file's orders, until one fails.
func (w *window) run(ctx context.Context, orders iter.Seq[Order], do func(context.Context, Order) error) error {
	group, groupCtx := errgroup.WithContext(ctx)
	w.turn <- struct{}{}
	for order := range orders {
		if w.slots <- struct{}{}; groupCtx.Err() != nil {
			<-w.slots
			break
		}
		group.Go(func() error {
			defer func() { <-w.slots }()
			return do(groupCtx, order)
		})
	}
	<-w.turn
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

func (d *Drain) order(key string, size int64) Order {
	return Order{Location: d.location, Mark: d.mark, Key: key, Size: size}
}

// errOtherDrain refuses an order at a host that sees something else at the drain's location.
var errOtherDrain = errors.New("its file " + markKey + " is not the name server's, so it is another drain")

func (d *Drain) checkOrder(ctx context.Context, order Order) error {
	if order.Offset < 0 || order.Length < 0 || order.Length > order.Size-order.Offset || order.Offset%blockBytes != 0 {
		return errors.New("the piece is not within its file")
	}
	switch mark, err := d.Mark(ctx); {
	case err != nil:
		return err
	case mark == "":
		return errors.New("it has no file " + markKey + "; is it mounted?")
	case mark != order.Mark:
		return errOtherDrain
	}
	return nil
}

// PutPiece does another host's order to write. content is the whole file. The
// tag must go back to that host.
func (d *Drain) PutPiece(ctx context.Context, order Order, content io.ReaderAt) (tag string, err error) {
	if err := d.checkOrder(ctx, order); err != nil {
		return "", err
	}
	return d.target.putPiece(ctx, order, content)
}

// SumPiece does another host's order to read. A piece that is not all there gives ErrDamaged.
func (d *Drain) SumPiece(ctx context.Context, order Order) (sums []byte, err error) {
	if err := d.checkOrder(ctx, order); err != nil {
		return nil, err
	}
	found, err := d.sumPiece(ctx, order, true)
	if errors.Is(err, errNoObject) {
		err = errors.Join(err, ErrDamaged)
	}
	return found.stored, err
}
