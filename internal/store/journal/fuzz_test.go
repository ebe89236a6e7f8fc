package journal

import (
	"bytes"
	"testing"
)

// FuzzFrame requires that only what FinishFrame writes is taken for a frame.
func FuzzFrame(f *testing.F) {
	const salt = 7
	seed := append(make([]byte, HeaderBytes), "records"...)
	FinishFrame(seed, salt, RecordFrame, Header{Sequence: 1})
	f.Add(seed)
	f.Fuzz(func(t *testing.T, p []byte) {
		h, payload, ok := DecodeFrame(p, salt, RecordFrame)
		if !ok {
			return
		}
		again := append(make([]byte, HeaderBytes), payload...)
		if FinishFrame(again, salt, RecordFrame, h); !bytes.HasPrefix(p, again) {
			t.Errorf("%x was taken for %x", p, again)
		}
	})
}
