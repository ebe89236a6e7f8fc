package oncrpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/testenv"
)

const (
	miB     = 1 << 20
	timeout = time.Minute
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type server struct {
	address   string
	resources *oncrpc.Resources
}

func serve(t testing.TB, service *echo.Service, limits oncrpc.Limits) server {
	service.Memory = make([]byte, 2*miB)
	resources, err := oncrpc.NewResources(limits)
	must(t, err)
	listener, err := oncrpc.ListenTCP("127.0.0.1:0", service, resources, slog.New(slog.DiscardHandler))
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(listener.Close(), resources.Close())) })
	return server{listener.Addr().String(), resources}
}

func dial(t testing.TB, address string, options oncrpc.TCPOptions) oncrpc.Conn {
	conn, err := oncrpc.DialTCP(t.Context(), address, options)
	must(t, err)
	t.Cleanup(func() { must(t, conn.Close()) })
	return conn
}

func do(t testing.TB, conn oncrpc.Conn, call *oncrpc.Call) (oncrpc.Reply, error) {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	return conn.Do(ctx, call)
}

// raw returns a socket to send hand-made bytes on.
func (s server) raw(t testing.TB) *net.TCPConn {
	socket, err := net.Dial("tcp", s.address)
	must(t, err)
	must(t, socket.SetDeadline(time.Now().Add(timeout)))
	t.Cleanup(func() { _ = socket.Close() })
	return socket.(*net.TCPConn)
}

func send(t testing.TB, socket net.Conn, stream []byte) {
	t.Helper()
	_, err := socket.Write(stream)
	must(t, err)
}

func message(call *oncrpc.Call) []byte {
	return slices.Concat(oncrpc.AppendCall(nil, call), call.Args, call.Payload, oncrpc.Padding(len(call.Payload)))
}

func record(message []byte, fragmentBytes int) (stream []byte) {
	for ; len(message) > fragmentBytes; message = message[fragmentBytes:] {
		stream = append(binary.BigEndian.AppendUint32(stream, uint32(fragmentBytes)), message[:fragmentBytes]...)
	}
	return append(binary.BigEndian.AppendUint32(stream, 1<<31|uint32(len(message))), message...)
}

// receive reads a record of one fragment.
func receive(socket io.Reader) ([]byte, error) {
	var mark [4]byte
	if _, err := io.ReadFull(socket, mark[:]); err != nil {
		return nil, err
	}
	message := make([]byte, binary.BigEndian.Uint32(mark[:])&^(1<<31))
	_, err := io.ReadFull(socket, message)
	return message, err
}

func outcome(t testing.TB, socket net.Conn) error {
	t.Helper()
	reply, err := receive(socket)
	must(t, err)
	_, _, err = oncrpc.ParseReply(reply)
	return err
}

func TestFragmentedCalls(t *testing.T) {
	s := serve(t, &echo.Service{}, oncrpc.Limits{})
	socket, conn := s.raw(t), dial(t, s.address, oncrpc.TCPOptions{})
	for _, fragmentBytes := range []int{1, 7, 1024, 9000} {
		want, got := testenv.Bytes(uint64(fragmentBytes), 20001), make([]byte, 20001)
		send(t, socket, record(message(echo.Write(0, want, echo.Staged)), fragmentBytes))
		must(t, outcome(t, socket))
		if _, err := do(t, conn, echo.Read(0, got, echo.InPlace)); err != nil || !bytes.Equal(got, want) {
			t.Errorf("fragments of %d bytes: the payload changed, or %v", fragmentBytes, err)
		}
	}
}

func TestLargePayloadIsAligned(t *testing.T) {
	payloads := make(chan []byte, 1)
	s := serve(t, &echo.Service{Before: func(req *oncrpc.Request) {
		payload, _ := req.Payload()
		payloads <- payload
	}}, oncrpc.Limits{})
	_, err := do(t, dial(t, s.address, oncrpc.TCPOptions{}), echo.Write(0, make([]byte, 4097), echo.Staged))
	if payload := <-payloads; err != nil || offheap.Address(payload)%4096 != 0 || cap(payload) < 8192 {
		t.Errorf("a payload at %#x with capacity %d, error %v", offheap.Address(payload), cap(payload), err)
	}
}

