package server

import (
	"log/slog"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

// standingConn is a connection that outlasts its calls.
type standingConn struct {
	oncrpc.Handler
	disconnected bool
}

func (r *nfsRig) connect(addr string) *standingConn {
	c, peer := new(standingConn), r.from(addr).peer
	peer.Disconnect = func() { c.disconnected = true }
	var err error
	c.Handler, err = r.server.Admit(peer)
	r.must(err)
	r.Cleanup(c.Close)
	return c
}

func (c *standingConn) greet(proc crfsproto.Proc, args xdr.Message) error {
	x := new(nfsExchange)
	c.Serve(&oncrpc.Request{Procedure: proc.Procedure(), Args: xdr.Append(xdr.Append(nil, new(crfsproto.Header)), args), Exchange: x})
	var verdict crfsproto.Verdict
	verdict.Code(xdr.Decoder(x.results))
	return verdict.Err
}

func TestAReloadCutsOffOnlyTheNetworkThatItRemoves(t *testing.T) {
	kept, removed := netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("198.51.100.0/24")
	r := newNFSRig(t, Export{Allow: []netip.Prefix{kept, removed}})
	stays, goes, halfWay := r.connect("192.0.2.1:700"), r.connect("198.51.100.1:700"), r.connect("198.51.100.2:700")
	for _, c := range []*standingConn{stays, goes, halfWay} {
		r.must(c.greet(crfsproto.ProcHello, new(crfsproto.Hello)))
	}
	r.must(stays.greet(crfsproto.ProcAttach, new(crfsproto.Attach)))
	r.must(goes.greet(crfsproto.ProcAttach, new(crfsproto.Attach)))

	nfsEqual(t, "a bad reload fails", r.server.Reload(Config{Exports: []Export{{QuotaBytes: -1}}}) != nil, true)
	nfsEqual(t, "it cuts off", goes.disconnected, false)
	r.must(r.server.Reload(Config{Exports: []Export{{Allow: []netip.Prefix{kept}}}}))
	nfsEqual(t, "who is cut off", [2]bool{stays.disconnected, goes.disconnected}, [2]bool{false, true})
	nfsEqual(t, "a late ATTACH is refused", vfs.Errno(halfWay.greet(crfsproto.ProcAttach, new(crfsproto.Attach))).Error(), "permission denied")
}

func TestAStockClientIsListedAndItsRefusalIsLogged(t *testing.T) {
	r, log := newNFSRig(t, Export{QuotaBytes: 8192}), new(strings.Builder)
	r.config.Logger = slog.New(slog.NewTextHandler(log, nil))
	r.cutPower()
	file := r.create(r.at("a b"), 0o644)
	c, reading := r.connect("127.0.0.9:700"), r.server.Reading()
	write := new(nfs3.WriteArgs)
	write.Handle, write.Count = file, 4096
	c.Serve(&oncrpc.Request{
		Procedure: oncrpc.Procedure{Program: nfs3.Program, Version: nfs3.Version, Number: nfs3.ProcWrite},
		Auth:      r.auth, Args: xdr.Append(nil, write), Exchange: &nfsExchange{in: make([]byte, 4096)},
	})
	clients := r.server.Activity(reading).Clients
	if len(clients) != 1 || clients[0].Address != "127.0.0.9" || clients[0].Version != "NFSv3" || clients[0].WrittenBytes != 4096 || clients[0].WriteRate <= 0 {
		t.Errorf("the clients are %+v", clients)
	}
	r.write(nfs3.ErrDQuot, file, 4096, make([]byte, 8192), nfs3.FileSync)
	if !regexp.MustCompile(`"a quota refused a change" export="" path="/a b" uid=[1-9]\d* host=127.0.0.1`).MatchString(log.String()) {
		t.Errorf("the log is %s", log)
	}
	nfsEqual(t, "refusals", r.server.Usage().Exports[0].QuotaRefusals, 1)
}
