package nfs

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server/internal/access"
)

func TestMountTableIsBounded(t *testing.T) {
	table, local := newMountTable(), oncrpc.Peer{Addr: netip.MustParseAddrPort("127.0.0.1:700")}
	m := sim.New(sim.Disk, 16<<20)
	equal(t, "formatting", persist.Format(m, persist.FormatOptions{}), nil)
	store, err := persist.Open(m, persist.Options{})
	equal(t, "opening", err, nil)
	defer func() { equal(t, "closing", store.Close(), nil) }()
	var exports access.Table
	e, err := exports.Prepare(store, "")
	equal(t, "making an export", err, nil)
	exports.Offer([]access.Rules{{}})
	for i := range mountsKept + 10 {
		table.add(nfs3.Mount{Host: fmt.Sprintf("127.0.%d.%d", i/256, i%256), Path: "/"}, e)
	}
	equal(t, "mounts kept", table.mounts.Len(), mountsKept)
	dump := xdr.Append(nil, &nfs3.DumpResult{Mounts: table.visibleTo(local)})
	equal(t, "decoding DUMP", xdr.Decode(dump, new(nfs3.DumpResult)), nil)
	equal(t, "DUMP is cut to size", len(dump) > mountReplyBytes/2 && len(dump) <= mountReplyBytes, true)
}
