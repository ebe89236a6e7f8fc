package link_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/rpcrdma"
)

type suite map[string]func(*testing.T, where)

func (s suite) run(t *testing.T, at where) {
	for name, test := range s {
		t.Run(name, func(t *testing.T) { test(t, at) })
	}
}

// everyTransport is what TCP, shm and verbs must all do.
var everyTransport = suite{
	"payloads of every size":               testPayloads,
	"long arguments and results":           testLongBodies,
	"credentials":                          testCredentials,
	"refusals":                             testRefusals,
	"64 concurrent writers":                testConcurrentWriters,
	"a blocked call holds up no other":     testBlockedCall,
	"calls in flight are bounded":          testCallLimit,
	"a timed-out call touches no buffer":   testTimedOutCall,
	"a closed server fails its calls":      testServerCloses,
	"the connection limit":                 testConnectionLimit,
	"a peer is refused":                    testAdmission,
	"a fault in served memory is no crash": testFaultingMemory,
	"a small staging pool":                 testSmallStaging,
}

func TestTCP(t *testing.T) { everyTransport.run(t, onTCP) }

func TestSHM(t *testing.T) {
	everyTransport.run(t, onSHM)
	everyFabric.run(t, onSHM)
}

var none rpcrdma.DialOptions

func testPayloads(t *testing.T, at where) {
	memory := mapped(t, 2*miB)
	r := newRig(t, at, setup{})
	conn, ctx := r.dial(none), bounded(t)
	sizes := []int{0, 1, 3, 4, 999, 4 * kiB, 5*kiB + 1, 8 * kiB, 32 * kiB, 32*kiB + 2, miB + 3}
	for i, size := range sizes {
		roundTrip(ctx, t, conn, 4*i, memory[i:][:size], uint64(i), echo.InPlace)
		roundTrip(ctx, t, conn, 4*i, make([]byte, size), uint64(100+i), echo.Staged)
	}
	// Each side of where a call, and then a reply, stops fitting inline.
	for size := 8*kiB - 120; size < 8*kiB-60; size += 3 {
		roundTrip(ctx, t, conn, 0, memory[:size], uint64(size), echo.InPlace)
		roundTrip(ctx, t, conn, 0, memory[:size-480], uint64(size), echo.InPlace)
	}
}

func testLongBodies(t *testing.T, at where) {
	conn := newRig(t, at, setup{}).dial(none)
	for _, size := range []int{0, 4, 980, 1000, 4 * kiB, 8*kiB - 96, 8*kiB - 92, 8*kiB - 52, 8 * kiB, 100 * kiB, oncrpc.MaxBodyBytes} {
		args := testenv.Bytes(uint64(size), size)
		if reply := do(t, conn, echo.Echo(args)); !bytes.Equal(reply.Results, args) {
			t.Errorf("%d bytes came back as %d others", size, len(reply.Results))
		}
	}
	if _, err := conn.Do(t.Context(), echo.Echo(make([]byte, oncrpc.MaxBodyBytes+4))); err == nil || conn.Err() != nil {
		t.Errorf("arguments past the limit: call %v, connection %v", err, conn.Err())
	}
}

func testCredentials(t *testing.T, at where) {
	seen := make(chan oncrpc.Auth, 1)
	conn := newRig(t, at, setup{service: echo.Service{Before: func(req *oncrpc.Request) {
		auth := req.Auth
		auth.Groups = slices.Clone(auth.Groups)
		seen <- auth
	}}}).dial(none)
	call := null()
	call.Auth = oncrpc.Auth{Sys: true, UID: 7, GID: 8}
	for group := range uint32(20) {
		call.Auth.Groups = append(call.Auth.Groups, group)
	}
	do(t, conn, call)
	if got, want := <-seen, (oncrpc.Auth{Sys: true, UID: 7, GID: 8, Groups: call.Auth.Groups[:16]}); !reflect.DeepEqual(got, want) {
		t.Errorf("the server saw %+v, want %+v", got, want)
	}
	do(t, conn, null())
	if got := <-seen; got.Sys || got.UID != 0 || len(got.Groups) > 0 {
		t.Errorf("a call without credentials inherited %+v", got)
	}
}

