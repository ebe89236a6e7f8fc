package crc32c

import (
	"hash/crc32"

	"github.com/klauspost/cpuid/v2"
)

const blockBytes = 256

// vectorBits is the width of the processor's carry-less multiplication, or 0.
var vectorBits = func() int {
	switch {
	case cpuid.CPU.Supports(cpuid.VPCLMULQDQ, cpuid.AVX512F):
		return 512
	case cpuid.CPU.Supports(cpuid.VPCLMULQDQ, cpuid.AVX2):
		return 256
	}
	return 0
}()

// foldFactors carry the two halves of a 128-bit lane one block further on. The
// product of bit-reflected numbers comes out one place short, hence the odd powers.
var foldFactors = [2]uint64{powerOfX(8*blockBytes + 31), powerOfX(8*blockBytes - 33)} //nolint:unused // the assembly reads it

// powerOfX returns xⁿ modulo the polynomial, bit-reflected.
func powerOfX(n int) uint64 { //nolint:unused // only for foldFactors
	power := uint64(1 << 31)
	for range n {
		power = power>>1 ^ power&1*crc32.Castagnoli
	}
	return power
}

// foldable returns how much of length is worth folding.
func foldable(length int) int {
	if vectorBits == 0 || length < 4*blockBytes {
		return 0
	}
	return length &^ (blockBytes - 1)
}

func fold(sum uint32, src []byte) uint32 {
	if vectorBits == 512 {
		return fold512(sum, src)
	}
	return fold256(sum, src)
}

func foldCopy(sum uint32, dst, src []byte) uint32 {
	if vectorBits == 512 {
		return foldCopy512(sum, dst, src)
	}
	return foldCopy256(sum, dst, src)
}

//go:noescape
func fold512(sum uint32, src []byte) uint32

//go:noescape
func foldCopy512(sum uint32, dst, src []byte) uint32

//go:noescape
func fold256(sum uint32, src []byte) uint32

//go:noescape
func foldCopy256(sum uint32, dst, src []byte) uint32
