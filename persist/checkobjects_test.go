package persist

import (
	"fmt"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

func (b *bench) asDataServer() *bench {
	ok(b.t, b.store.SetMember(Member{Cluster: "cluster", Server: 3}))
	export, err := b.store.Export(ClusterExport)
	ok(b.t, err)
	return &bench{Export: export, t: b.t, medium: b.medium, store: b.store}
}

func objectOn(server vfs.ServerID, id vfs.ObjectID) Object {
	return Object{Copies: []vfs.Copy{{Server: server, ID: id}}, Claim: func(vfs.Protection) error { return nil }}
}

func TestRepairDeletesADataServersDamagedObjectInPlace(t *testing.T) {
	t.Parallel()
	b, data := newBench(t, sim.Disk, 256<<20).asDataServer(), testenv.Bytes(1, 400_000)
	f := b.create("100")
	for index := range int64(3) {
		ok(t, write(f, data, index*ObjectStride))
	}
	b.store.foldAll(t)
	b.sim().Flip(b.address("100", ObjectStride+200_000))
	ok(t, b.store.Close())
	b, report := b.repair()
	if len(report.Damage) != 1 || !strings.HasPrefix(report.Damage[0].Problem, "object 257: 65536 bytes at offset 196608") ||
		report.Objects != 3 || report.Member.Server != 3 {
		t.Errorf("the report is %+v", report)
	}
	f, got := b.asDataServer().file("100"), make([]byte, len(data))
	ok(t, errorOf(f.Read(got, 0)))
	ok(t, errorOf(f.Read(got, 2*ObjectStride)))
	refused(t, errorOf(f.Read(got[:1], ObjectStride)), vfs.ErrNoObject)
	equal(t, "bytes left", f.open.inode.usedBytes, 2*int64(len(data)))
}

func TestCheckFindsExtentsThatDisagreeWithTheObjectTable(t *testing.T) {
	t.Parallel()
	for want, spoil := range map[string]func(*object){
		"its data server is lost":  func(o *object) { o.copies = nil },
		"past the end of object 2": func(o *object) { o.length-- },
		"with no data server":      func(o *object) { o.copies = objectOn(vfs.NameServer, o.id).Copies },
	} {
		b := newBench(t, sim.Disk, 8<<20)
		for id := range vfs.ObjectID(2) {
			ok(t, errorOf(b.create(fmt.Sprint(id+1)).Publish([]vfs.Run{{Length: 1 << 20}}, objectOn(1, id+1))))
		}
		b.store.locked(func() { spoil(b.store.objects[2]) })
		b.store.snapshotNow()
		ok(t, b.store.Close())
		b, report := b.repair()
		if len(report.Damage) != 1 || report.Damage[0].Path != "/2" || !strings.Contains(report.Damage[0].Problem, want) || report.Objects != 2 {
			t.Errorf("want %q, and the report is %+v", want, report)
		}
		equal(t, "objects left", b.store.Info().Objects, 1)
	}
}
