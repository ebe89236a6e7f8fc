//go:build !amd64

package pmem

// Supported is false here: Copy only copies, and nothing becomes durable.
const Supported = false

// Copy fills dst with src and then zeros.
func Copy(dst, src []byte) { clear(dst[copy(dst, src):]) }

// Flush must not be called where Supported is false.
func Flush([]byte) { panic("pmem: no cache flush on this architecture") }

// StoreFence must not be called where Supported is false.
func StoreFence() { panic("pmem: no store fence on this architecture") }
