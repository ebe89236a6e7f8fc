package fabrictest

import (
	"bytes"
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/testenv"
)

func testHandshake(t *testing.T, s Subject) {
	question, answer := testenv.Bytes(1, fabric.MaxPrivateBytes), testenv.Bytes(2, fabric.MaxPrivateBytes)
	n := s.Listen(t, Roomy)
	dialled, accepted, err := n.dial(question, Roomy, func(r fabric.Request) (fabric.Conn, error) {
		if peer := r.Peer(); peer.Addr.IsValid() == (peer.Process != nil) || peer.Addr.IsValid() != peer.Local.IsValid() {
			t.Errorf("a peer has either addresses or a process, not %+v", peer)
		}
		if !bytes.HasPrefix(r.Private(), question) {
			t.Errorf("the request carries %x, want %x", r.Private(), question)
		}
		return r.Accept(answer)
	})
	Must(t, err)
	if !bytes.HasPrefix(dialled.Private(), answer) || !bytes.HasPrefix(accepted.Private(), question) {
		t.Errorf("the ends hold private data %x and %x", dialled.Private(), accepted.Private())
	}
	_, err = n.Fabric.Dial(Context(t), n.Addr(), append(question, 0), Roomy)
	MustBe(t, err, fabric.ErrTooLong)
}

func testReject(t *testing.T, s Subject) {
	_, _, err := s.Listen(t, Roomy).dial(nil, Roomy, func(r fabric.Request) (fabric.Conn, error) {
		r.Reject("not on the list")
		return nil, nil
	})
	MustBe(t, err, fabric.ErrRejected)
	if !strings.HasSuffix(err.Error(), "not on the list") {
		t.Errorf("%q lacks the reason", err)
	}
}

func testNoListener(t *testing.T, s Subject) {
	n := s.Listen(t, Roomy)
	if second, err := n.Fabric.Listen(n.Addr(), Roomy); err == nil {
		t.Errorf("listened twice on one address (closing: %v)", second.Close())
	}
	impatient, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := n.Fabric.Dial(impatient, n.Addr(), nil, Roomy) // nobody accepts
	MustBe(t, err, context.DeadlineExceeded)

	Must(t, n.Close())
	ctx := Context(t)
	if _, err := n.Fabric.Dial(ctx, n.Addr(), nil, Roomy); err == nil || ctx.Err() != nil {
		t.Fatalf("dialling a closed listener gave %v, want a prompt failure", err)
	}
}

func testListenerClose(t *testing.T, s Subject) {
	n := s.Listen(t, Roomy)
	dialler, acceptor := n.Connect(Roomy)
	failed := make(chan error)
	go func() { _, err := n.Accept(); failed <- err }()
	Must(t, n.Close())
	MustBe(t, <-failed, net.ErrClosed)
	dialler.Say([]byte("still here"))
	acceptor.Expect([]byte("still here"))
}

// Any connection can use any of the shared buffers, and together they cannot
// use more.
func testSharedReceives(t *testing.T, s Subject) {
	n := s.Listen(t, fabric.Queue{MessageBytes: messageBytes, Receives: 3})
	var diallers, acceptors [5]End
	for i := range diallers {
		diallers[i], acceptors[i] = n.Connect(Roomy)
	}
	for i := range diallers {
		message := testenv.Bytes(uint64(i), 100)
		for range n.Receives() {
			diallers[i].Say(message)
		}
		for range n.Receives() {
			acceptors[i].Expect(message)
		}
	}
	for i := range n.Receives() {
		diallers[i].Say([]byte("held"))
		acceptors[i].Next()
	}
	diallers[4].Say([]byte("one too many"))
	mustOverrun(t, diallers[4], acceptors[4])
	acceptors[0].Say([]byte("the others go on"))
	diallers[0].Expect([]byte("the others go on"))
}

func testReceivesPerConn(t *testing.T, s Subject) {
	n := s.Listen(t, fabric.Queue{MessageBytes: messageBytes, Receives: 4, ReceivesPerConn: 2})
	greedy, served := n.Connect(Roomy)
	for range 2 {
		greedy.Say([]byte("held"))
		served.Next()
	}
	greedy.Say([]byte("one too many"))
	mustOverrun(t, greedy, served)

	dialler, acceptor := n.Connect(Roomy)
	for range 2 {
		dialler.Say([]byte("the rest is free"))
		acceptor.Next()
	}
}

