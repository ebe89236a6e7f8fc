package crc32c

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

func TestAgreesWithTheStandardLibrary(t *testing.T) { compareWithTheLibrary(t) }

func compareWithTheLibrary(t *testing.T) {
	random, data := testenv.Rand(t), testenv.Bytes(1, 128<<10)
	for i := range 3000 {
		length := i
		if i%10 == 0 {
			length = random.IntN(100 << 10)
		}
		sum, src, at := random.Uint32(), data[random.IntN(64):][:length], random.IntN(64)
		want := crc32.Update(sum, crc32.MakeTable(crc32.Castagnoli), src)
		if got := Extend(sum, src); got != want {
			t.Fatalf("%d bytes sum to %#x, want %#x", length, got, want)
		}
		room, wantRoom := make([]byte, length+512), make([]byte, length+512)
		copy(wantRoom[at:], src)
		if got := Copy(sum, room[at:][:length], data[cap(data)-cap(src):]); got != want || !bytes.Equal(room, wantRoom) {
			t.Fatalf("a copy of %d bytes sums to %#x, want %#x, or is not exact", length, got, want)
		}
	}
}

func Benchmark(b *testing.B) {
	for _, length := range []int{1 << 10, 4 << 10, 64 << 10, 256 << 20} {
		src, dst := testenv.Bytes(1, length), testenv.Bytes(2, length)
		for name, run := range map[string]func(){
			"library": func() { crc32.Update(0, castagnoli, src) },
			"Extend":  func() { Extend(0, src) },
			"Copy":    func() { Copy(0, dst, src) },
		} {
			b.Run(fmt.Sprint(name, "/", length), func(b *testing.B) {
				b.SetBytes(int64(length))
				for b.Loop() {
					run()
				}
			})
		}
	}
}
