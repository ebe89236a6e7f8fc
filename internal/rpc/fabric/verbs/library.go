package verbs

// #cgo LDFLAGS: -ldl
// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// Built says whether this program can use RDMA devices.
const Built = C.SHIM_BUILT == 1

const maxDevices = 64

// site is set by load.
var site settings

var load = sync.OnceValue(func() (err error) {
	if !Built {
		return errNotBuilt
	}
	if site, err = readSettings(); err != nil {
		return err
	}
	// Without this, the objects of a device that was removed cannot be freed.
	if err := os.Setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1"); err != nil {
		return err
	}
	if why := C.shim_load(); why != nil {
		return fmt.Errorf("%w: %s; install libibverbs1, librdmacm1 and ibverbs-providers, or use tcp://",
			fabric.ErrUnavailable, C.GoString(why))
	}
	return nil
})

// Devices lists the RDMA devices that this process can open. It fails with
// fabric.ErrUnavailable if the build or the host lacks the libraries.
func Devices() ([]Device, error) {
	if err := load(); err != nil {
		return nil, err
	}
	var found [maxDevices]C.struct_shim_device
	var devices []Device
	for _, d := range found[:C.shim_list_devices(&found[0], maxDevices)] {
		devices = append(devices, describe(&d))
	}
	return devices, nil
}

func describe(traits *C.struct_shim_device) Device {
	d := Device{
		Name: C.GoString(&traits.name[0]), Software: bool(traits.soft_roce),
		Windows: bool(traits.windows) && site.windows, Flush: bool(traits.flush),
	}
	if traits.iwarp { // there, the buffer of an RDMA READ must be writable by the peer
		d.Unusable = "an iWARP device"
	} else if !traits.infiniband { // EFA and usNIC have no reliable connections
		d.Unusable = "neither InfiniBand nor RoCE"
	}
	return d
}

// check turns the result of a call into an error that says what was being done.
func check(doing string, result C.int) error {
	if result == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w", doing, unix.Errno(max(result, -result)))
}

// checkPinning is check for calls that lock memory.
func checkPinning(doing string, result C.int) error {
	err := check(doing, result)
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: %w; %s", fabric.ErrLimit, err, fabric.MemlockRemedy)
	}
	return err
}

// watcher sleeps on one of the libraries' descriptors, in Go's poller.
type watcher struct {
	file    *os.File
	stopped chan struct{}
}

// watch makes fd non-blocking. It calls onReadable at once, and whenever there is
// more to read.
func watch(fd C.int, onReadable func()) (*watcher, error) {
	copied, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("watch for RDMA events: %w", err)
	}
	err = unix.SetNonblock(copied, true)
	w := &watcher{os.NewFile(uintptr(copied), "rdma events"), make(chan struct{})}
	raw, rawErr := w.file.SyscallConn()
	if err = errors.Join(err, rawErr); err != nil {
		return nil, errors.Join(err, w.file.Close())
	}
	go func() {
		defer close(w.stopped)
		_ = raw.Read(func(uintptr) bool { onReadable(); return false }) // fails only by stop
	}()
	return w, nil
}

// stop returns once onReadable will not run again.
func (w *watcher) stop() error {
	err := w.file.Close()
	<-w.stopped
	return err
}
