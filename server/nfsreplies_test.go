package server

import (
	"fmt"
	"testing"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/xdr"
)

func TestNFSAnswersARetransmissionAsBefore(t *testing.T) {
	r := newNFSRig(t)
	for _, s := range r.samples() {
		if !s.mutates {
			continue
		}
		again, args := r.repeating(), xdr.Append(nil, s.args)
		first := again.send(nfs3.Procedure(s.procedure), args, s.payload)
		second := again.from("127.0.0.1:701").send(nfs3.Procedure(s.procedure), args, s.payload)
		nfsEqual(t, fmt.Sprint("procedure ", s.procedure, " from a new port"), string(second.results), string(first.results))
	}
	nfsEqual(t, "duplicates", r.server.Stats().NFS.Duplicates, 10)
}

func TestNFSOldWriteCannotUndoANewOne(t *testing.T) {
	r := newNFSRig(t)
	file, again := r.create(r.at("file"), 0o666), r.repeating()
	again.write(nfs3.OK, file, 0, []byte("old"), nfs3.FileSync)
	for what, c := range map[string]struct {
		caller     *nfsRig
		data, want string
	}{
		"the same call": {again, "old", "new"},
		"other data":    {again, "odd", "odd"},
		"another host":  {again.from("127.0.0.2:700"), "old", "old"},
		"another user":  {again.as(nfsTestUser + 1), "old", "old"},
	} {
		r.write(nfs3.OK, file, 0, []byte("new"), nfs3.FileSync)
		c.caller.write(nfs3.OK, file, 0, []byte(c.data), nfs3.FileSync)
		nfsEqual(t, "after a write with the same XID and "+what, r.contents(file), c.want)
	}
}