func mustOverrun(t *testing.T, from, to End) {
	t.Helper()
	_, err := to.Receive(Context(t))
	MustBe(t, err, fabric.ErrClosed)
	MustBe(t, errors.Join(from.AwaitEnd(), to.AwaitEnd()), fabric.ErrNotReady)
}

func testCancelledReceive(t *testing.T, s Subject) {
	dialler, acceptor := s.Listen(t, Roomy).Connect(Roomy)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := acceptor.Receive(ctx)
	MustBe(t, err, context.DeadlineExceeded)
	dialler.Say([]byte("later"))
	acceptor.Expect([]byte("later"))
}

func testMessageOutlivesConn(t *testing.T, s Subject) {
	n := s.Listen(t, Roomy)
	dialler, acceptor := n.Connect(Roomy)
	dialler.Say([]byte("question"))
	acceptor.Say([]byte("answer"))
	question, answer := acceptor.Next(), dialler.Next()
	Must(t, errors.Join(dialler.Close(), acceptor.Close(), n.Close()))
	mustEqual(t, "the acceptor's message", question.Bytes, []byte("question"))
	mustEqual(t, "the dialler's message", answer.Bytes, []byte("answer"))
}

// Bursts as large as the receive queue, of every size from empty to full.
func testMessagesInOrder(t *testing.T, from, to End) {
	random := testenv.Rand(t)
	for range 3 {
		burst := make([][]byte, to.Receives())
		for i := range burst {
			burst[i] = testenv.Bytes(random.Uint64(), min(max(random.IntN(2*messageBytes)-messageBytes/4, 0), messageBytes))
			a := random.IntN(len(burst[i]) + 1)
			b := a + random.IntN(len(burst[i])-a+1)
			scratch := bytes.Clone(burst[i])
			Must(t, from.Send(Context(t), scratch[:a], scratch[a:b], scratch[b:]))
			clear(scratch)
		}
		for _, message := range burst {
			to.Expect(message)
		}
	}
}

func testTooLong(t *testing.T, from, to End) {
	MustBe(t, from.Send(Context(t), make([]byte, messageBytes), nil, []byte{0}), fabric.ErrTooLong)
	local := from.Registered(make([]byte, 101))
	remote := to.Open(to.Registered(make([]byte, 100)), fabric.RemoteRead|fabric.RemoteWrite)
	MustBe(t, from.Read(Context(t), local, remote), fabric.ErrTooLong)
	MustBe(t, from.Write(Context(t), remote, local), fabric.ErrTooLong)
	MustBe(t, from.WriteImmediate(Context(t), remote, []byte{0}, Part(local, 0, 100), 0), fabric.ErrTooLong)
	from.Say([]byte("no harm done"))
	to.Expect([]byte("no harm done"))
}

func occupyReceives(from, to End) {
	for range to.Receives() {
		from.Say([]byte("held"))
		to.Next()
	}
}

func testReceiverNotReady(t *testing.T, from, to End) {
	occupyReceives(from, to)
	from.Say([]byte("one too many"))
	mustOverrun(t, from, to)
}

func testNoticeNeedsReceive(t *testing.T, from, to End) {
	remote := to.Open(to.Registered(make([]byte, 8)), fabric.RemoteWrite)
	occupyReceives(from, to)
	Must(t, from.Write(Context(t), remote, from.Registered([]byte("plain"))))
	_ = from.WriteImmediate(Context(t), remote, []byte("notice"), fabric.Local{}, 1) // it may learn later
	mustOverrun(t, from, to)
}

func testCloseWakesPeer(t *testing.T, from, to End) {
	failed := make(chan error)
	ctx := Context(t)
	for _, end := range []End{from, to} {
		go func() { _, err := end.Receive(ctx); failed <- err }()
	}
	local := from.Registered(make([]byte, 8))
	Must(t, from.Close())
	MustBe(t, <-failed, fabric.ErrClosed)
	MustBe(t, <-failed, fabric.ErrClosed)
	MustBe(t, to.Send(ctx, nil, nil, nil), fabric.ErrClosed)
	MustBe(t, from.Read(ctx, local, fabric.Remote{Length: 8}), fabric.ErrClosed)
	_, err := from.Grant(local, fabric.RemoteRead, nil)
	MustBe(t, err, fabric.ErrClosed)
}
