package shm

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/fabrictest"
	"github.com/crfs/crfs/internal/testenv"
)

// These tests play a dialler that has gone wrong, through its own internals.
func insides(end fabrictest.End) *dialler { return end.Conn.(*dialler) }

func TestDamagedRing(t *testing.T) {
	for name, c := range map[string]struct {
		record record
		tail   uint64
	}{
		"TailFarAhead":     {record{kind: recordMessage}, 1 << 40},
		"TailBehindHead":   {record{kind: recordMessage}, math.MaxUint64},
		"TailInsideRecord": {record{kind: recordMessage, inlineBytes: 1000}, 64},
		"MessageTooLong":   {record{kind: recordMessage, inlineBytes: 8000}, 8192},
		"UnknownKind":      {record{kind: 99}, 64},
		"NoticeToAcceptor": {record{kind: recordNotice}, 64},
		"HeadPastWrite":    {record{kind: recordWrite, inlineBytes: 8, remote: fabric.Remote{Length: 4}}, 64},
	} {
		t.Run(name, func(t *testing.T) {
			dialler, acceptor := connect(t)
			d := insides(dialler)
			*d.out.recordAt(0) = c.record
			d.out.tail.Store(c.tail)
			_, err := acceptor.Receive(fabrictest.Context(t))
			mustBe(t, err, errProtocol)
		})
	}
}

func TestDamagedGrant(t *testing.T) {
	for name, damage := range map[string]func(*grantSlot, *fabric.Remote){
		"UnknownShare":  func(s *grantSlot, _ *fabric.Remote) { s.share.Add(1) },
		"PastTheMemfd":  func(s *grantSlot, r *fabric.Remote) { s.length.Add(4096); r.Addr += 4096 },
		"OffsetWraps":   func(s *grantSlot, r *fabric.Remote) { r.Addr = math.MaxUint64 - 7; s.offset.Store(r.Addr) },
		"AddressWraps":  func(_ *grantSlot, r *fabric.Remote) { r.Addr = math.MaxUint64 - 7 },
		"NeverGranted":  func(_ *grantSlot, r *fabric.Remote) { r.Key++ },
		"RightsCleared": func(s *grantSlot, _ *fabric.Remote) { s.rights.Store(0) },
	} {
		t.Run(name, func(t *testing.T) {
			dialler, acceptor := connect(t)
			remote := dialler.Open(dialler.Registered(make([]byte, 4096)), fabric.RemoteWrite)
			damage(insides(dialler).segment.slotOf(remote.Key), &remote)
			mustBe(t, acceptor.Write(t.Context(), remote, fabric.Local{Bytes: make([]byte, 16)}), fabric.ErrAccess)
		})
	}
}

// Whatever a ring holds, the acceptor writes nowhere but in its grants.
func TestRandomRecordsStayInsideGrants(t *testing.T) {
	random := testenv.Rand(t)
	n := subject.Listen(t, fabrictest.Roomy)
	for range 200 {
		dialler, acceptor := n.Connect(fabrictest.Roomy)
		memory := make([]byte, 300)
		remote := acceptor.Open(fabric.Local{Bytes: memory[100:200]}, fabric.RemoteRead|fabric.RemoteWrite)
		local := dialler.Open(dialler.Registered(testenv.Bytes(1, 100)), fabric.RemoteRead|fabric.RemoteWrite)
		near := func(r fabric.Remote) fabric.Remote { return r.Slice(random.IntN(70)-5, random.IntN(70)) }
		for err := error(nil); err == nil; {
			r := record{kind: recordRead + recordKind(random.IntN(5)), remote: near(remote), local: near(local)}
			err = insides(dialler).operate(t.Context(), r, testenv.Bytes(2, random.IntN(8)))
		}
		must(t, acceptor.Close())
		if [100]byte(memory[:100]) != [100]byte{} || [100]byte(memory[200:]) != [100]byte{} {
			t.Fatal("an operation wrote outside its grant")
		}
	}
}

func memfd(t *testing.T, sizeBytes int64, seals int) int {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	must(t, err)
	t.Cleanup(func() { closeFile(fd) })
	must(t, unix.Ftruncate(fd, sizeBytes))
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	must(t, err)
	return fd
}

