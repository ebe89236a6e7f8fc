package client

import (
	"fmt"

	"github.com/crfs/crfs/internal/sys/offheap"
)

// Buffer is memory outside the Go heap that a server can reach directly. A read
// or write of 256 KiB or more within it is not copied on this side, and its
// registration with an RDMA device is cached. Such a write returns once the
// server has the bytes, and the buffer may then be reused.
type Buffer struct{ mapping *offheap.Mapping }

// NewBuffer returns a zeroed, page-aligned buffer for use with any Client.
func NewBuffer(sizeBytes int) (*Buffer, error) {
	if sizeBytes < 1 {
		return nil, fmt.Errorf("a buffer of %d bytes: the size must be above zero", sizeBytes)
	}
	mapping, err := offheap.Alloc("buffer", sizeBytes)
	if err != nil {
		return nil, err
	}
	return &Buffer{mapping}, nil
}

// Bytes returns the memory, which must not be touched after Close.
func (b *Buffer) Bytes() []byte { return b.mapping.Bytes() }

// Close frees the memory. No call may be using it.
func (b *Buffer) Close() error { return b.mapping.Close() }