func testRefusals(t *testing.T, at where) {
	conn := newRig(t, at, setup{limits: oncrpc.Limits{StagingBytes: 8 * miB}}).dial(none)
	otherProgram, otherVersion := echo.Write(0, make([]byte, 64), echo.InPlace), null()
	otherProgram.Program++
	otherVersion.Version++
	for want, call := range map[oncrpc.Refusal]*oncrpc.Call{
		{Code: oncrpc.ProgramUnavailable}:               otherProgram,
		{Code: oncrpc.VersionMismatch, Low: 1, High: 1}: otherVersion,
		{Code: oncrpc.ProcedureUnavailable}:             echo.Call(99, nil),
		{Code: oncrpc.GarbageArgs}:                      echo.Write(0, make([]byte, 4*miB+1), echo.Staged),
		{Code: oncrpc.SystemError}:                      echo.Read(0, make([]byte, 4*miB+1), echo.Staged),
	} {
		if _, err := conn.Do(bounded(t), call); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
	do(t, conn, null())
}

// hammer runs writers at once on one connection, each in its own range.
func hammer(t *testing.T, c caller, memory []byte, writers, rounds int) {
	ctx, share := bounded(t), len(memory)/writers
	var running sync.WaitGroup
	for w := range writers {
		running.Go(func() {
			for round := 0; round < rounds && !t.Failed(); round++ {
				size := min(share, []int{100, 4 * kiB, 20 * kiB, share}[(w+round)%4])
				roundTrip(ctx, t, c, w*share, memory[w*share:][:size], uint64(w*rounds+round), echo.How(round%2))
			}
		})
	}
	running.Wait()
}

func testConcurrentWriters(t *testing.T, at where) {
	memory := mapped(t, 4*miB)
	r := newRig(t, at, setup{})
	hammer(t, r.dial(none), memory, 64, 4)
	if r.overruns() > 0 {
		t.Error("a receiver was overrun")
	}
}

func testSmallStaging(t *testing.T, at where) {
	const writers, each = 6, 2*miB + 4*kiB // which takes half of the pool
	memory := mapped(t, writers*each)
	r := newRig(t, at, setup{service: echo.Service{Memory: mapped(t, writers*each)}, limits: oncrpc.Limits{StagingBytes: 8 * miB, Patience: timeout}})
	conns, ctx := []caller{r.dial(none), r.dial(none), r.dial(none)}, bounded(t)
	var running sync.WaitGroup
	for w := range writers {
		running.Go(func() {
			roundTrip(ctx, t, conns[w%3], w*each, memory[w*each:][:each], uint64(w), echo.Staged)
		})
	}
	running.Wait()
	if peak := r.resources.Stats().StagingPeakBytes; peak < 4*miB || peak > 8*miB {
		t.Errorf("staging peaked at %d bytes", peak)
	}
}

func testBlockedCall(t *testing.T, at where) {
	g := newGate(t, echo.ProcEcho)
	conn := newRig(t, at, setup{service: echo.Service{Before: g.hold}}).dial(none)
	blocked := start(bounded(t), conn, echo.Echo(nil))
	g.awaitArrivals(t, 1)
	do(t, conn, null())
	g.open()
	must(t, <-blocked)
}

func testCallLimit(t *testing.T, at where) {
	g := newGate(t, echo.ProcEcho)
	conn := newRig(t, at, setup{service: echo.Service{Before: g.hold}, limits: oncrpc.Limits{CallsPerConnection: 4}}).dial(none)
	var calls []<-chan error
	for range 12 {
		calls = append(calls, start(bounded(t), conn, echo.Echo(nil)))
	}
	g.awaitArrivals(t, 4)
	time.Sleep(50 * time.Millisecond)
	if extra := len(g.arrived); extra > 0 {
		t.Errorf("%d calls were served past the limit", extra)
	}
	g.open()
	for _, done := range calls {
		must(t, <-done)
	}
}

// The server is held up until both calls have been given up and their buffers
// reused. It must then neither fill the one nor store what is in the other.
func testTimedOutCall(t *testing.T, at where) {
	const size = 256 * kiB
	memory, served := mapped(t, 2*size), mapped(t, 2*size)
	into, payload := memory[:size], memory[size:]
	copy(served, bytes.Repeat([]byte{'s'}, size))
	reads, writes := newGate(t, echo.ProcRead), newGate(t, echo.ProcWrite)
	r := newRig(t, at, setup{service: echo.Service{Memory: served, Before: func(req *oncrpc.Request) {
		reads.hold(req)
		writes.hold(req)
	}}})
	conn := r.dial(none)
	ctx, giveUp := context.WithCancel(t.Context())
	read, write := start(ctx, conn, echo.Read(0, into, echo.InPlace)), start(ctx, conn, echo.Write(size, payload, echo.InPlace))
	reads.awaitArrivals(t, 1)
	writes.awaitArrivals(t, 1)
	giveUp()
	for _, err := range []error{<-read, <-write} {
		if !errors.Is(err, context.Canceled) || !errors.Is(err, oncrpc.ErrDisconnected) {
			t.Errorf("an abandoned call gave %v", err)
		}
	}
	reused := bytes.Repeat([]byte{'r'}, 2*size)
	copy(memory, reused)
	reads.open()
	writes.open()
	must(t, r.listener.Close())
	if !bytes.Equal(memory, reused) {
		t.Error("a late reply landed in a reused buffer")
	}
	if bytes.Contains(served, []byte{'r'}) {
		t.Error("the server stored bytes from a reused buffer")
	}
}

func testServerCloses(t *testing.T, at where) {
	g, peers := newGate(t, echo.ProcEcho), make(chan oncrpc.Peer, 1)
	conn := newRig(t, at, setup{service: echo.Service{Before: g.hold, Admitting: func(p oncrpc.Peer) error {
		peers <- p
		return nil
	}}}).dial(none)
	first, second := start(bounded(t), conn, echo.Echo(nil)), start(bounded(t), conn, echo.Echo(nil))
	g.awaitArrivals(t, 2)
	(<-peers).Disconnect()
	errs := []error{<-first, <-second}
	<-conn.Done()
	for _, err := range append(errs, <-start(t.Context(), conn, null()), conn.Err()) {
		if _, isErrno := errors.AsType[syscall.Errno](err); !errors.Is(err, oncrpc.ErrDisconnected) || isErrno {
			t.Errorf("got %v, want ErrDisconnected and no errno", err)
		}
	}
}

// tryConnection returns why a new connection cannot make a call.
func (r *rig) tryConnection() error {
	conn, err := link.Dial(bounded(r.t), r.url(), r.dialOptions(none))
	if err == nil {
		_, err = conn.Do(bounded(r.t), null())
		err = errors.Join(err, conn.Close())
	}
	return err
}

func testConnectionLimit(t *testing.T, at where) {
	r := newRig(t, at, setup{limits: oncrpc.Limits{Connections: 2, Patience: 50 * time.Millisecond}})
	speaking := r.dial(none)
	do(t, speaking, null())
	silent := r.dial(none)
	eventually(t, "both are admitted", func() bool { return r.resources.Stats().Connections == 2 })
	eventually(t, "a silent connection makes way", func() bool { return r.tryConnection() == nil })
	<-silent.Done()
	eventually(t, "its successor has left", func() bool { return r.resources.Stats().Connections == 1 })
	eventually(t, "the receives are back", func() bool { return r.tryConnection() == nil })

	r = newRig(t, at, setup{limits: oncrpc.Limits{Connections: 1}})
	do(t, r.dial(none), null())
	if err := r.tryConnection(); err == nil || r.resources.Stats().Refused != 1 {
		t.Errorf("a connection past the limit gave %v", err)
	}
	do(t, speaking, null())
}

func testAdmission(t *testing.T, at where) {
	peers := make(chan oncrpc.Peer, 1)
	r := newRig(t, at, setup{service: echo.Service{Admitting: func(p oncrpc.Peer) error {
		peers <- p
		return errors.New("not on the list")
	}}})
	err, peer, scheme := r.tryConnection(), <-peers, r.url().Scheme
	if err == nil || scheme == link.SHM && !strings.Contains(err.Error(), "not on the list") {
		t.Errorf("got %v", err)
	}
	if peer.Transport != scheme || (peer.Exposer == nil) != (scheme == link.TCP) {
		t.Errorf("the peer is %+v", peer)
	}
	if scheme == link.SHM && peer.Process.UID != uint32(os.Getuid()) || scheme != link.SHM && int(peer.Local.Port()) != r.url().Port {
		t.Errorf("the peer is %+v", peer)
	}
}

func testFaultingMemory(t *testing.T, at where) {
	file, err := os.Create(filepath.Join(testenv.Dir(t), "empty"))
	must(t, err)
	closeAtEnd(t, file.Close)
	pastTheEnd, err := unix.Mmap(int(file.Fd()), 0, miB, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err)
	closeAtEnd(t, func() error { return unix.Munmap(pastTheEnd) })
	closeAtEnd(t, offheap.Adopt(pastTheEnd).Close)
	r := newRig(t, at, setup{service: echo.Service{Memory: pastTheEnd}})
	for _, size := range []int{100, 20 * kiB, 100 * kiB} {
		buffer := make([]byte, size)
		for _, call := range []*oncrpc.Call{echo.Write(0, buffer, echo.InPlace), echo.Read(0, buffer, echo.InPlace)} {
			if _, err := r.dial(none).Do(bounded(t), call); err == nil {
				t.Errorf("procedure %d moved %d bytes of memory that is not there", call.Number, size)
			}
		}
	}
	must(t, r.tryConnection())
}
