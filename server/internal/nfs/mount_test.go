package nfs

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/server/internal/access"
)

func TestMountTableIsBounded(t *testing.T) {
	table, local := newMountTable(), oncrpc.Peer{Addr: netip.MustParseAddrPort("127.0.0.1:700")}
	for i := range mountsKept + 10 {
		table.add(nfs3.Mount{Host: fmt.Sprintf("127.0.%d.%d", i/256, i%256), Path: "/"}, &access.Export{})
	}
	equal(t, "mounts kept", table.mounts.Len(), mountsKept)
	dump := xdr.Append(nil, &nfs3.DumpResult{Mounts: table.visibleTo(local)})
	equal(t, "decoding DUMP", xdr.Decode(dump, new(nfs3.DumpResult)), nil)
	equal(t, "DUMP is cut to size", len(dump) > mountReplyBytes/2 && len(dump) <= mountReplyBytes, true)
}
