// Package crc32c makes the checksum that guards data, alone or in the same pass
// as a copy.
//
// Where the processor has carry-less multiplication of 256 or 512 bits, whole
// blocks are folded with it. All else is left to hash/crc32.
package crc32c

import "hash/crc32"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Extend returns the checksum of the bytes behind sum followed by data.
func Extend(sum uint32, data []byte) uint32 {
	if n := foldable(len(data)); n > 0 {
		sum, data = fold(sum, data[:n]), data[n:]
	}
	return crc32.Update(sum, castagnoli, data)
}

// Copy fills dst from src, and extends sum by what dst then holds, even if src
// changes meanwhile.
func Copy(sum uint32, dst, src []byte) uint32 {
	src = src[:len(dst)]
	if n := foldable(len(dst)); n > 0 {
		sum, dst, src = foldCopy(sum, dst[:n], src[:n]), dst[n:], src[n:]
	}
	copy(dst, src)
	return crc32.Update(sum, castagnoli, dst)
}

// ExtendZeros returns the checksum of the bytes behind sum followed by so many zeros.
func ExtendZeros(sum uint32, bytes int64) uint32 { return ^new(Shifter).Shift(^sum, bytes) }

// Shifter keeps its last factor, since most runs of a file are the same length.
type Shifter struct {
	bytes  int64
	factor uint32
}

// Shift multiplies a checksum by x to the power of so many bytes' bits. The top
// bit of a polynomial is its constant term.
func (s *Shifter) Shift(sum uint32, bytes int64) uint32 {
	if bytes != s.bytes || s.factor == 0 {
		s.bytes, s.factor = bytes, 1<<31
		for square := uint32(1 << (31 - 8)); bytes > 0; bytes, square = bytes>>1, multiply(square, square) {
			if bytes&1 != 0 {
				s.factor = multiply(s.factor, square)
			}
		}
	}
	return multiply(sum, s.factor)
}

// multiply works modulo the Castagnoli polynomial.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.Castagnoli&-(b&1)
	}
	return product
}
