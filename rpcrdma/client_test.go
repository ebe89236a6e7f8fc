package rpcrdma

import (
	"bytes"
	"context"
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric/shm"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/testenv"
)

// serveByHand returns a connection to a server with Linux's private data.
func serveByHand(t testing.TB) (*Conn, *peer) {
	listener, err := shm.New().Listen(filepath.Join(testenv.Dir(t), "s"), peerQueue)
	must(t, err)
	server, accepted := &peer{Memory: newMemory(t), t: t}, make(chan error)
	go func() {
		request, err := listener.Accept()
		if err == nil {
			server.conn, err = request.Accept(unhex(linuxPrivate))
		}
		accepted <- err
	}()
	conn, err := Dial(bounded(t), shm.New(), listener.Addr(), newMemory(t), new(oncrpc.Meter), DialOptions{})
	must(t, errors.Join(err, <-accepted, listener.Close()))
	t.Cleanup(func() { must(t, errors.Join(conn.Close(), server.conn.Close())) })
	return conn, server
}

func start(t testing.TB, conn *Conn, call *oncrpc.Call) <-chan error {
	done, ctx := make(chan error, 1), bounded(t)
	go func() {
		_, err := conn.Do(ctx, call)
		done <- err
	}()
	return done
}

func (p *peer) nextCall() (h header, body []byte) {
	p.t.Helper()
	message, err := p.receive()
	must(p.t, err)
	body, err = h.parse(message)
	must(p.t, err)
	return h, body
}

func (p *peer) grant(call header, credits uint32) {
	p.send(oncrpc.AppendReply((&header{xid: call.xid, version: 1, credits: credits}).append(nil), call.xid))
}

func (p *peer) expectSilence() {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), 30*time.Millisecond)
	defer cancel()
	if _, err := p.conn.Receive(ctx); !errors.Is(err, context.DeadlineExceeded) {
		p.t.Fatalf("a call came without a credit, or: %v", err)
	}
}

func TestClientKeepsToItsCredits(t *testing.T) {
	conn, server := serveByHand(t)
	var calls []<-chan error
	for range 5 {
		calls = append(calls, start(t, conn, echo.Echo(nil)))
	}
	first, _ := server.nextCall()
	server.expectSilence()
	server.grant(first, 2)
	second, _ := server.nextCall()
	third, _ := server.nextCall()
	server.expectSilence()
	server.grant(second, 1)
	server.expectSilence()
	server.grant(third, 0) // not allowed, and taken for 1
	for range 2 {
		next, _ := server.nextCall()
		server.grant(next, 1)
	}
	for _, done := range calls {
		must(t, <-done)
	}
}

func TestStockServerSeesOnlyTheStandard(t *testing.T) {
	conn, server := serveByHand(t)
	done := start(t, conn, echo.Write(0, make([]byte, 5001), echo.InPlace))
	h, body := server.nextCall()
	if h.kind != kindMessage || int(h.position) != len(body) || h.read.sizeBytes() != 5001 {
		t.Errorf("a medium write came as %+v", h)
	}
	server.grant(h, 8)
	must(t, <-done)
}

const readBytes = 5001

// startRead returns a call with a write chunk and a reply chunk, as received.
func startRead(t testing.TB, conn *Conn, server *peer) (into []byte, h header, done <-chan error) {
	call := echo.Read(0, make([]byte, readBytes), echo.InPlace)
	call.XID, call.MaxResults = 7, 8*kiB
	done = start(t, conn, call)
	h, _ = server.nextCall()
	return call.Into, h, done
}

func TestClientChecksReplies(t *testing.T) {
	conn, server := serveByHand(t)
	results := xdr.AppendWords(oncrpc.AppendReply(nil, 7), readBytes)
	filled := func(sizeBytes uint32) chunk { return chunk{{Length: sizeBytes}} }
	for name, message := range map[string][]byte{
		"ERR_CHUNK":                 frame(header{kind: kindError, code: codeChunk}),
		"ERR_VERS":                  frame(header{kind: kindError, code: codeVersion}),
		"a broken list":             unhex(brokenHeaders["a list that is cut"]),
		"a read list":               frame(header{position: 28, read: filled(readBytes)}, results),
		"a short write chunk":       frame(header{hasWrite: true, write: filled(readBytes - 1)}, results),
		"an overfull write chunk":   frame(header{hasWrite: true, write: filled(2 * readBytes)}, results),
		"an overfull reply chunk":   frame(header{kind: kindNoMessage, hasReply: true, reply: filled(1 << 20)}),
		"NOMSG and no reply chunk":  frame(header{kind: kindNoMessage}),
		"MSG and a reply chunk":     frame(header{hasReply: true, reply: filled(28)}, results),
		"a payload that is nowhere": frame(header{}, results),
		"more than was asked for":   frame(header{}, xdr.AppendWords(oncrpc.AppendReply(nil, 7), readBytes+1)),
		"differing XIDs":            frame(header{}, oncrpc.AppendReply(nil, 8)),
	} {
		_, _, done := startRead(t, conn, server)
		server.send(message)
		if err := <-done; !errors.Is(err, oncrpc.ErrBadReply) {
			t.Errorf("%s: got %v", name, err)
		}
	}

	// Linux uses both chunks, and some servers count the padding.
	into, h, done := startRead(t, conn, server)
	want, m := testenv.Bytes(1, readBytes), mover{Memory: server.Memory, conn: server.conn}
	must(t, errors.Join(m.push(t.Context(), h.write, want), m.push(t.Context(), h.reply, results)))
	server.send([]byte("stray"))
	server.send(frame(header{kind: kindNoMessage, hasWrite: true, write: filled(readBytes + 3), hasReply: true, reply: filled(28)}))
	if err := <-done; err != nil || !bytes.Equal(into, want) {
		t.Errorf("the payload changed, or %v", err)
	}
	if m.push(t.Context(), h.write, want) == nil {
		t.Error("a key outlived its call")
	}
}

func FuzzClient(f *testing.F) {
	for _, h := range headerLayouts {
		f.Add(frame(h, xdr.AppendWords(oncrpc.AppendReply(nil, 7), 16)))
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		conn, server := serveByHand(t)
		_, h, done := startRead(t, conn, server)
		server.send(message[:min(len(message), peerQueue.MessageBytes)])
		server.grant(h, 1) // in case that answered nothing
		if err := <-done; errors.Is(err, oncrpc.ErrDisconnected) {
			t.Errorf("the call hung, or took the connection with it: %v", err)
		}
	})
}
