package rpcrdma

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/crfs/crfs/bufpool"
	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/shm"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/pincache"
)

const timeout = time.Minute

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return ctx
}

func newMemory(t testing.TB) Memory {
	bounce, err := bufpool.New(4<<20, 1<<20)
	must(t, err)
	pins := pincache.New(pincache.Options{})
	t.Cleanup(func() { must(t, errors.Join(pins.Close(), bounce.Close())) })
	return Memory{Pins: pins, Bounce: bounce}
}

func listen(t testing.TB, service *echo.Service) *Listener {
	service.Memory = make([]byte, 1<<20)
	resources, err := oncrpc.NewResources(oncrpc.Limits{})
	must(t, err)
	l, err := Listen(shm.New(), filepath.Join(testenv.Dir(t), "s"), service, newMemory(t), resources, ListenOptions{Logger: slog.New(slog.DiscardHandler)})
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(l.Close(), resources.Close())) })
	return l
}

// peer is another implementation's end of a connection, worked by hand.
type peer struct {
	Memory
	t    testing.TB
	conn fabric.Conn
}

var peerQueue = fabric.Queue{MessageBytes: 4 * kiB, Receives: 8}

func dialByHand(t testing.TB, l *Listener, private string) *peer {
	memory := newMemory(t)
	conn, err := shm.New().Dial(bounded(t), l.Addr(), unhex(private), peerQueue)
	must(t, err)
	t.Cleanup(func() { must(t, conn.Close()) })
	return &peer{Memory: memory, t: t, conn: conn}
}

// open returns memory, and a chunk that divides it as sizes say.
func (p *peer) open(sizes ...int) (memory []byte, c chunk) {
	total := 0
	for _, size := range sizes {
		total += size
	}
	memory = p.Bounce.TryGet(total)
	windows, rest := make([]pincache.Window, len(sizes)), memory
	for i, size := range sizes {
		windows[i], rest = pincache.Window{Memory: rest[:size], Rights: fabric.RemoteRead | fabric.RemoteWrite}, rest[size:]
	}
	must(p.t, p.Pins.Grant(bounded(p.t), p.conn, windows))
	p.t.Cleanup(func() {
		p.Pins.Revoke(p.conn, windows)
		p.Bounce.Put(memory)
	})
	for _, window := range windows {
		c = append(c, window.Remote)
	}
	return memory, c
}

func (p *peer) send(message []byte) { must(p.t, p.conn.Send(bounded(p.t), message, nil, nil)) }

func (p *peer) receive() ([]byte, error) {
	message, err := p.conn.Receive(bounded(p.t))
	if err != nil {
		return nil, err
	}
	defer p.conn.Release(message)
	return bytes.Clone(message.Bytes), nil
}

func (p *peer) ask(message []byte) (h header, body []byte) {
	p.t.Helper()
	p.send(message)
	reply, err := p.receive()
	must(p.t, err)
	body, err = h.parse(reply)
	must(p.t, err)
	return h, body
}

// rpcMessage is a call up to its payload, with the XID that frame gives.
func rpcMessage(call *oncrpc.Call) []byte {
	call.XID = 7
	return append(oncrpc.AppendCall(nil, call), call.Args...)
}

func frame(h header, parts ...[]byte) []byte {
	h.xid, h.version, h.credits = 7, protocolVersion, 128
	return append(h.append(nil), slices.Concat(parts...)...)
}

func lengths(c chunk) (sizes []int) {
	for _, segment := range c {
		sizes = append(sizes, int(segment.Length))
	}
	return sizes
}

func TestLinuxStyleClient(t *testing.T) {
	p := dialByHand(t, listen(t, &echo.Service{}), linuxPrivate)
	if got := p.conn.Private(); !bytes.Equal(got, unhex("f6ab0e18 01000707")) {
		t.Errorf("a stock client was sent the private data %x", got)
	}
	want := testenv.Bytes(1, 10001)
	write := rpcMessage(echo.Write(0, want, echo.InPlace))
	for _, lastBytes := range []int{1001, 1004} { // without padding, and with
		memory, read := p.open(4000, 5000, lastBytes)
		copy(memory, want)
		if h, _ := p.ask(frame(header{position: uint32(len(write)), read: read}, write)); h.kind != kindMessage || h.credits != 64 || len(h.read) > 0 {
			t.Errorf("a WRITE got %+v", h)
		}
	}

	memory, into := p.open(4096, 5905, 4) // the last is for padding
	h, body := p.ask(frame(header{hasWrite: true, write: into}, rpcMessage(echo.Read(0, want, echo.InPlace))))
	if !slices.Equal(lengths(h.write), []int{4096, 5905, 0}) || !bytes.Equal(memory[:10001], want) || len(body) != oncrpc.ReplyHeaderBytes+4 {
		t.Errorf("a READ got %+v and %x", h, body)
	}
	h, _ = p.ask(frame(header{hasWrite: true, write: into}, rpcMessage(echo.Call(99, nil))))
	if !slices.Equal(lengths(h.write), []int{0, 0, 0}) {
		t.Errorf("a refusal got %+v", h)
	}
	h, body = p.ask(frame(header{hasWrite: true}, rpcMessage(echo.Read(0, want[:5], echo.InPlace))))
	if !h.hasWrite || !bytes.HasSuffix(body, append(want[:5:5], 0, 0, 0)) {
		t.Errorf("a READ with an empty write chunk got %+v and %x", h, body)
	}
}

