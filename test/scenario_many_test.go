package e2e

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"runtime/debug"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/libc"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestNodesInterleaveRecordsInOneFile(t *testing.T) {
	newTwoNodes(t, rig.ServerOptions{}).interleaveRecords(t)
}

// interleaveRecords has the nodes share the writing of a file, and returns its size.
func (c twoNodes) interleaveRecords(t *testing.T) int {
	const recordBytes, records = 47_008, 400
	want := testenv.Bytes(1, recordBytes*records)
	var nodes errgroup.Group
	for first, node := range []*rig.Mounted{c.a, c.b} {
		file := openFile(t, node.Path("shared"), createFlags)
		nodes.Go(func() (err error) {
			for at := first * recordBytes; at < len(want) && err == nil; at += 2 * recordBytes {
				_, err = libc.Of(file).WriteAt(want[at:at+recordBytes], int64(at))
			}
			return errors.Join(err, file.Close())
		})
	}
	check(t, nodes.Wait())
	c.expect(t, "shared", want)
	expectRingsIfUnderRun(t, c.a, c.b)
	return len(want)
}

// locker takes or drops an exclusive lock on a whole file.
type locker func(file *os.File, take, wait bool) error

var lockers = map[string]locker{
	"fcntl": func(file *os.File, take, wait bool) error {
		lock, command := unix.Flock_t{Type: unix.F_UNLCK}, unix.F_SETLK
		if take {
			lock.Type = unix.F_WRLCK
		}
		if wait {
			command = unix.F_SETLKW
		}
		return unix.FcntlFlock(file.Fd(), command, &lock)
	},
	"flock": func(file *os.File, take, wait bool) error {
		how := unix.LOCK_UN
		if take {
			how = unix.LOCK_EX
		}
		if !wait {
			how |= unix.LOCK_NB
		}
		return unix.Flock(int(file.Fd()), how)
	},
}

func TestLocksLoseNoUpdateAcrossNodes(t *testing.T) {
	const increments = 100
	c := newTwoNodes(t, rig.ServerOptions{})
	for kind, lock := range lockers {
		check(t, libc.WriteFile(c.a.Path(kind), make([]byte, 8), 0o644))
		var nodes errgroup.Group
		for _, node := range []*rig.Mounted{c.a, c.b} {
			file, count := openFile(t, node.Path(kind), os.O_RDWR), make([]byte, 8)
			nodes.Go(func() (err error) {
				for n := 0; n < increments && err == nil; n++ {
					lockErr := lock(file, true, true)
					_, readErr := file.ReadAt(count, 0)
					_, writeErr := libc.Of(file).WriteAt(binary.BigEndian.AppendUint64(nil, binary.BigEndian.Uint64(count)+1), 0)
					err = errors.Join(lockErr, readErr, writeErr, lock(file, false, false))
				}
				return errors.Join(err, file.Close())
			})
		}
		check(t, nodes.Wait())
		c.expect(t, kind, binary.BigEndian.AppendUint64(nil, 2*increments))
	}
}

func TestLocksOutliveTheServerButNotTheirClient(t *testing.T) {
	c := newTwoNodes(t, rig.ServerOptions{Args: []string{"--lease=3s", "--grace=30s"}})
	wanted := map[string]*os.File{}
	for kind, lock := range lockers {
		check(t, lock(openFile(t, c.a.Path(kind), createFlags), true, false))
		wanted[kind] = openFile(t, c.b.Path(kind), os.O_RDWR)
	}
	c.server.Restart()
	for kind, lock := range lockers {
		if err := lock(wanted[kind], true, false); !errors.Is(err, syscall.EAGAIN) {
			t.Errorf("%s on a lock held through a restart: %v", kind, err)
		}
	}
	c.a.Kill()
	for kind, lock := range lockers {
		check(t, lock(wanted[kind], true, true))
	}
}

