package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// sourceFile gives a file to the drain, at the pace allowed.
type sourceFile struct {
	service   *Service
	ctx       context.Context
	cp        checkpoint
	transfer  *transfer
	handle    vfs.Handle
	file      persist.File
	path      drain.Name
	sentBytes *atomic.Int64
	began     time.Time
	holder    vfs.ServerID // the last that Holder found
}

func (o *sourceFile) ReadAt(into []byte, offset int64) (int, error) {
	if err := cmp.Or(o.service.pacer.wait(o.ctx, vfs.NameServer, len(into)), o.cp.checkSealed()); err != nil {
		return 0, err
	}
	count, err := o.file.Read(into, offset)
	if err == nil && count < len(into) {
		err = io.EOF
	}
	o.sent(int64(count))
	return count, o.transfer.recordDamage(string(o.path), err)
}

func (o *sourceFile) sent(bytes int64) {
	o.sentBytes.Add(bytes)
	o.transfer.doneBytes.Add(bytes)
	o.service.counters.drainedBytes.Add(uint64(bytes))
}

// NextData implements drain.Sparse.
func (o *sourceFile) NextData(offset int64) int64 {
	if origin, evicted, err := originOf(o.cp.fs, o.handle); evicted && err == nil {
		return o.service.drain.NextData(o.ctx, origin, offset)
	}
	next, err := o.file.Find(offset, unix.SEEK_DATA)
	switch {
	case errors.Is(err, syscall.ENXIO):
		return math.MaxInt64
	case err != nil:
		return offset
	}
	return next
}

// Holder implements drain.Spread. Of several, it prefers the last, for longer pieces.
func (o *sourceFile) Holder(offset, length int64) int64 {
	held, _, _ := o.file.Shares(offset, length) // the read meets the same failure
	for server, bytes := range held {
		if bytes > held[o.holder] {
			o.holder = server
		}
	}
	if 2*held[o.holder] < length {
		return drain.Nobody
	}
	return int64(o.holder)
}

// Send implements drain.Spread.
func (o *sourceFile) Send(ctx context.Context, order drain.Order, here func() (string, error)) (tag string, err error) {
	s := o.service
	pace := func(server vfs.ServerID) error {
		return cmp.Or(s.pacer.waitWhole(ctx, &o.transfer.pacing, server, int(order.Length)), o.cp.checkSealed())
	}
	err = outlastAbsence(ctx, o.began, func() (err error) {
		var done bool
		if tag, done = s.movers.Put(ctx, order, o.file, pace); done {
			o.sent(order.Length)
			return nil
		}
		tag, err = here()
		return err
	})
	return tag, err
}
