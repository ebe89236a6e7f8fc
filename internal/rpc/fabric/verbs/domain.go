package verbs

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// grantMethod is how a domain opens memory to one peer.
type grantMethod int

const (
	byWindow       grantMethod = iota // over a cached region
	byExactWindow                     // over a registration of exactly its range
	byRegistration                    // in a domain that no other connection has
)

// domain is a protection domain. Closing it deregisters what is left in it.
type domain struct {
	pd       C.shim_pd
	method   grantMethod
	counters *fabric.Counters
	done     chan struct{}

	inUse   sync.RWMutex // shared by calls on pd, so that close waits for them
	mu      sync.Mutex
	regions map[*region]struct{} // nil once closed
}

type region struct {
	domain     *domain
	mr         C.shim_mr
	lkey, rkey C.uint32_t
	memory     []byte
}

var errWrongRegion = errors.New("the memory is not in a region of this connection")

func newDomain(d *device, method grantMethod, counters *fabric.Counters) (*domain, error) {
	var pd C.shim_pd
	if err := check("create a protection domain", C.shim_create_pd(d.context, &pd)); err != nil {
		return nil, err
	}
	return &domain{pd: pd, method: method, counters: counters, done: make(chan struct{}), regions: map[*region]struct{}{}}, nil
}

func (d *domain) Done() <-chan struct{} { return d.done }

func (d *domain) Traits() fabric.Traits {
	return fabric.Traits{LocksPages: true, GrantsRegister: d.method != byWindow}
}

func (d *domain) Register(_ context.Context, memory []byte) (fabric.Region, error) {
	access := C.uint(C.SHIM_LOCAL_WRITE)
	if d.method == byWindow {
		access |= C.SHIM_BIND
	}
	r, err := d.register(memory, access)
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (d *domain) register(memory []byte, access C.uint) (*region, error) {
	mapping, _ := offheap.Find(memory)
	if mapping == nil {
		return nil, fmt.Errorf("%w: crfs did not map it", fabric.ErrUnregistrable)
	}
	// A buffer is written once, and read only after a completion, which relaxed
	// ordering does not pass. A store's memory is adopted, and there the order
	// counts: a mirror overwrites in place, and a READ may stand for a flush.
	if isBuffer := mapping.File() != nil; isBuffer && site.relaxedOrdering {
		access |= C.SHIM_RELAXED_ORDERING
	}
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	if d.regions == nil {
		return nil, fabric.ErrClosed
	}
	var mr C.shim_mr
	var lkey, rkey C.uint32_t
	result := C.shim_register(d.pd, C.uintptr_t(offheap.Address(memory)), C.size_t(len(memory)), access, &mr, &lkey, &rkey)
	switch errno := unix.Errno(result); errno {
	case 0:
	case unix.EFAULT, unix.EOPNOTSUPP, unix.EINVAL:
		return nil, fmt.Errorf("%w: %w", fabric.ErrUnregistrable, errno)
	default:
		return nil, checkPinning("register memory", result)
	}
	r := &region{d, mr, lkey, rkey, memory}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.regions[r] = struct{}{}
	d.counters.Registrations.Add(1)
	d.counters.Regions.Add(1)
	return r, nil
}

func (r *region) Deregister() error {
	d := r.domain
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	d.mu.Lock()
	_, registered := d.regions[r]
	delete(d.regions, r)
	d.mu.Unlock()
	if !registered {
		return nil
	}
	return r.deregister()
}

func (r *region) deregister() error {
	err := check("deregister memory", C.shim_deregister(r.mr))
	if err == nil {
		r.domain.counters.Regions.Add(-1)
	}
	return err
}

func (r *region) span(memory []byte) C.struct_shim_span {
	return C.struct_shim_span{address: C.uint64_t(offheap.Address(memory)), length: C.uint32_t(len(memory)), key: r.lkey}
}

// regionOf returns the region that holds memory.
func (d *domain) regionOf(memory fabric.Local) (*region, error) {
	r, ok := memory.Region.(*region)
	if !ok || r.domain != d || !fabric.Holds(r.memory, memory.Bytes) {
		return nil, errWrongRegion
	}
	return r, nil
}

func (d *domain) close() (err error) {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	for r := range d.regions {
		err = errors.Join(err, r.deregister())
	}
	d.regions = nil
	close(d.done)
	return errors.Join(err, check("destroy a protection domain", C.shim_destroy_pd(d.pd)))
}
