// Package offheap keeps track of memory that crfs has mapped itself.
//
// Only such memory may stay registered with an RDMA device: a registration
// holds physical pages, and the Go heap gives pages back without telling
// anyone. Only memory from Alloc can be shared with a server on the same host.
package offheap

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sort"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Mapping is a range of memory that stays mapped until Close.
type Mapping struct {
	bytes []byte
	file  *os.File // nil if adopted

	watchers map[*func()]struct{} // guarded by the registry's lock
}

var registry struct {
	sync.RWMutex
	mappings []*Mapping // by address
}

// Alloc maps zeroed, page-aligned memory from a memfd whose size is sealed, so
// that a peer who maps it too can never be made to fault. Pages cost nothing
// until they are touched.
func Alloc(name string, sizeBytes int) (*Mapping, error) {
	fd, err := unix.MemfdCreate("crfs-"+name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create memory for %s: %w", name, err)
	}
	file := os.NewFile(uintptr(fd), name)
	bytes, err := sealAndMap(fd, sizeBytes)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map %d bytes for %s: %w", sizeBytes, name, err), file.Close())
	}
	return register(&Mapping{bytes: bytes, file: file}), nil
}

func sealAndMap(fd, sizeBytes int) ([]byte, error) {
	if err := unix.Ftruncate(fd, int64(sizeBytes)); err != nil {
		return nil, err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		return nil, err
	}
	return Map(fd, sizeBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// Adopt records memory that the caller mapped. The caller must Close the
// Mapping before it unmaps the memory.
func Adopt(bytes []byte) *Mapping { return register(&Mapping{bytes: bytes}) }

func register(m *Mapping) *Mapping {
	m.watchers = map[*func()]struct{}{}
	registry.Lock()
	defer registry.Unlock()
	registry.mappings = slices.Insert(registry.mappings, countUpTo(Address(m.bytes)), m)
	return m
}

// countUpTo returns how many mappings start at or below address.
func countUpTo(address uintptr) int {
	return sort.Search(len(registry.mappings), func(i int) bool { return Address(registry.mappings[i].bytes) > address })
}

// Find returns the mapping that holds all of b and b's offset in it, or nil.
func Find(b []byte) (*Mapping, int) {
	registry.RLock()
	defer registry.RUnlock()
	n := countUpTo(Address(b))
	if n == 0 {
		return nil, 0
	}
	m := registry.mappings[n-1]
	offset := int(Address(b) - Address(m.bytes))
	if offset+len(b) > len(m.bytes) {
		return nil, 0
	}
	return m, offset
}

// Address returns where b starts.
func Address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// Bytes returns the memory.
func (m *Mapping) Bytes() []byte { return m.bytes }

// File returns the memfd behind the memory, or nil if it was adopted.
func (m *Mapping) File() *os.File { return m.file }

// OnClose has Close call notify while the memory is still mapped, unless
// cancel is called first.
func (m *Mapping) OnClose(notify func()) (cancel func()) {
	registry.Lock()
	defer registry.Unlock()
	m.watchers[&notify] = struct{}{}
	return func() {
		registry.Lock()
		defer registry.Unlock()
		delete(m.watchers, &notify)
	}
}

// Close forgets the mapping, and unmaps it if it came from Alloc.
func (m *Mapping) Close() error {
	registry.Lock()
	at := slices.Index(registry.mappings, m)
	if at < 0 {
		registry.Unlock()
		return os.ErrClosed
	}
	registry.mappings = slices.Delete(registry.mappings, at, at+1)
	watchers := m.watchers
	m.watchers = map[*func()]struct{}{}
	registry.Unlock()

	for notify := range watchers {
		(*notify)()
	}
	if m.file == nil {
		return nil
	}
	return errors.Join(Unmap(m.bytes), m.file.Close())
}