func TestLongMessagesInSegments(t *testing.T) {
	p := dialByHand(t, listen(t, &echo.Service{}), "") // so 1 KiB each way
	args := testenv.Bytes(1, 1000)
	call := rpcMessage(echo.Echo(args))
	memory, whole := p.open(500, len(call)-500)
	copy(memory, call)
	memory, reply := p.open(600, 600, 600)
	h, _ := p.ask(frame(header{kind: kindNoMessage, whole: whole, hasReply: true, reply: reply}))
	if h.kind != kindNoMessage || !slices.Equal(lengths(h.reply), []int{600, 424, 0}) || !bytes.Equal(memory[24:1024], args) {
		t.Errorf("a long reply is %+v", h)
	}
	h, _ = p.ask(frame(header{hasReply: true, reply: reply}, rpcMessage(echo.Echo(nil))))
	if h.kind != kindMessage || !slices.Equal(lengths(h.reply), []int{0, 0, 0}) {
		t.Errorf("a reply that fits inline is %+v", h)
	}
	h, _ = p.ask(frame(header{hasReply: true, reply: reply}, rpcMessage(echo.Read(0, make([]byte, 1001), echo.InPlace))))
	if h.reply.sizeBytes() != 24+4+1004 {
		t.Errorf("a payload in a long reply gave %+v", h)
	}
}

func TestServerAnswersBadMessages(t *testing.T) {
	p := dialByHand(t, listen(t, &echo.Service{}), linuxPrivate)
	_, small := p.open(16)
	null, write := rpcMessage(echo.Echo(nil)), rpcMessage(echo.Write(0, make([]byte, 16), echo.InPlace))
	read, end := rpcMessage(echo.Read(0, make([]byte, 5000), echo.InPlace)), uint32(len(write))
	messages := map[string][]byte{
		"NOMSG without a chunk":       frame(header{kind: kindNoMessage}),
		"MSG with a long call":        frame(header{whole: small}, null),
		"a long call past the limit":  frame(header{kind: kindNoMessage, whole: chunk{{Length: 1 << 31}}}),
		"differing XIDs":              frame(header{}, []byte{0, 0, 0, 8}, null[4:]),
		"an ineligible item":          frame(header{position: uint32(len(null)), read: small}, null),
		"a chunk at the wrong place":  frame(header{position: end - 4, read: small}, write),
		"a chunk of the wrong length": frame(header{position: end, read: slices.Repeat(small, 2)}, write),
		"a small write chunk":         frame(header{hasWrite: true, write: small}, read),
		"a small reply chunk":         frame(header{hasReply: true, reply: small}, read),
		"no room for the reply":       frame(header{}, read),
		"CONTROL from a stock peer":   frame(header{kind: kindControl, code: requestFast}),
	}
	for name, layout := range brokenHeaders {
		messages[name] = unhex(layout)
	}
	for name, message := range messages {
		p.send(message)
		if got, err := p.receive(); err != nil || !isError(got, "00000007 00000001", "00000002") {
			t.Errorf("%s: got %x, %v", name, got, err)
		}
	}
	p.send(unhex("00000007 00000002 00000001" + no + no + no + no))
	if got, err := p.receive(); err != nil || !isError(got, "00000007 00000002", "00000001 00000001 00000001") {
		t.Errorf("version 2: got %x, %v", got, err)
	}
	// None of these is answered, so the next message is the last call's reply.
	p.send(make([]byte, 27))
	p.send(frame(header{kind: kindDone}))
	p.send(frame(header{kind: kindError, code: codeVersion}))
	if _, body := p.ask(frame(header{}, write)); !bytes.Equal(body, oncrpc.AppendRefusal(nil, 7, oncrpc.Refusal{Code: oncrpc.GarbageArgs})) {
		t.Errorf("a WRITE without its payload got %x", body)
	}
}

// isError reports whether a message is exactly an ERROR, with any grant.
func isError(message []byte, xidAndVersion, body string) bool {
	return bytes.HasPrefix(message, unhex(xidAndVersion)) && bytes.Equal(message[12:], unhex("00000004"+body))
}

func (p *peer) expectDisconnection(after string) {
	p.t.Helper()
	for {
		if _, err := p.receive(); errors.Is(err, fabric.ErrClosed) {
			return
		} else if err != nil {
			p.t.Fatalf("after %s: %v", after, err)
		}
	}
}

