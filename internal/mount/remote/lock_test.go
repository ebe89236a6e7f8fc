package remote_test

import (
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/server"
)

func byteRange(kind vfs.LockType, first, last int64) vfs.Lock {
	return vfs.Lock{Type: kind, Owner: 1, First: first, Last: last}
}

func TestARefusedLockLeavesTheOldOneThoughItWasCutOff(t *testing.T) {
	for name, c := range map[string]struct {
		limit int // of one session's locks
		ask   vfs.Lock
		want  error
	}{
		"downgrade and widen": {100, byteRange(vfs.Shared, 0, 39), syscall.EAGAIN},
		"split":               {1, byteRange(vfs.Unlocked, 14, 15), syscall.ENOLCK},
	} {
		t.Run(name, func(t *testing.T) {
			host := inproc.Start(t, inproc.Options{Config: server.Config{Limits: server.Limits{Locks: 4 * c.limit}}})
			door := host.Door(link.TCP)
			file, h := create(t, dial(t, door, remote.Options{}), "f", nil)
			rival := open(t, dial(t, host.Door(link.TCP), remote.Options{}), h, vfs.Read|vfs.Write)
			held := byteRange(vfs.Exclusive, 10, 19)
			check(t, setLock(file, held))
			check(t, setLock(rival, byteRange(vfs.Exclusive, 30, 30)))
			onNext(door, crfsproto.ProcSetLock, func(_ *oncrpc.Request, _, cut func()) { cut() })
			refused(t, "the change", setLock(file, c.ask), c.want)
			for _, when := range []string{"before", "after"} {
				if got, err := rival.(vfs.Locker).TestLock(wholeFile(vfs.Exclusive)); err != nil || got != held || host.Server.Stats().Locks != 2 {
					t.Errorf("%s a restart the lock is %+v (%v), among %d", when, got, err, host.Server.Stats().Locks)
				}
				host.Stop()
				host.Boot()
			}
		})
	}
}

func TestOneCallDowngradesAndWidens(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	door := host.Door(link.TCP)
	file, h := create(t, dial(t, door, remote.Options{}), "f", nil)
	rival := open(t, dial(t, door, remote.Options{}), h, vfs.Read).(vfs.Locker)
	check(t, setLock(file, byteRange(vfs.Exclusive, 10, 19)))
	check(t, setLock(file, byteRange(vfs.Exclusive, 30, vfs.LockToEnd)))
	want := byteRange(vfs.Shared, 5, vfs.LockToEnd)
	check(t, setLock(file, want))
	if got, err := rival.TestLock(wholeFile(vfs.Exclusive)); err != nil || got != want {
		t.Errorf("the lock is %+v (%v)", got, err)
	}
}
