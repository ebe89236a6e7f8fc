package crc32c

import "testing"

func TestNarrowerVectorsAgreeToo(t *testing.T) {
	widest := vectorBits
	defer func() { vectorBits = widest }()
	for _, bits := range []int{0, 256} {
		vectorBits = min(bits, widest)
		compareWithTheLibrary(t)
	}
}
