package shm

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
)

var must, mustBe = fabrictest.Must, fabrictest.MustBe

var subject = fabrictest.Subject{
	New:     func() fabric.Fabric { return New() },
	Address: func(t testing.TB) string { return filepath.Join(testenv.Dir(t), "s") },
}

func connect(t testing.TB) (dialler, acceptor fabrictest.End) {
	return subject.Listen(t, fabrictest.Roomy).Connect(fabrictest.Roomy)
}

// echo answers each message with a short one.
func echo(ctx context.Context, conn fabric.Conn) {
	var answer [64]byte
	for {
		m, err := conn.Receive(ctx)
		if err != nil {
			return
		}
		conn.Release(m)
		_ = conn.Send(ctx, answer[:], nil, nil) // Receive fails next
	}
}

func TestContract(t *testing.T) { fabrictest.Run(t, subject) }

func TestPeerIdentity(t *testing.T) {
	n := subject.Listen(t, fabrictest.Roomy)
	go func() { _, _ = n.Fabric.Dial(t.Context(), n.Addr(), nil, fabrictest.Roomy) }()
	request, err := n.Accept()
	must(t, err)
	defer request.Reject("seen enough")
	groups, err := os.Getgroups()
	must(t, err)
	if who := request.Peer().Process; int(who.UID) != os.Geteuid() || int(who.GID) != os.Getegid() || len(who.Groups) != len(groups) {
		t.Errorf("the peer is %+v", who)
	}
}

func TestListenReplacesOnlyAStaleSocket(t *testing.T) {
	path := subject.Address(t)
	old, err := net.ListenUnix(network, &net.UnixAddr{Net: network, Name: path})
	must(t, err)
	_, err = New().Listen(path, fabrictest.Roomy)
	mustBe(t, err, unix.EADDRINUSE)

	old.SetUnlinkOnClose(false)
	must(t, old.Close())
	listener, err := New().Listen(path, fabrictest.Roomy)
	must(t, err)
	must(t, listener.Close())

	must(t, os.WriteFile(path, []byte("precious"), 0o600))
	_, err = New().Listen(path, fabrictest.Roomy)
	if kept, _ := os.ReadFile(path); err == nil || string(kept) != "precious" {
		t.Errorf("listening on a file gave %v, and left %q", err, kept)
	}
	if _, err := New().Listen(path+strings.Repeat("x", maxPathBytes), fabrictest.Roomy); err == nil || !strings.Contains(err.Error(), "shorter") {
		t.Errorf("a long path gave %v", err)
	}
}

func TestFlushDrivesTheMedium(t *testing.T) {
	const at, sizeBytes = 8192, 4096
	dialler, acceptor := connect(t)
	device := sim.New(sim.Pmem, 1<<20)
	remote, err := acceptor.Grant(fabric.Local{Bytes: device.Memory()[at:][:2*sizeBytes]}, fabric.RemoteWrite|fabric.RemotePersist,
		func(offset, length int) error {
			return errors.Join(device.WriteBack(int64(at+offset), int64(length)), device.Fence())
		})
	must(t, err)
	data := testenv.Bytes(1, 2*sizeBytes)
	must(t, dialler.Write(t.Context(), remote, dialler.Registered(data)))
	must(t, dialler.Flush(t.Context(), remote, fabric.Visible))
	must(t, dialler.Flush(t.Context(), remote.Slice(sizeBytes, sizeBytes), fabric.Persistent))

	survived := device.Crash(testenv.Rand(t)).Memory()[at:]
	if !bytes.Equal(survived[sizeBytes:2*sizeBytes], data[sizeBytes:]) {
		t.Error("the crash lost bytes that were flushed to persistence")
	}
	if bytes.Equal(survived[:sizeBytes], data[:sizeBytes]) {
		t.Error("bytes that were only visible all survived")
	}
}

func TestFailedPersistFailsTheFlush(t *testing.T) {
	dialler, acceptor := connect(t)
	remote, err := acceptor.Grant(fabric.Local{Bytes: make([]byte, 8)}, fabric.RemotePersist, func(int, int) error { return unix.EIO })
	must(t, err)
	mustBe(t, dialler.Flush(t.Context(), remote, fabric.Persistent), fabric.ErrClosed)
	mustBe(t, acceptor.AwaitEnd(), unix.EIO)
}

func TestRevokeWaitsForAFlushUnderWay(t *testing.T) {
	dialler, acceptor := connect(t)
	started, revoking := make(chan struct{}), make(chan struct{})
	var finished atomic.Bool
	remote, err := acceptor.Grant(fabric.Local{Bytes: make([]byte, 8)}, fabric.RemotePersist, func(int, int) error {
		close(started)
		<-revoking
		time.Sleep(20 * time.Millisecond)
		finished.Store(true)
		return nil
	})
	must(t, err)
	go func() { _ = dialler.Flush(t.Context(), remote, fabric.Persistent) }()
	<-started
	close(revoking)
	if acceptor.Revoke(remote.Key); !finished.Load() {
		t.Error("Revoke returned while the memory was in use")
	}
}

