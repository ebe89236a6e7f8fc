package persist

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/vfs"
)

func (b *bench) putAs(who vfs.Cred, name string, bytes int) error {
	entry, err := b.Make(who, b.Root(), name, vfs.Spec{Mode: syscall.S_IFREG | 0o666})
	if err != nil {
		return err
	}
	f, _, err := b.Open(who, entry.Handle, vfs.Write)
	ok(b.t, err)
	defer func() { ok(b.t, f.Close(vfs.Complete)) }()
	return write(f, make([]byte, bytes), 0)
}

func TestAQuotaStopsOnlyItsOwner(t *testing.T) {
	b := newBench(t, sim.Pmem, 16<<20)
	ann, bob, eve := vfs.Cred{UID: 1, GID: 1, Groups: []uint32{9}}, vfs.Cred{UID: 2, GID: 2}, vfs.Cred{UID: 3, GID: 9}
	quotas := Quotas{User: Amount{Bytes: 1000, Files: 3}, Users: map[uint32]Amount{3: {}}, Groups: map[uint32]Amount{9: {Bytes: 5000}}}
	b.SetQuotas(quotas)
	ok(t, b.putAs(ann, "a1", 1000))
	refused(t, b.putAs(ann, "a2", 1), syscall.EDQUOT)
	refused(t, errorOf(b.Clone(ann, b.at("a1"), b.Root(), "copy", false)), syscall.EDQUOT)
	ok(t, b.putAs(ann, "a3", 0))
	refused(t, b.putAs(ann, "a4", 0), syscall.EDQUOT)
	ok(t, b.putAs(bob, "b1", 1000))
	ok(t, b.putAs(vfs.Cred{}, "r1", 9000))

	ok(t, b.putAs(eve, "e1", 4500))
	refused(t, b.putAs(eve, "e2", 501), syscall.EDQUOT)
	refused(t, errorOf(b.SetAttr(ann, b.at("a1"), vfs.Change{Fields: vfs.SetGID, GID: 9})), syscall.EDQUOT)

	quotas.Users[1] = Amount{Bytes: 2000}
	b.SetQuotas(quotas)
	ok(t, b.putAs(ann, "a4", 1000))
	equal(t, "the account", b.Usage().Users[1], Account{Owner: vfs.Owner{Kind: vfs.User, ID: 1}, Used: Amount{Bytes: 2000, Files: 4}, Limit: Amount{Bytes: 2000}})
}

func TestUsageIsWhatTheFilesHold(t *testing.T) {
	b, random := newBench(t, sim.Pmem, 16<<20), rand.New(rand.NewPCG(1, 20))
	for step := range 1000 {
		who := vfs.Cred{UID: random.Uint32N(4), GID: random.Uint32N(3)}
		name, other := fmt.Sprint(random.IntN(12)), fmt.Sprint(random.IntN(12))
		entry, err := b.resolve(name)
		// A name that is taken, or a file that is another's, makes some of these fail.
		switch choice := random.IntN(6); {
		case err != nil:
			ok(t, b.putAs(who, name, random.IntN(5000)))
		case choice == 0:
			_, _ = b.SetAttr(vfs.Cred{}, entry.Handle, vfs.Change{Fields: vfs.SetUID | vfs.SetGID, UID: who.UID, GID: who.GID})
		case choice == 1:
			_, _ = b.SetAttr(who, entry.Handle, vfs.Change{Fields: vfs.SetSize, Size: random.Int64N(5000)})
		case choice == 2:
			_, _ = b.Clone(who, entry.Handle, b.Root(), other, false)
		case choice == 3:
			_, _ = b.Link(who, entry.Handle, b.Root(), other)
		default:
			b.rm(name)
		}
		if step%100 == 0 {
			b = b.reopen()
		}
		want := ledger{}
		for _, n := range b.store.inodes {
			want.add(&n.attrs, 0, Amount{Bytes: n.mappedBytes(0, n.size), Files: 1})
		}
		if !reflect.DeepEqual(b.export.ledger, want) {
			t.Fatalf("after step %d the ledger is not the sum of the files: %+v", step, b.Usage())
		}
	}
}
