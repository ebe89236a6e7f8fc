//go:build !amd64

package crc32c

func foldable(int) int { return 0 }

func fold(uint32, []byte) uint32             { panic("crc32c: nothing is foldable") }
func foldCopy(uint32, []byte, []byte) uint32 { panic("crc32c: nothing is foldable") }