func TestALockWaitEndsWithASignalAndALockWithItsProcess(t *testing.T) {
	c := newTwoNodes(t, rig.ServerOptions{})
	holder := rig.Launch{}.Start(t, "flock", c.a.Path("lock"), "sh", "-c", "echo held; exec sleep 600")
	rig.Eventually(t, "the lock is held", func() bool { return strings.Contains(holder.Log(), "held") })
	if result := rig.Run(t, "flock", "--timeout", "0.2", "--conflict-exit-code", "9", c.b.Path("lock"), "true"); result.Code != 9 {
		t.Errorf("a wait that SIGALRM should end: %+v", result)
	}
	holder.Kill()
	rig.Must(t, "flock", c.b.Path("lock"), "true")
}

func TestFsyncIsSeenElsewhereAndSurvivesWithTheFileOpen(t *testing.T) {
	c, want := newTwoNodes(t, rig.ServerOptions{}), testenv.Bytes(1, 100)
	file := openFile(t, c.a.Path("f"), createFlags)
	expectFile(t, c.b.Path("f"), nil)
	writeAt(t, file, want, 0)
	check(t, file.Sync())
	expectFile(t, c.b.Path("f"), want)
	expectRingsIfUnderRun(t, c.a)
	c.a.Kill()
	c.server.Restart()
	c.a.Remount()
	c.expect(t, "f", want)
}

func TestAMountKilledMidWriteIsClearedByTheNext(t *testing.T) {
	mount, want := rig.Mount(t, "--store", testenv.Dir(t)+"/store", "--size", "64M"), testenv.Bytes(1, 5<<20)
	check(t, libc.WriteFile(mount.Path("earlier"), want, 0o644))
	file, started := openFile(t, mount.Path("later"), createFlags), make(chan struct{})
	var writer errgroup.Group
	writer.Go(func() error {
		_, err := libc.Of(file).WriteAt(want, 0)
		for close(started); err == nil; {
			_, err = libc.Of(file).WriteAt(want, 0)
		}
		return err
	})
	<-started
	mount.Remount()
	if writer.Wait() == nil || file.Close() == nil {
		t.Error("the writer was told of no failure")
	}
	expectFile(t, mount.Path("earlier"), want)
}

func TestARenameBeforeClosePublishesTheWholeFile(t *testing.T) {
	c, want := newTwoNodes(t, rig.ServerOptions{}), testenv.Bytes(1, 5<<20+7)
	check(t, libc.WriteFile(c.a.Path("model"), []byte("old"), 0o644))
	file := openFile(t, c.a.Path("tmp"), createFlags)
	check(t, file.Truncate(int64(len(want))))
	writeAt(t, file, want, 0)
	check(t, os.Rename(c.a.Path("tmp"), c.a.Path("model")))
	c.a.Kill()
	expectFile(t, c.b.Path("model"), want)
}

func TestAnOpenOrMappedFileOutlivesItsNameAndTheServer(t *testing.T) {
	c, want := newTwoNodes(t, rig.ServerOptions{Size: "32M"}), testenv.Bytes(1, 3<<20)
	for _, name := range []string{"deleted", "replaced"} {
		check(t, libc.WriteFile(c.a.Path(name), want, 0o644))
	}
	deleted, replaced := openFile(t, c.b.Path("deleted"), os.O_RDONLY), openFile(t, c.b.Path("replaced"), os.O_RDONLY)
	mapped, err := libc.Mmap(int(replaced.Fd()), 0, len(want), unix.PROT_READ, unix.MAP_SHARED)
	check(t, errors.Join(err, replaced.Close()))
	defer func() { check(t, libc.Munmap(mapped)) }()

	check(t, os.Remove(c.a.Path("deleted")))
	c.server.Restart()
	for round := range 12 { // enough to reuse any space that was wrongly freed
		check(t, libc.WriteFile(c.a.Path("new"), testenv.Bytes(uint64(round+2), len(want)), 0o644))
		check(t, os.Rename(c.a.Path("new"), c.a.Path("replaced")))
	}
	c.server.Restart()
	if got, err := io.ReadAll(deleted); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the deleted file: %d bytes, %v", len(got), err)
	}
	if !bytes.Equal(mapped, want) {
		t.Error("the mapping of the replaced file changed")
	}
	c.expect(t, "replaced", testenv.Bytes(13, len(want)))
}

