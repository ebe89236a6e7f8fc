package oncrpc

import (
	"context"
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// Account is one connection's claim on Resources, safe for concurrent use.
type Account struct {
	resources  *Resources
	disconnect func()
	opened     time.Duration
	share      *semaphore.Weighted
	spoke      atomic.Bool
	confined   atomic.Bool
	loans      atomic.Int64
	waiting    atomic.Int64

	mu        sync.Mutex
	transfers int
	movedAt   time.Duration
	overdue   *time.Timer // pending while a transfer may be under way
}

// Close gives up the connection's place.
func (a *Account) Close() {
	a.resources.mu.Lock()
	defer a.resources.mu.Unlock()
	delete(a.resources.accounts, a)
}

// Spoke records that the peer has made a call.
func (a *Account) Spoke() { a.spoke.Store(true) }

// Confine denies the connection all shared memory. Calls that need some are
// refused as Denied.
func (a *Account) Confine() { a.confined.Store(true) }

// Trust undoes Confine.
func (a *Account) Trust() { a.confined.Store(false) }

// HeldUp reports whether a call is waiting for memory that others hold. The
// peer's later calls may then be unable to reach the server.
func (a *Account) HeldUp() bool { return a.waiting.Load() > 0 }

func (a *Account) await(memory func()) {
	a.waiting.Add(1)
	defer a.waiting.Add(-1)
	a.resources.underPressure(memory)
}

// BeginTransfer marks the start of a wait that only the peer can end.
func (a *Account) BeginTransfer() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.transfers++; a.transfers == 1 {
		a.movedAt = Now()
	}
	if a.overdue == nil {
		a.overdue = time.AfterFunc(a.resources.Limits.TransferTimeout, a.checkOverdue)
	}
}

// EndTransfer marks the end of that wait.
func (a *Account) EndTransfer() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.transfers--; a.transfers > 0 {
		a.movedAt = Now()
	}
}

// moved records that a long transfer has gone progressBytes further.
func (a *Account) moved() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.movedAt = Now()
}

func (a *Account) stalledFor() time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.transfers == 0 {
		return 0
	}
	return Now() - a.movedAt
}

func (a *Account) checkOverdue() {
	a.mu.Lock()
	active, left := a.transfers > 0, a.resources.Limits.TransferTimeout-(Now()-a.movedAt)
	if active && left > 0 {
		a.overdue.Reset(left)
	} else {
		a.overdue = nil
	}
	a.mu.Unlock()
	if active && left <= 0 {
		a.disconnect()
	}
}

// stagedBytes is what the pool sets aside for a buffer of sizeBytes.
func stagedBytes(sizeBytes int) int64 {
	return pageBytes << bits.Len(uint(max(sizeBytes-1, 0)/pageBytes))
}

// Stage lends a page-aligned buffer until Unstage, and waits for one if need be.
func (a *Account) Stage(ctx context.Context, sizeBytes int) (buffer []byte, err error) {
	r := a.resources
	if a.confined.Load() {
		return nil, Refusal{Code: Denied}
	}
	if sizeBytes < 0 || sizeBytes > r.MaxPayloadBytes() {
		return nil, fmt.Errorf("a payload of %d bytes passes the server's limit of %d", sizeBytes, r.MaxPayloadBytes())
	}
	if err := a.share.Acquire(ctx, stagedBytes(sizeBytes)); err != nil {
		return nil, context.Cause(ctx)
	}
	if buffer = r.staging.TryGet(sizeBytes); buffer == nil {
		a.await(func() { buffer, err = r.staging.Get(ctx, sizeBytes) })
	}
	if err != nil {
		a.share.Release(stagedBytes(sizeBytes))
		return nil, err
	}
	a.loans.Add(1)
	return buffer, nil
}

// Unstage takes back what Stage lent.
func (a *Account) Unstage(buffer []byte) {
	a.loans.Add(-1)
	a.resources.staging.Put(buffer)
	a.share.Release(int64(cap(buffer)))
}

// ReserveBody accounts for heap that will hold long arguments, until
// ReleaseBody. A call that needs both reserves before it stages.
func (a *Account) ReserveBody(ctx context.Context, sizeBytes int) (err error) {
	r := a.resources
	if a.confined.Load() {
		return Refusal{Code: Denied}
	}
	if !r.longBodies.TryAcquire(int64(sizeBytes)) {
		a.await(func() { err = r.longBodies.Acquire(ctx, int64(sizeBytes)) })
	}
	if err != nil {
		return context.Cause(ctx)
	}
	a.loans.Add(1)
	return nil
}

// ReleaseBody undoes ReserveBody.
func (a *Account) ReleaseBody(sizeBytes int) {
	a.loans.Add(-1)
	a.resources.longBodies.Release(int64(sizeBytes))
}
