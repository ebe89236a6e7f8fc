// Package verbs is the fabric on InfiniBand and RoCE devices, through libibverbs
// and librdmacm. The libraries are loaded on first use. A build without cgo or
// without their headers has the same API, and fails with fabric.ErrUnavailable.
//
// A dialled connection has a protection domain and queues of its own. Accepted
// connections on one device share a domain, a completion queue and a receive
// queue, and their grants are type-2 memory windows, which open only to the
// queue pair that bound them. There are two exceptions:
//
//   - Soft-RoCE checks an access against the region beneath a window, not
//     against the window. So there, each grant registers its exact range.
//   - On a device without windows, only a domain can confine a key. So each
//     accepted connection is set up like a dialled one, with receive buffers of
//     its own, and each grant is a registration.
package verbs

import (
	"fmt"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// Options configures a Fabric. The zero value suits every device.
type Options struct {
	// NoWindows works as on a device without memory windows.
	NoWindows bool

	// trustWindows treats Soft-RoCE like hardware, so that tests reach that path.
	trustWindows bool
	// These replace the defaults, so that tests neither wait for them nor race them.
	probeInterval, hangUpTimeout time.Duration
}

// Fabric implements [fabric.Fabric].
type Fabric struct {
	options  Options
	counters fabric.Counters
}

var _ fabric.Fabric = (*Fabric)(nil)

// New returns a fabric with counters of its own. It touches no library yet.
func New(options Options) *Fabric { return &Fabric{options: options} }

// Stats implements [fabric.Fabric].
func (f *Fabric) Stats() fabric.Stats { return f.counters.Stats() }

// Device describes an RDMA device.
type Device struct {
	Name string `json:"name"`
	// Software marks Soft-RoCE, which is correct but no faster than TCP.
	Software bool `json:"software"`
	// Unusable says what the device is, if this package cannot use it.
	Unusable string `json:"unusable,omitempty"`
	// Windows says that a memory window could be made, and that the site allows them.
	Windows bool `json:"memory_windows"`
	// Flush says that the device has FLUSH. Using it takes rdma-core 45 too.
	Flush bool `json:"flush"`
}

var errNotBuilt = fmt.Errorf("%w: this program was built without it; "+
	"install gcc, libibverbs-dev and librdmacm-dev and build again, or use tcp://", fabric.ErrUnavailable)
