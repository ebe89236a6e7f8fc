package mirror

import (
	"context"
	"errors"
	"fmt"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium"
)

// SetFormat implements [medium.Paired].
func (p *Primary) SetFormat(format uint32) { p.format.Store(format) }

// RaiseFormat implements [medium.Paired]. A connection ends under p.mu before
// the next is made, so that one is held to the new format.
func (p *Primary) RaiseFormat(format uint32) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	agreed := p.current && p.out.ctx.Err() == nil && p.out.format >= format
	if agreed {
		p.format.Store(format)
	}
	return agreed
}

// askFormat returns the newest format that the other server opens, and fails if the store's is newer.
func askFormat(ctx context.Context, conn oncrpc.Conn, needed uint32) (uint32, error) {
	var newest word
	err := exchange(ctx, conn, &oncrpc.Call{}, procFormat, xdr.Void{}, &newest)
	if refusal, ok := errors.AsType[oncrpc.Refusal](err); ok && refusal.Code == oncrpc.ProcedureUnavailable {
		newest, err = medium.FirstFormat, nil
	}
	if err == nil && uint32(newest) < needed {
		err = fmt.Errorf("the store has format %d, which the other server could not open: upgrade its crfsd", needed)
	}
	return uint32(newest), err
}
