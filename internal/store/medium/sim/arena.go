package sim

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/offheap"
)

// arena is the visible bytes of a medium. It lies outside the Go heap, where
// untouched pages cost nothing and the race detector does not slow copies.
type arena struct {
	bytes   []byte
	mapping *offheap.Mapping
}

// spare holds zeroed memory for reuse, since page faults would be most of the
// cost of a crash image.
var spare = make(chan []byte, 8)

// maxSparePages keeps an arena that was heavily used from being hoarded.
const maxSparePages = 8192

func newArena(sizeBytes int) *arena {
	var bytes []byte
	select {
	case bytes = <-spare:
	default:
	}
	if len(bytes) != sizeBytes {
		if bytes != nil {
			must(unix.Munmap(bytes))
		}
		var err error
		bytes, err = unix.Mmap(-1, 0, sizeBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
		must(err)
		_ = unix.Madvise(bytes, unix.MADV_NOHUGEPAGE) // fails only where there are none
	}
	return &arena{bytes: bytes, mapping: offheap.Adopt(bytes)}
}

func must(err error) {
	if err != nil {
		panic(fmt.Errorf("memory for a simulated medium: %w", err))
	}
}

func (a *arena) page(index int) *page { return (*page)(a.bytes[index*pageBytes:]) }

// touched returns the pages that are resident, and so may hold something.
func (a *arena) touched() (indexes []int) {
	systemPageBytes := os.Getpagesize()
	resident := make([]byte, (len(a.bytes)+systemPageBytes-1)/systemPageBytes)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, offheap.Address(a.bytes), uintptr(len(a.bytes)), uintptr(unsafe.Pointer(&resident[0])))
	if errno != 0 {
		must(errno)
	}
	const stride = 64 // most of a medium is untouched
	for first := 0; first < len(resident); first += stride {
		group := resident[first:min(first+stride, len(resident))]
		if string(group) == string(zeros[:len(group)]) {
			continue
		}
		for i, state := range group {
			start := (first + i) * systemPageBytes
			for at := start; state&1 != 0 && at < min(start+systemPageBytes, len(a.bytes)); at += pageBytes {
				indexes = append(indexes, at/pageBytes)
			}
		}
	}
	return indexes
}

func (a *arena) release() error {
	err := a.mapping.Close()
	if touched := a.touched(); len(touched) <= maxSparePages && !swapInUse() {
		for _, index := range touched {
			*a.page(index) = zeros
		}
		select {
		case spare <- a.bytes:
			return err
		default:
		}
	}
	return errors.Join(err, unix.Munmap(a.bytes))
}

// swapInUse reports whether a page that is not resident might hold something.
func swapInUse() bool {
	var system unix.Sysinfo_t
	return unix.Sysinfo(&system) != nil || system.Freeswap != system.Totalswap
}
