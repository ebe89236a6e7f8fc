package fusefs

import (
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/crfs/crfs/internal/mount/ring"
)

// Ioctl answers libcrfs.so.
func (fs *filesystem) Ioctl(_ <-chan struct{}, in *fuse.IoctlIn, input []byte, _ *fuse.IoctlOut, output []byte) fuse.Status {
	n := fs.nodes.get(in.NodeId)
	if n == nil || n.lastAttr().Type() != syscall.S_IFREG || fs.writeback {
		return fuse.Status(syscall.ENOTTY)
	}
	switch o := fs.opens.get(in.Fh); in.Cmd {
	case ring.Bind:
		var binding ring.Binding
		if _, err := binary.Decode(input, binary.NativeEndian, &binding); err != nil || binding.Protocol != ring.Protocol {
			return fuse.Status(syscall.EPROTO)
		}
		if err := fs.bind(o, in.Caller, binding); err != nil {
			if !errors.Is(err, syscall.ENOKEY) { // upon which the library comes back with a new ring
				fs.counters.ringsRefused.Add(1)
			}
			return fs.status(err)
		}
		if n.paged.Load() {
			fs.dropPages(n) // an earlier reader's, which writes through a ring would leave stale
		}
		binding.Time = ring.Now()
		_, err := binary.Encode(output, binary.NativeEndian, &binding)
		return fs.status(err)
	case ring.Wake:
		if fs.pollSoon(); !n.rings.woken.Swap(true) {
			go func() {
				n.rings.woken.Store(false)
				fs.settleRings(n, ringWork{})
			}()
		}
	case ring.Drain:
		fs.settleRings(n, ringWork{})
	case ring.Forbid:
		o.ringUse.Store(ringsForbidden)
		fs.keepRingsAway(n)
	default:
		return fuse.Status(syscall.ENOTTY)
	}
	return fuse.OK
}

// What is known of the process behind an open.
const (
	ringsUnknown   = iota
	ringsVouched   // it has the library, which speaks up before the page cache is used
	ringsForbidden // it has spoken up
)

// keepsRingsAway reports whether the kernel may use its own idea of the size for this open.
func (o *open) keepsRingsAway() bool {
	use := o.ringUse.Load()
	return use == ringsForbidden || use == ringsUnknown && (o.file.Readable() || o.appends)
}

// keepRingsAway follows the arrival of an open for which keepsRingsAway holds.
func (fs *filesystem) keepRingsAway(n *node) { fs.revokeAllRings(n, true) }

func (fs *filesystem) revokeAllRings(n *node, tellGrowth bool) {
	// A binding that is being made has either seen the open, or is seen here.
	n.rings.mu.Lock()
	active := n.rings.active.Load()
	n.rings.mu.Unlock()
	if active {
		fs.settleRings(n, ringWork{revoke: anyOpen, tellGrowth: tellGrowth})
	}
}

func (fs *filesystem) bind(o *open, caller fuse.Caller, wanted ring.Binding) error {
	n, process := o.node, processOf(caller.Pid)
	if !o.file.Writable() {
		return syscall.EBADF
	}
	o.ringUse.CompareAndSwap(ringsUnknown, ringsVouched)
	r := &n.rings
	r.mu.Lock()
	defer r.mu.Unlock()
	if n.hasOpen((*open).keepsRingsAway) || !o.file.TakesWritesAtOnce() {
		return syscall.EBUSY
	}
	attached, err := fs.rings.claim(n, caller, process, wanted)
	if err != nil {
		return err
	}
	attached.Reset()
	r.bindings, r.rings = append(r.bindings, binding{attached, o}), append(r.rings, attached.Ring)
	r.active.Store(true)
	o.writers.noteWrite(uint64(process))
	fs.dropAttributes(n)
	fs.pollSoon()
	return nil
}
