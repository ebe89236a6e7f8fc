package crfsproto

import (
	"testing"

	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

func TestAnOlderPeerHasNoFeatures(t *testing.T) {
	const featureBytes = 8
	encoded := xdr.Append(nil, &Attached{LeaseMillis: 7, Features: KnownFeatures})
	for length, want := range map[int]Features{len(encoded): KnownFeatures, len(encoded) - featureBytes: 0} {
		var got Attached
		if err := xdr.Decode(encoded[:length], &got); err != nil || got.Features != want || got.LeaseMillis != 7 {
			t.Errorf("%d bytes gave %+v, %v", length, got, err)
		}
	}
}

func TestATimedWriteSaysWhereItsPayloadIs(t *testing.T) {
	write := Write{Careful: true, Time: 42, Runs: make([]vfs.Run, 3)}
	call := xdr.Append(xdr.Append(nil, &Header{}), &write)
	for n := range len(call) + 1 {
		if offset, ok := PayloadAt(uint32(ProcWrite), call[:n]); ok != (n == len(call)) || ok && offset != n {
			t.Errorf("in %d of %d bytes the payload is at %d, %v", n, len(call), offset, ok)
		}
	}
	var got Write
	if err := xdr.Decode(xdr.Append(nil, &write), &got); err != nil || got.Time != 42 || !got.Careful {
		t.Errorf("got %+v, %v", got, err)
	}
}
