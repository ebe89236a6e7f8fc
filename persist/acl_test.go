package persist

import (
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/vfs"
)

// It gives the owner rwx, user 1000 r-x, the group nothing, a mask of rwx, and others nothing.
const aliceReads = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x05\x00\xe8\x03\x00\x00" +
	"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x07\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

// No kernel stands before the store here, as none does for a Go program or a forged call.
func TestTheStoreEnforcesACLs(t *testing.T) {
	b := newBench(t, sim.Pmem, 8<<20)
	dir := b.mkdir("d")
	for _, name := range []string{vfs.AccessACL, vfs.DefaultACL} {
		refused(t, b.SetXattr(alice, dir, name, []byte(aliceReads), 0), syscall.EPERM)
		ok(t, b.SetXattr(root, dir, name, []byte(aliceReads), 0))
	}
	for _, bad := range []string{"\x02", aliceReads[:len(aliceReads)-8], aliceReads + aliceReads[4:12], aliceReads[:28] + aliceReads[36:]} {
		refused(t, b.SetXattr(root, dir, vfs.AccessACL, []byte(bad), 0), syscall.EINVAL)
	}
	made, err := b.Make(root, dir, "f", vfs.Spec{Mode: vfs.Masked(syscall.S_IFREG|0o666, 0o077)})
	ok(t, err)
	equal(t, "the mode", made.Attr.Mode, syscall.S_IFREG|0o660)

	b = b.reopen()
	open := func(who vfs.Cred, access vfs.Access) error {
		f, _, err := b.Open(who, made.Handle, access)
		if err == nil {
			err = f.Close(vfs.Complete)
		}
		return err
	}
	ok(t, errorOf(b.Lookup(alice, dir, "f")))
	refused(t, errorOf(b.Lookup(bob, dir, "f")), syscall.EACCES)
	refused(t, b.Unlink(alice, dir, "f"), syscall.EACCES)
	ok(t, open(alice, vfs.Read))
	refused(t, open(alice, vfs.Write), syscall.EACCES)
	refused(t, open(vfs.Cred{UID: 5}, vfs.Read), syscall.EACCES) // in the group, whose bits are the mask's
	ok(t, errorOf(b.SetAttr(root, made.Handle, vfs.Change{Fields: vfs.SetMode, Mode: 0o620})))
	refused(t, open(alice, vfs.Read), syscall.EACCES)
	b.sound()
}
