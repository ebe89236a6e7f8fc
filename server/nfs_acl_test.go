package server

import (
	"testing"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/vfs"
)

func TestACLsBindAStockNFSClient(t *testing.T) {
	// The owner has rwx, user 7 r--, the group nothing, the mask rw-, and others rw-.
	const acl = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\x07\x00\x00\x00" +
		"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x06\x00\xff\xff\xff\xff" + "\x20\x00\x06\x00\xff\xff\xff\xff"
	r := newNFSRig(t)
	fs, err := r.store.Export("")
	r.must(err)
	r.must(fs.SetXattr(vfs.Cred{}, r.root, vfs.DefaultACL, []byte(acl), 0))
	file, named := r.create(r.at("f"), 0o666), r.as(7)
	r.as(8).write(nfs3.OK, file, 0, []byte("data"), nfs3.FileSync)
	named.write(nfs3.ErrAccess, file, 0, []byte("more"), nfs3.FileSync)
	nfsEqual(t, "what the named user reads", named.contents(file), "data")
	var access nfs3.AccessResult
	named.expect(nfs3.OK, nfs3.ProcAccess, &nfs3.AccessArgs{Handle: file, Rights: 0x3f}, &access)
	nfsEqual(t, "the named user's rights", access.Rights, nfs3.MayRead)
}