func TestBadCallsAreRefusedAndTheStreamGoesOn(t *testing.T) {
	socket := serve(t, &echo.Service{}, oncrpc.Limits{}).raw(t)
	write := message(echo.Write(0, make([]byte, 9000), echo.Staged))
	for name, stream := range map[string][]byte{
		"a short payload":            record(write[:len(write)-4], miB),
		"a short payload, in pieces": record(write[:len(write)-4], 100),
		"long arguments":             record(message(echo.Echo(make([]byte, oncrpc.MaxBodyBytes+4))), 2*miB),
		"long arguments, in pieces":  record(message(echo.Echo(make([]byte, 2*oncrpc.MaxBodyBytes))), 5000),
	} {
		send(t, socket, stream)
		if err := outcome(t, socket); !errors.Is(err, oncrpc.Refusal{Code: oncrpc.GarbageArgs}) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	send(t, socket, record(write, miB))
	must(t, outcome(t, socket))
}

func TestAnotherProtocolIsDropped(t *testing.T) {
	socket := serve(t, &echo.Service{}, oncrpc.Limits{}).raw(t)
	send(t, socket, []byte("GET / HTTP/1.1\r\n\r\n"))
	if _, err := receive(socket); !errors.Is(err, io.EOF) {
		t.Errorf("got %v", err)
	}
}

func TestSlowPeersStarveNobody(t *testing.T) {
	write := record(message(echo.Write(0, make([]byte, 4*miB), echo.Staged)), 8*miB)
	read := record(message(echo.Read(miB, make([]byte, miB), echo.Staged)), miB)
	for name, stream := range map[string][]byte{"half a record": write[:2000], "unread replies": bytes.Repeat(read, 60)} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, &echo.Service{}, oncrpc.Limits{StagingBytes: 8 * miB, Patience: 300 * time.Millisecond})
			send(t, s.raw(t), stream)
			send(t, s.raw(t), stream)
			for s.resources.Stats().StagingUsedBytes < 8*miB {
				time.Sleep(time.Millisecond)
			}
			// Small enough to arrive at once, so that this peer is never slow.
			conn := dial(t, s.address, oncrpc.TCPOptions{})
			for deadline := time.Now().Add(timeout); s.resources.Stats().Evicted == 0; {
				if _, err := do(t, conn, echo.Write(0, make([]byte, 4096), echo.Staged)); err != nil || time.Now().After(deadline) {
					t.Fatalf("no slow peer was dropped; the last call gave %v", err)
				}
			}
		})
	}
}

// serveInMemory serves over pipes, since sockets would stop synctest's clock.
func serveInMemory(t *testing.T, limits oncrpc.Limits) (_ *oncrpc.Resources, connect func() net.Conn) {
	resources, err := oncrpc.NewResources(limits)
	must(t, err)
	service := &echo.Service{Memory: make([]byte, 2*miB)}
	var serving sync.WaitGroup
	t.Cleanup(func() {
		serving.Wait()
		must(t, resources.Close())
	})
	return resources, func() net.Conn {
		near, far := net.Pipe()
		serving.Go(func() { oncrpc.ServeSocket(t.Context(), far, service, resources) })
		return near
	}
}

// When many peers share a slow network, dropping each in turn would let none finish.
func TestAPeerThatKeepsMovingIsNotDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pieceBytes, pause = 256 << 10, 50 * time.Millisecond
		resources, connect := serveInMemory(t, oncrpc.Limits{StagingBytes: 8 * miB, Patience: 10 * pause})
		write := record(message(echo.Write(0, make([]byte, 4*miB), echo.Staged)), 8*miB)
		slow, waiting := []net.Conn{connect(), connect()}, connect()
		for _, socket := range slow {
			go func() { _, _ = io.Copy(io.Discard, socket) }() // a pipe has no room for the reply
		}
		for i, piece := range slices.Collect(slices.Chunk(write, pieceBytes)) {
			for _, socket := range slow {
				send(t, socket, piece)
			}
			if i == 0 {
				synctest.Wait()
				send(t, waiting, record(message(echo.Write(0, make([]byte, 4096), echo.Staged)), miB))
			}
			time.Sleep(pause)
		}
		must(t, outcome(t, waiting))
		if use := resources.Stats(); use.Evicted > 0 || use.StagingWaits == 0 {
			t.Errorf("the server counted %+v", use)
		}
	})
}

func TestUnfinishedRecordTimesOut(t *testing.T) {
	socket := serve(t, &echo.Service{}, oncrpc.Limits{TransferTimeout: 20 * time.Millisecond}).raw(t)
	send(t, socket, record(message(echo.Echo(nil)), miB)[:20])
	if _, err := receive(socket); !errors.Is(err, io.EOF) {
		t.Errorf("got %v", err)
	}
}