const crfsPrivate = "f6ab0e18 01000303 63726673 0101"

func TestServerDropsPeersThatBreakTheRules(t *testing.T) {
	l := listen(t, &echo.Service{Before: func(req *oncrpc.Request) {
		if req.Number == echo.ProcEcho {
			<-t.Context().Done()
		}
	}})
	blocked := frame(header{}, rpcMessage(echo.Echo(nil)))
	p := dialByHand(t, l, linuxPrivate)
	p.send(blocked)
	p.send(blocked)
	p.expectDisconnection("a second call before the first reply")

	p = dialByHand(t, l, linuxPrivate)
	write := rpcMessage(echo.Write(0, make([]byte, 16), echo.InPlace))
	p.send(frame(header{position: uint32(len(write)), read: oneSegment}, write))
	p.expectDisconnection("a key that was never granted")

	p = dialByHand(t, l, crfsPrivate)
	p.ask(frame(header{kind: kindControl, code: requestFast}))
	p.send(blocked)
	p.send(frame(header{kind: kindControl, code: requestRest}))
	p.expectDisconnection("resting with a call in flight")

	for _, immediate := range []uint32{fastImmediate(maxFastPerConn, 0), fastImmediate(0, len(blocked)+4)} {
		p = dialByHand(t, l, crfsPrivate)
		lent, _ := p.ask(frame(header{kind: kindControl, code: requestFast}))
		_ = p.conn.WriteImmediate(bounded(t), lent.fast[0], blocked, fabric.Local{}, immediate) // it may already see the end
		p.expectDisconnection("a wrong immediate")
	}
}

func TestFastBufferIsRevokedAndBlankedAtRest(t *testing.T) {
	l := listen(t, &echo.Service{})
	p := dialByHand(t, l, crfsPrivate)
	lent, _ := p.ask(frame(header{kind: kindControl, code: requestFast}))
	call := frame(header{}, rpcMessage(echo.Write(0, []byte("secret"), echo.InPlace)))
	must(t, p.conn.WriteImmediate(bounded(t), lent.fast[0], append(call, "secret"...), fabric.Local{}, fastImmediate(0, len(call))))
	_, err := p.receive()
	must(t, err)
	if h, _ := p.ask(frame(header{kind: kindControl, code: requestRest})); h.credits != 1 {
		t.Errorf("a resting client has %d credits", h.credits)
	}
	_ = p.conn.WriteImmediate(bounded(t), lent.fast[0], []byte("secret"), fabric.Local{}, 0) // it may already see the end
	p.expectDisconnection("a write to a buffer that was given back")
	if l.Stats().FastBuffersLent > 0 || bytes.Contains(l.fast.arena.Bytes()[:maxFastPerConn*fastBufferBytes], []byte("secret")) {
		t.Error("a client's bytes stayed in the pool")
	}
}

// Whatever arrives, the server goes on serving or hangs up, and never hangs.
func FuzzServer(f *testing.F) {
	for _, layout := range brokenHeaders {
		f.Add(unhex(layout))
	}
	for _, h := range headerLayouts {
		f.Add(frame(h, rpcMessage(echo.Write(0, make([]byte, 32), echo.Staged))))
		f.Add(frame(h, rpcMessage(echo.Read(0, make([]byte, 16), echo.Staged))))
	}
	l := listen(f, &echo.Service{})
	f.Fuzz(func(t *testing.T, message []byte) {
		p := dialByHand(t, l, crfsPrivate)
		p.ask(frame(header{kind: kindControl, code: requestFast}))
		p.send(message[:min(len(message), peerQueue.MessageBytes)])
		const marker = "the last call's bytes..."
		_ = p.conn.Send(bounded(t), frame(header{}, rpcMessage(echo.Echo([]byte(marker)))), nil, nil) // the server may have hung up
		for {
			reply, err := p.receive()
			if errors.Is(err, fabric.ErrClosed) || bytes.HasSuffix(reply, []byte(marker)) {
				return
			}
			must(t, err)
		}
	})
}

// An NFS client would give its application an error for a call that it need only send again.
func TestAStoppingServerRefusesNoCall(t *testing.T) {
	for range 10 {
		listeners := make(chan *Listener, 1)
		l := listen(t, &echo.Service{Before: func(*oncrpc.Request) { (<-listeners).stop() }})
		listeners <- l
		conn, err := Dial(bounded(t), shm.New(), l.Addr(), newMemory(t), new(oncrpc.Meter), DialOptions{})
		must(t, err)
		_, err = conn.Do(bounded(t), echo.Read(0, make([]byte, 8), echo.Staged))
		if must(t, conn.Close()); !errors.Is(err, oncrpc.ErrDisconnected) {
			t.Fatalf("a call that the stop interrupted gave %v", err)
		}
	}
}