func TestASilentClientLosesItsSessionAndItsBufferedWrites(t *testing.T) {
	c := newTwoNodes(t, rig.ServerOptions{Args: []string{"--lease=2s"}})
	lock, stale := lockers["flock"], openFile(t, c.a.Path("f"), createFlags)
	check(t, lock(stale, true, false))
	writeAt(t, stale, []byte("stale"), 0)
	c.a.Signal(syscall.SIGSTOP)

	// No process may be forked meanwhile: it would wait to close the stopped mount's file.
	fresh := openFile(t, c.b.Path("f"), os.O_RDWR)
	check(t, lock(fresh, true, true))
	writeAt(t, fresh, []byte("fresh"), 0)
	check(t, fresh.Close())

	c.a.Signal(syscall.SIGCONT)
	_, err := libc.Of(stale).WriteAt([]byte("later"), 0)
	if err = errors.Join(err, stale.Close()); !errors.Is(err, syscall.EIO) {
		t.Errorf("the stale writer was told %v", err)
	}
	c.expect(t, "f", []byte("fresh"))
	expectRingsIfUnderRun(t, c.a, c.b)
}

// The kernel writes a file's dirty pages through its newest open.
func TestPagesOfALostSessionDoNotLandThroughANewOpen(t *testing.T) {
	c := newTwoNodes(t, rig.ServerOptions{Size: "32M", Args: []string{"--lease=1s"}}, "--writeback")
	mapper := rig.Mount(t, "--server", c.server.URL("shm"))
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true)) // or SIGBUS would leave the mounts behind
	mapShared := func(file *os.File) []byte {
		mapped, err := libc.Mmap(int(file.Fd()), 0, 5, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		check(t, err)
		t.Cleanup(func() { check(t, libc.Munmap(mapped)) })
		return mapped
	}
	lock, stale := lockers["flock"], map[string]*os.File{}
	for name, node := range map[string]*rig.Mounted{"written": c.a, "mapped": mapper} {
		check(t, libc.WriteFile(c.b.Path(name), []byte("first"), 0o644))
		stale[name] = openFile(t, node.Path(name), os.O_RDWR)
		check(t, lock(stale[name], true, false))
	}
	writeAt(t, stale["written"], []byte("stale"), 0)
	mapped := mapShared(stale["mapped"])
	copy(mapped, "stale")

	c.a.Signal(syscall.SIGSTOP)
	mapper.Signal(syscall.SIGSTOP)
	awaitExpiries(t, c.server, 2)
	var err error
	for name := range stale {
		fresh, openErr := os.OpenFile(c.b.Path(name), os.O_RDWR, 0)
		lockErr := lock(fresh, true, true)
		_, writeErr := fresh.WriteAt([]byte("fresh"), 0)
		err = errors.Join(err, openErr, lockErr, writeErr, fresh.Close())
	}
	c.a.Signal(syscall.SIGCONT)
	mapper.Signal(syscall.SIGCONT)
	check(t, err)

	openFile(t, c.a.Path("written"), os.O_RDWR)
	expectEqual(t, "a new mapping", string(mapShared(openFile(t, mapper.Path("mapped"), os.O_RDWR))), "fresh")
	mapped[0] = 'S'
	for name, file := range stale {
		if err := file.Sync(); !errors.Is(err, syscall.EIO) {
			t.Errorf("the stale writer of the %s file was told %v", name, err)
		}
		if got, err := os.ReadFile(c.b.Path(name)); string(got) != "fresh" {
			t.Errorf("the %s file holds %q (%v)", name, got, err)
		}
	}
}
