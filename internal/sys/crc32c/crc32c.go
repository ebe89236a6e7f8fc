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