func TestPrivilegedPort(t *testing.T) {
	testenv.Root(t)
	ports := make(chan uint16, 1)
	s := serve(t, &echo.Service{Admitting: func(peer oncrpc.Peer) error {
		ports <- peer.Addr.Port()
		return nil
	}}, oncrpc.Limits{})
	for _, privileged := range []bool{true, false} {
		dial(t, s.address, oncrpc.TCPOptions{PrivilegedPort: privileged})
		if port := <-ports; (port < 1024) != privileged {
			t.Errorf("asked for privilege: %t; dialled from port %d", privileged, port)
		}
	}
}

// answering returns a connection to a server that answers one call with stream.
func answering(t testing.TB, stream []byte) oncrpc.Conn {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	conn := dial(t, listener.Addr().String(), oncrpc.TCPOptions{})
	socket, err := listener.Accept()
	must(t, errors.Join(err, listener.Close()))
	go func() {
		if _, err := receive(socket); err == nil {
			_, _ = socket.Write(stream) // the client may have hung up
		}
		_ = socket.Close()
	}()
	return conn
}

func readReply(xid uint32, claimedBytes int, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32(oncrpc.AppendReply(nil, xid), uint32(claimedBytes)), payload...)
}

func TestClientChecksReplies(t *testing.T) {
	payload := testenv.Bytes(1, 3000)
	for name, c := range map[string]struct {
		stream []byte
		want   error
	}{
		"in fragments":    {record(readReply(1, 3000, payload), 11), nil},
		"after a stray":   {append(record(readReply(2, 3000, make([]byte, 3000)), 500), record(readReply(1, 3000, payload), miB)...), nil},
		"more than asked": {record(readReply(1, 3004, append(payload, 1, 2, 3, 4)), miB), oncrpc.ErrBadReply},
		"less than said":  {record(readReply(1, 3000, payload[:2996]), miB), oncrpc.ErrBadReply},
		"cut off":         {record(readReply(1, 3000, payload), miB)[:2000], oncrpc.ErrDisconnected},
		"not a reply":     {record(message(echo.Echo(nil)), miB), oncrpc.ErrDisconnected},
	} {
		call := echo.Read(0, make([]byte, 3000), echo.InPlace)
		call.XID = 1
		if _, err := do(t, answering(t, c.stream), call); !errors.Is(err, c.want) || err == nil && !bytes.Equal(call.Into, payload) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func FuzzClientStream(f *testing.F) {
	f.Add(record(readReply(1, 8, make([]byte, 8)), 5))
	f.Add(record(readReply(1, 1<<31, nil), 100))
	f.Fuzz(func(t *testing.T, stream []byte) {
		memory := make([]byte, 32)
		call := echo.Read(0, memory[:16], echo.InPlace)
		call.XID = 1
		reply, err := do(t, answering(t, stream), call)
		if errors.Is(err, context.DeadlineExceeded) || reply.PayloadBytes > 16 || !bytes.Equal(memory[16:], make([]byte, 16)) {
			t.Errorf("got %+v and %v, and memory is %x", reply, err, memory)
		}
	})
}

// Whatever arrives, the server sends only replies and then holds nothing.
func FuzzServerStream(f *testing.F) {
	f.Add(record(message(echo.Write(0, make([]byte, 5000), echo.InPlace)), 600))
	f.Add(record(message(echo.Read(0, make([]byte, 5000), echo.Staged)), 600))
	f.Add(record(message(echo.Call(echo.ProcWrite, []byte("\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff\xff\xff"))), 600))
	s := serve(f, &echo.Service{}, oncrpc.Limits{CallsPerConnection: 1})
	f.Fuzz(func(t *testing.T, stream []byte) {
		socket := s.raw(t)
		go func() {
			_, _ = socket.Write(stream) // the server may have hung up
			_ = socket.CloseWrite()
		}()
		for reply, err := receive(socket); err == nil; reply, err = receive(socket) {
			if _, _, err := oncrpc.ParseReply(reply); errors.Is(err, oncrpc.ErrMalformed) {
				t.Error(err)
			}
		}
		for deadline := time.Now().Add(timeout); s.resources.Stats().Connections > 0 && time.Now().Before(deadline); {
			time.Sleep(50 * time.Microsecond)
		}
		if stats := s.resources.Stats(); stats.Connections > 0 || stats.StagingUsedBytes > 0 {
			t.Errorf("got %+v", stats)
		}
	})
}

func TestBadLimits(t *testing.T) {
	for _, limits := range []oncrpc.Limits{{Connections: -1}, {StagingBytes: miB}, {Patience: -1}} {
		if _, err := oncrpc.NewResources(limits); err == nil {
			t.Errorf("%+v was accepted", limits)
		}
	}
}
