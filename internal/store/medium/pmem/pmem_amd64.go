package pmem

import "unsafe"

// Supported says that Copy and Flush make bytes durable on this architecture.
const Supported = true

// stepBytes bounds one stay in assembly, which the garbage collector must wait out.
const stepBytes = 256 << 10

// Copy durably fills dst with src and then zeros, bypassing the caches. dst is
// the whole, aligned cache lines that src needs.
func Copy(dst, src []byte) {
	for len(src) >= LineBytes {
		n := min(len(src)&^(LineBytes-1), stepBytes)
		streamLines(&dst[:n][0], &src[0], n)
		dst, src = dst[n:], src[n:]
	}
	if len(src) > 0 {
		var last [LineBytes]byte
		copy(last[:], src)
		streamLines(&dst[:LineBytes][0], &last[0], LineBytes)
	}
}

// Flush makes durable the cache lines that b touches, whichever processor or
// device wrote them.
func Flush(b []byte) {
	for len(b) > 0 {
		n := min(len(b), stepBytes)
		flushLines(unsafe.SliceData(b), n)
		b = b[n:]
	}
}

// StoreFence waits for this processor's stores to reach its caches, which is all
// that durability takes where [CachesPersist].
func StoreFence()

var flushLines = supportedFlushes()[0]

// supportedFlushes lists the ways to flush, best first: CLWB keeps the line
// cached, and CLFLUSHOPT, unlike CLFLUSH, works on many lines at once.
func supportedFlushes() (flushes []func(start *byte, length int)) {
	const featureLeaf, clflushoptBit, clwbBit = 7, 1 << 23, 1 << 24
	var features uint32
	if lastLeaf, _ := cpuid(0); lastLeaf >= featureLeaf {
		_, features = cpuid(featureLeaf)
	}
	if features&clwbBit != 0 {
		flushes = append(flushes, clwbLines)
	}
	if features&clflushoptBit != 0 {
		flushes = append(flushes, clflushoptLines)
	}
	return append(flushes, clflushLines)
}

func cpuid(leaf uint32) (eax, ebx uint32)

//go:noescape
func streamLines(dst, src *byte, length int)

//go:noescape
func clwbLines(start *byte, length int)

//go:noescape
func clflushoptLines(start *byte, length int)

//go:noescape
func clflushLines(start *byte, length int)