func TestOnlySealedMemoryWithinLimitsIsMapped(t *testing.T) {
	dialler, acceptor := connect(t)
	d := insides(dialler)
	offer := func(what string, id uint32, fd int, want shareResult) {
		t.Helper()
		must(t, d.socket.send(control{kind: controlShare, value: id}, fd))
		if got := <-d.shares.results; got != want {
			t.Errorf("%s: result %d, want %d", what, got, want)
		}
	}
	file, err := os.Create(filepath.Join(testenv.TmpfsDir(t), "file"))
	must(t, err)
	defer func() { must(t, file.Close()) }()
	must(t, file.Truncate(4096))
	sealed := memfd(t, 4096, unix.F_SEAL_SHRINK)

	offer("no descriptor", 0, noFile, shareUnusable)
	offer("a file", 0, int(file.Fd()), shareUnusable)
	offer("shrinkable", 0, memfd(t, 4096, unix.F_SEAL_GROW), shareUnusable)
	offer("read-only", 0, memfd(t, 4096, unix.F_SEAL_SHRINK|unix.F_SEAL_WRITE), shareUnusable)
	offer("empty", 0, memfd(t, 0, unix.F_SEAL_SHRINK), shareUnusable)
	offer("huge", 0, memfd(t, maxShareBytesPerConn+1, unix.F_SEAL_SHRINK), shareOverLimit)
	for id := range uint32(maxSharesPerConn) {
		offer("sealed", id, sealed, shareMapped)
	}
	offer("an id in use", 0, sealed, shareUnusable)
	offer("one too many", maxSharesPerConn, sealed, shareOverLimit)

	must(t, acceptor.Close())
	if shares, sizeBytes := mapped.shares.Load(), mapped.bytes.Load(); shares != 0 || sizeBytes != 0 {
		t.Errorf("%d memfds of %d bytes stay mapped", shares, sizeBytes)
	}
}

// A pipe reads as ended once every copy of its other end is closed.
func TestUnwantedDescriptorsAreClosed(t *testing.T) {
	for name, packet := range map[string][]byte{"Empty": nil, "Garbage": {1, 2, 3}, "Bell": bellPacket} {
		t.Run(name, func(t *testing.T) {
			dialler, _ := connect(t)
			reader, writer, err := os.Pipe()
			must(t, err)
			rights := unix.UnixRights(int(writer.Fd()), int(writer.Fd()))
			message := unix.Msghdr{Control: &rights[0], Iov: &unix.Iovec{Base: unsafe.SliceData(packet)}, Iovlen: 1}
			message.SetControllen(len(rights))
			message.Iov.SetLen(len(packet))
			// Sendmsg would add a byte to an empty packet.
			if _, _, errno := unix.Syscall(unix.SYS_SENDMSG, uintptr(insides(dialler).socket.fd), uintptr(unsafe.Pointer(&message)), 0); errno != 0 {
				t.Fatal(errno)
			}
			must(t, errors.Join(writer.Close(), reader.SetReadDeadline(time.Now().Add(time.Minute))))
			_, err = reader.Read(make([]byte, 1))
			mustBe(t, errors.Join(err, reader.Close()), io.EOF)
		})
	}
}

func TestGrantsAreBounded(t *testing.T) {
	dialler, acceptor := connect(t)
	for _, end := range []fabrictest.End{dialler, acceptor} {
		memory := end.Registered(make([]byte, 8))
		var last fabric.Remote
		for range grantSlots {
			last = end.Open(memory, fabric.RemoteRead)
		}
		_, err := end.Grant(memory, fabric.RemoteRead, nil)
		mustBe(t, err, fabric.ErrLimit)
		end.Revoke(last.Key)
		end.Open(memory, fabric.RemoteRead)
	}
}

func TestStrangersDoNotHoldUpTheListener(t *testing.T) {
	n := subject.Listen(t, fabrictest.Roomy)
	silent, err := net.Dial(network, n.Addr())
	must(t, err)
	babbler, err := net.Dial(network, n.Addr())
	must(t, err)
	_, err = babbler.Write([]byte("GET / HTTP/1.1\r\n\r\n"))
	must(t, err)
	dialler, acceptor := n.Connect(fabrictest.Roomy)
	dialler.Say([]byte("served"))
	acceptor.Expect([]byte("served"))
	must(t, errors.Join(n.Close(), silent.Close(), babbler.Close()))
}

func TestPeerThatStopsConsumingBlocksOnlyUntilTheDeadline(t *testing.T) {
	dialler, acceptor := connect(t)
	insides(dialler).consumeMu.Lock()
	defer insides(dialler).consumeMu.Unlock()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	var err error
	for err == nil {
		err = acceptor.Send(ctx, make([]byte, 4096), nil, nil)
	}
	mustBe(t, err, context.DeadlineExceeded)
	must(t, acceptor.Close())
}

// The acceptor dies in the middle of a copy, leaving itself counted as a writer.
func TestRevokeOutlivesAWriterThatDied(t *testing.T) {
	dialler, acceptor := connect(t)
	remote := dialler.Open(dialler.Registered(make([]byte, 8)), fabric.RemoteWrite)
	insides(dialler).segment.slotOf(remote.Key).state.Add(1)
	revoked := make(chan struct{})
	go func() { dialler.Revoke(remote.Key); close(revoked) }()
	select {
	case <-revoked:
		t.Fatal("Revoke did not wait for the writer")
	case <-time.After(20 * time.Millisecond):
	}
	must(t, acceptor.Close())
	<-revoked
}