// Each operation rings for an acceptor that is busy, and bells share the socket
// with registrations.
func TestBellsLeaveRoomForARegistration(t *testing.T) {
	const operations = 500
	end, acceptor := connect(t)
	started, resume := make(chan struct{}), make(chan struct{})
	remote, err := acceptor.Grant(fabric.Local{Bytes: make([]byte, 8)}, fabric.RemoteWrite|fabric.RemotePersist, func(int, int) error {
		close(started)
		<-resume
		return nil
	})
	must(t, err)
	ctx, d, memory := fabrictest.Context(t), end.Conn.(*dialler), fabrictest.Memory(t, 8)
	var calls errgroup.Group
	calls.Go(func() error { return d.Flush(ctx, remote, fabric.Persistent) })
	<-started
	for range operations {
		_, err := d.post(ctx, record{kind: recordFlushVisible, remote: remote})
		must(t, err)
	}
	calls.Go(func() error {
		region, err := d.Domain().Register(ctx, memory)
		if err != nil {
			return err
		}
		return region.Deregister()
	})
	testenv.Await(t, "the registration is under way", func() bool { return len(d.shares.turn) > 0 || d.Err() != nil })
	time.Sleep(5 * time.Millisecond)
	close(resume)
	must(t, errors.Join(calls.Wait(), d.Flush(ctx, remote, fabric.Visible)))
}

func TestFaultInTheStoreEndsOnlyTheConnection(t *testing.T) {
	file, err := os.Create(filepath.Join(testenv.Dir(t), "store"))
	must(t, err)
	store, err := mapShared(int(file.Fd()), 4096) // past the end of the file
	must(t, errors.Join(err, file.Close()))
	defer func() { must(t, offheap.Unmap(store)) }()
	bad := fabric.Local{Bytes: store}

	const rights = fabric.RemoteRead | fabric.RemoteWrite
	for name, touch := range map[string]func(d, a fabrictest.End, good fabric.Local) error{
		"AcceptorReads": func(d, a fabrictest.End, good fabric.Local) error {
			return a.Read(t.Context(), bad, d.Open(good, rights))
		},
		"AcceptorWrites": func(d, a fabrictest.End, good fabric.Local) error {
			return a.Write(t.Context(), d.Open(good, rights), bad)
		},
		"DiallerReads": func(d, a fabrictest.End, good fabric.Local) error {
			return d.Read(t.Context(), good, a.Open(bad, rights))
		},
		"DiallerWrites": func(d, a fabrictest.End, _ fabric.Local) error {
			return d.WriteImmediate(t.Context(), a.Open(bad, rights), []byte("head"), fabric.Local{}, 0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			dialler, acceptor := connect(t)
			mustBe(t, touch(dialler, acceptor, dialler.Registered(make([]byte, len(store)))), fabric.ErrClosed)
			mustBe(t, acceptor.AwaitEnd(), offheap.ErrFault)
		})
	}
}

func TestThousandConnectionsShareTheirBuffers(t *testing.T) {
	n := subject.Listen(t, fabrictest.Roomy)
	message := make([]byte, fabrictest.Roomy.MessageBytes)
	for range 1000 {
		dialler, acceptor := n.Connect(fabrictest.Roomy)
		dialler.Say(message)
		acceptor.Expect(message)
	}
	if made := len(n.Listener.(*listener).buffers.made); made != 1 {
		t.Errorf("%d receive buffers were made for one message at a time", made)
	}
	if sizeBytes := segmentBytes(8 << 10); sizeBytes > 132<<10 {
		t.Errorf("a connection can touch %d bytes of shared memory", sizeBytes)
	}
}

func TestIdleEndSleepsOnce(t *testing.T) {
	n := subject.Listen(t, fabrictest.Roomy)
	dialler, acceptor := n.Connect(fabrictest.Roomy)
	received := make(chan error)
	go func() { _, err := acceptor.Receive(t.Context()); received <- err }()
	testenv.Await(t, "the receiver sleeps", func() bool { return n.Fabric.Stats().Sleeps > 0 })
	time.Sleep(50 * time.Millisecond)
	if sleeps := n.Fabric.Stats().Sleeps; sleeps != 1 {
		t.Errorf("an idle receiver woke %d times", sleeps-1)
	}
	dialler.Say(nil)
	must(t, <-received)
}

// Pauses around the length of a spin catch each end between any two states.
func TestNoWakeUpIsLost(t *testing.T) {
	dialler, acceptor := connect(t)
	go echo(t.Context(), acceptor)
	remote, source := acceptor.Open(fabric.Local{Bytes: make([]byte, 8)}, fabric.RemoteWrite), dialler.Registered(make([]byte, 8))
	random := testenv.Rand(t)
	for range testenv.Number(t, "CRFS_WAKEUPS", 2000) {
		ctx := fabrictest.Context(t) // for each round, since on a busy machine their sum has no bound
		for until := time.Now().Add(time.Duration(random.IntN(120)) * time.Microsecond); time.Now().Before(until); {
		}
		must(t, dialler.Send(ctx, nil, nil, nil))
		if random.IntN(2) == 0 {
			must(t, dialler.Write(ctx, remote, source))
		}
		m, err := dialler.Receive(ctx)
		must(t, err)
		dialler.Release(m)
	}
}

func TestMessagesAllocateNothing(t *testing.T) {
	dialler, acceptor := connect(t)
	message := make([]byte, 1000)
	allocations := testing.AllocsPerRun(100, func() {
		must(t, dialler.Send(t.Context(), message, message, nil))
		m, err := acceptor.Receive(t.Context())
		must(t, err)
		acceptor.Release(m)
	})
	if allocations != 0 {
		t.Errorf("%v allocations for a message", allocations)
	}
}
