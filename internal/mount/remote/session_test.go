package remote_test

import (
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// shortLease is quick to wait out, and still easy to keep on a busy machine.
const shortLease = 2 * time.Second

// longLease outlasts any wait, so nothing is freed by its expiry.
const longLease = time.Hour

// awaitNoLeases waits, because a RELEASE of idle leases may outlast the DETACH beside it.
func awaitNoLeases(t *testing.T, s *server.Server) {
	t.Helper()
	testenv.Await(t, "no lease is left", func() bool {
		stats := s.Stats()
		return stats.Leases == 0 && stats.LeasedBytes == 0
	})
}

func expire(t *testing.T, host *inproc.Host, door *inproc.Door, sessionsLeft int) {
	t.Helper()
	door.Shut()
	testenv.Await(t, "the session expires", func() bool { return host.Server.Stats().Sessions == sessionsLeft })
}

func TestExpiry(t *testing.T) {
	t.Parallel()
	onEach(t, func(t *testing.T, scheme string) {
		t.Parallel()
		host := inproc.Start(t, inproc.Options{Config: server.Config{Lease: shortLease}})
		door := doorOf(host, scheme)
		fs, witness := dial(t, door, remote.Options{}), dial(t, doorOf(host, scheme), remote.Options{})
		written, writtenHandle := create(t, fs, "written", []byte("kept"))
		rival, lockedHandle := create(t, witness, "locked", nil)
		_, cleanHandle := create(t, witness, "clean", []byte("clean"))
		locked, clean := open(t, fs, lockedHandle, vfs.Read), open(t, fs, cleanHandle, vfs.Read)
		check(t, setLock(locked, wholeFile(vfs.Shared)))
		refused(t, "a lock that conflicts", setLock(rival, wholeFile(vfs.Exclusive)), syscall.EAGAIN)

		expire(t, host, door, 1)
		check(t, setLock(rival, wholeFile(vfs.Exclusive)))
		buffered := meanwhile(func() error { return write(written, []byte("late"), 0) })
		door.Open()
		refused(t, "a write that waited", buffered(), vfs.ErrSessionLost)

		holds(t, clean, []byte("clean"))
		check(t, setLock(clean, wholeFile(vfs.Shared)))
		holds(t, open(t, fs, writtenHandle, vfs.Read), []byte("kept"))
		for name, lost := range map[string]vfs.File{"written": written, "locked": locked} {
			refused(t, "reading "+name, second(lost.Read(make([]byte, 1), 0)), vfs.ErrSessionLost)
			refused(t, "syncing "+name, lost.Sync(), vfs.ErrSessionLost)
			refused(t, "closing "+name, lost.Close(vfs.Complete), vfs.ErrSessionLost)
		}
		if lost, kept := fs.Stats().SessionsLost, witness.Stats().SessionsLost; lost != 1 || kept != 0 {
			t.Errorf("the silent client lost %d sessions and the idle one %d, want 1 and 0", lost, kept)
		}
	})
}

func TestAChangeInDoubtIsNotReplayedInANewSession(t *testing.T) {
	t.Parallel()
	host := inproc.Start(t, inproc.Options{Config: server.Config{Lease: shortLease}})
	door := host.Door(link.TCP)
	fs := dial(t, door, remote.Options{})
	create(t, fs, "a", nil)
	create(t, fs, "b", nil)
	before, err := fs.Lookup(alice, fs.Root(), "a")
	check(t, err)
	served := shutBeforeReply(door, crfsproto.ProcRename)
	inDoubt := meanwhile(func() error { return fs.Rename(alice, fs.Root(), "a", fs.Root(), "b", vfs.Exchange) })
	<-served
	expire(t, host, door, 0)
	unsent := meanwhile(func() error { return second(fs.Link(alice, before.Handle, fs.Root(), "c")) })
	door.Open()
	refused(t, "the rename", inDoubt(), vfs.ErrSessionLost)
	check(t, unsent())
	if after, err := fs.Lookup(alice, fs.Root(), "b"); err != nil || after.Handle != before.Handle {
		t.Errorf("the names were not exchanged exactly once: %v", err)
	}
}

func TestALostWritersFileCannotBeSealed(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	fs := dial(t, host.Door(link.TCP), remote.Options{})
	dir, err := fs.Make(alice, fs.Root(), "step", vfs.Spec{Mode: syscall.S_IFDIR | 0o755})
	check(t, err)
	check(t, third(fs.Create(alice, dir.Handle, "rank0", 0o644, vfs.Write)))
	check(t, fs.Close())
	tree, err := host.Store.Export("")
	check(t, err)
	refused(t, "sealing", second(tree.Seal(alice, dir.Handle)), persist.ErrTorn)
}

func TestCloseEndsTheSession(t *testing.T) {
	onEach(t, func(t *testing.T, scheme string) {
		host := inproc.Start(t, inproc.Options{Config: server.Config{Lease: longLease}})
		fs := dial(t, doorOf(host, scheme), remote.Options{})
		file, _ := create(t, fs, "f", testenv.Bytes(1, 1<<20))
		check(t, setLock(file, wholeFile(vfs.Exclusive)))
		check(t, fs.Close())
		if s := host.Server.Stats(); s.Sessions != 0 || s.Opens != 0 || s.Locks != 0 {
			t.Errorf("after Close the server holds %+v", s)
		}
		awaitNoLeases(t, host.Server)
		refused(t, "a call after Close", second(fs.StatFS(alice)), link.ErrClosed)
		host.PowerCut(nil)
		if host.Boot(); host.Server.Stats().InGrace {
			t.Error("the server waits for a client that said goodbye")
		}
	})
}

func TestGraceKeepsLocksAndUnlinkedFiles(t *testing.T) {
	onEach(t, func(t *testing.T, scheme string) {
		host := inproc.Start(t, inproc.Options{Config: server.Config{Grace: time.Hour}})
		slowDoor := doorOf(host, scheme)
		slow, quick := dial(t, slowDoor, remote.Options{}), dial(t, doorOf(host, scheme), remote.Options{})
		data := testenv.Bytes(1, 300_000)
		writer, early := create(t, quick, "early", data)
		rival, late := create(t, quick, "late", data)
		unlinkedEarly, unlinkedLate := open(t, slow, early, vfs.Read), open(t, slow, late, vfs.Read)
		check(t, setLock(unlinkedLate, wholeFile(vfs.Shared)))
		check(t, second(quick.SetAttr(alice, early, vfs.Change{Fields: vfs.SetMode, Mode: 0})))
		check(t, errors.Join(writer.Close(vfs.Complete), quick.Unlink(alice, quick.Root(), "early")))

		slowDoor.Shut()
		host.PowerCut(nil)
		host.Boot()
		check(t, quick.Unlink(alice, quick.Root(), "late"))
		contest := meanwhile(func() error { return setLock(rival, wholeFile(vfs.Exclusive)) })
		testenv.Await(t, "the lock is put off", func() bool { return quick.Stats().Deferrals > 0 })
		if status, err := quick.Status(t.Context()); err != nil || !status.InGrace || status.Sessions != 2 {
			t.Errorf("during the grace period the status is %+v (%v)", status, err)
		}

		slowDoor.Open()
		refused(t, "a lock that was asked for during the grace period", contest(), syscall.EAGAIN)
		check(t, rival.Close(vfs.Complete))
		holds(t, unlinkedEarly, data)
		holds(t, unlinkedLate, data)
		check(t, unlinkedEarly.Close(vfs.Complete))
		refused(t, "a file after its last close", second(slow.GetAttr(alice, early)), syscall.ESTALE)
	})
}

func TestGraceEndsWithoutTheAbsent(t *testing.T) {
	t.Parallel()
	host := inproc.Start(t, inproc.Options{Config: server.Config{Grace: 200 * time.Millisecond}})
	door := host.Door(link.TCP)
	absent := dial(t, door, remote.Options{})
	held, h := create(t, absent, "f", nil)
	_, orphan := create(t, absent, "orphan", nil)
	check(t, errors.Join(setLock(held, wholeFile(vfs.Exclusive)), absent.Unlink(alice, absent.Root(), "orphan")))
	door.Shut()
	host.Stop()
	host.Boot()

	newcomer := dial(t, host.Door(link.TCP), remote.Options{})
	check(t, setLock(open(t, newcomer, h, vfs.Write), wholeFile(vfs.Exclusive)))
	refused(t, "an orphan that nobody reclaimed", second(newcomer.GetAttr(alice, orphan)), syscall.ESTALE)
	door.Open()
	refused(t, "a write by the client that came too late", write(held, []byte("x"), 0), vfs.ErrSessionLost)
}

func TestAReclaimOfManyPartsMayBeCutOff(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	door := host.Door(link.TCP)
	fs := dial(t, door, remote.Options{})
	const count = 2*crfsproto.MaxReclaims + 1
	file, h := create(t, fs, "f", nil)
	for i := range int64(count) {
		check(t, setLock(open(t, fs, h, vfs.Read), vfs.Lock{Type: vfs.Shared, Owner: uint64(i), First: i, Last: i}))
	}
	met := onNext(door, crfsproto.ProcReclaim, func(req *oncrpc.Request, serve, cut func()) {
		loseReplyTo(req, cut)
		serve()
	})
	host.Stop()
	host.Boot()
	check(t, write(file, []byte("x"), 0))
	if s := host.Server.Stats(); !met() || s.Opens != count+1 || s.Locks != count || s.InGrace {
		t.Errorf("after reclaiming %d opens and %d locks the server holds %+v", count+1, count, s)
	}
}

func TestAnUnlockCutOffByARestartIsNotReclaimed(t *testing.T) {
	for _, flock := range []bool{false, true} {
		t.Run(fmt.Sprint("flock ", flock), func(t *testing.T) {
			host := inproc.Start(t, inproc.Options{})
			door := host.Door(link.TCP)
			first, h := create(t, dial(t, door, remote.Options{}), "f", nil)
			next := open(t, dial(t, host.Door(link.TCP), remote.Options{}), h, vfs.Read|vfs.Write)
			lock := func(file vfs.File, kind vfs.LockType) error {
				return setLock(file, vfs.Lock{Type: kind, Flock: flock, Last: vfs.LockToEnd})
			}
			check(t, lock(first, vfs.Exclusive))
			served := shutBeforeReply(door, crfsproto.ProcSetLock)
			unlock := meanwhile(func() error { return lock(first, vfs.Unlocked) })
			<-served
			check(t, lock(next, vfs.Exclusive))
			host.Stop()
			host.Boot()
			door.Open()
			check(t, errors.Join(unlock(), write(first, []byte("1"), 0), write(next, []byte("2"), 0)))
			refused(t, "taking the lock back", lock(first, vfs.Shared), syscall.EAGAIN)
		})
	}
}

func TestWaitingForRoomIsNoTimeOut(t *testing.T) {
	host := inproc.Start(t, inproc.Options{SizeBytes: 32 << 20, Config: server.Config{Exports: []server.Export{{QuotaBytes: 1 << 20}}}})
	host.Store.SetTier(roomIsComing{})
	const timeout = 20 * time.Millisecond
	fs := dial(t, host.Door(link.TCP), remote.Options{Link: link.Options{Timeout: timeout}})
	old, _ := create(t, fs, "old", testenv.Bytes(1, 900_000))
	check(t, old.Close(vfs.Complete))
	file, _ := create(t, fs, "new", nil)
	data := testenv.Bytes(2, 900_000)
	began, wait := time.Now(), meanwhile(func() error { return write(file, data, 0) })
	testenv.Await(t, "the write has waited", func() bool { return fs.Stats().Deferrals > 3 && time.Since(began) > 2*timeout })
	check(t, errors.Join(fs.Unlink(alice, fs.Root(), "old"), wait()))
	holds(t, file, data)
}

func TestWaitingForTheServersMemoryIsNoSilence(t *testing.T) {
	t.Parallel()
	const lease = time.Second
	host := inproc.Start(t, inproc.Options{Config: server.Config{Lease: lease}, Limits: oncrpc.Limits{StagingBytes: 8 << 20}})
	door := host.Door(link.TCP)
	// A slow medium: two writes hold all the staging memory, and the third waits with its renewals behind it.
	var files [3]vfs.File
	for i := range files {
		files[i], _ = create(t, dial(t, door, remote.Options{}), fmt.Sprint(i), nil)
	}
	release := make(chan struct{})
	host.Medium.OnFence(func(int) bool { <-release; return true })
	data := testenv.Bytes(1, vfs.MaxBatchBytes)
	var waits []func() error
	for _, file := range files {
		waits = append(waits, meanwhile(func() error { return write(file, data, 0) }))
	}
	testenv.Await(t, "a write waits for memory", func() bool { return host.Resources.Stats().StagingWaits > 0 })
	time.Sleep(lease * 3 / 2)
	close(release)
	for _, wait := range waits {
		check(t, wait())
	}
}

func TestALockThatCannotBeReclaimedIsReportedThoughTheReplyIsLost(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	door := host.Door(link.TCP)
	file, _ := create(t, dial(t, door, remote.Options{}), "f", nil)
	for owner := range uint64(2) {
		check(t, setLock(file, vfs.Lock{Type: vfs.Shared, Owner: owner}))
	}
	onNext(door, crfsproto.ProcReclaim, func(req *oncrpc.Request, serve, cut func()) {
		loseReplyTo(req, cut)
		serve()
	})
	host.Stop()
	host.Options.Config.Limits.Locks = 1
	host.Boot()
	refused(t, "a write under a lock that the server does not hold", write(file, []byte("x"), 0), vfs.ErrSessionLost)
}

// roomIsComing has a full store defer its writers.
type roomIsComing struct{ persist.Tier }

func (roomIsComing) Full(persist.Shortage) bool { return true }
