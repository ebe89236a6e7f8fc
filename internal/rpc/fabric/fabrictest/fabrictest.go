// Package fabrictest is the contract that every fabric keeps, and the means to
// set up connections for other tests.
package fabrictest

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// Subject is a fabric under test.
type Subject struct {
	New func() fabric.Fabric
	// Address returns an unused address for Listen.
	Address func(testing.TB) string
	// Except names the tests that do not apply to this subject.
	Except []string
}

const (
	timeout      = time.Minute
	messageBytes = 4096
	pageBytes    = 4096
)

// Roomy is a queue that no test overruns by accident.
var Roomy = fabric.Queue{MessageBytes: messageBytes, Receives: 64}

// Run runs the contract.
func Run(t *testing.T, s Subject) {
	for name, test := range map[string]func(*testing.T, Subject){
		"Handshake":           testHandshake,
		"Reject":              testReject,
		"NoListener":          testNoListener,
		"ListenerClose":       testListenerClose,
		"SharedReceives":      testSharedReceives,
		"ReceivesPerConn":     testReceivesPerConn,
		"KeyOfAnotherConn":    testKeyOfAnotherConn,
		"CancelledReceive":    testCancelledReceive,
		"MessageOutlivesConn": testMessageOutlivesConn,
	} {
		if !slices.Contains(s.Except, name) {
			t.Run(name, func(t *testing.T) { test(t, s) })
		}
	}
	// In these, from acts on to.
	for name, test := range map[string]func(t *testing.T, from, to End){
		"MessagesInOrder":    testMessagesInOrder,
		"TooLong":            testTooLong,
		"ReceiverNotReady":   testReceiverNotReady,
		"NoticeNeedsReceive": testNoticeNeedsReceive,
		"ReadAndWrite":       testReadAndWrite,
		"WriteImmediate":     testWriteImmediate,
		"WritesInOrder":      testWritesInOrder,
		"ConcurrentWork":     testConcurrentWork,
		"GrantsReused":       testGrantsReused,
		"FlushVisible":       testFlushVisible,
		"RevokeInFlight":     testRevokeInFlight,
		"CloseInFlight":      testCloseInFlight,
		"CloseWakesPeer":     testCloseWakesPeer,
	} {
		bothWays(t, s, name, test)
	}
	for name, misuse := range violations {
		bothWays(t, s, "Violation/"+name, func(t *testing.T, from, to End) { testViolation(t, from, to, misuse) })
	}
}

func bothWays(t *testing.T, s Subject, name string, test func(t *testing.T, from, to End)) {
	if slices.Contains(s.Except, name) {
		return
	}
	t.Run(name+"/FromDialler", func(t *testing.T) {
		dialler, acceptor := s.Listen(t, Roomy).Connect(Roomy)
		test(t, dialler, acceptor)
	})
	t.Run(name+"/FromAcceptor", func(t *testing.T) {
		dialler, acceptor := s.Listen(t, Roomy).Connect(Roomy)
		test(t, acceptor, dialler)
	})
}

// Net is a listener on a fabric of its own. When the test ends, everything is
// closed, and the test fails if anything is still registered.
type Net struct {
	fabric.Listener
	Fabric fabric.Fabric
	t      testing.TB
}

// Listen starts a Net.
func (s Subject) Listen(t testing.TB, queue fabric.Queue) *Net {
	t.Helper()
	f := s.New()
	listener, err := f.Listen(s.Address(t), queue)
	Must(t, err)
	t.Cleanup(func() {
		_ = listener.Close() // the test may have closed it
		if left := f.Stats(); left.Conns != 0 || left.Regions != 0 || left.Grants != 0 {
			t.Errorf("left behind: %d connections, %d regions, %d grants", left.Conns, left.Regions, left.Grants)
		}
	})
	return &Net{listener, f, t}
}

// Connect makes a connection, whose dialler posts queue.
func (n *Net) Connect(queue fabric.Queue) (dialler, acceptor End) {
	n.t.Helper()
	dialled, accepted, err := n.dial(nil, queue, func(r fabric.Request) (fabric.Conn, error) { return r.Accept(nil) })
	Must(n.t, err)
	return End{dialled, n.t}, End{accepted, n.t}
}

func (n *Net) dial(private []byte, queue fabric.Queue, answer func(fabric.Request) (fabric.Conn, error)) (dialled, accepted fabric.Conn, err error) {
	answered := make(chan error, 1)
	go func() {
		request, err := n.Accept()
		if err == nil {
			accepted, err = answer(request)
		}
		answered <- err
	}()
	if dialled, err = n.Fabric.Dial(Context(n.t), n.Addr(), private, queue); err != nil {
		_ = n.Close() // or Accept may wait for ever
	}
	err = errors.Join(err, <-answered)
	for _, conn := range []fabric.Conn{dialled, accepted} {
		if conn != nil {
			n.t.Cleanup(func() { Must(n.t, conn.Close()) })
		}
	}
	return dialled, accepted, err
}

// End is one end of a connection, with helpers that fail the test.
type End struct {
	fabric.Conn
	t testing.TB
}

// Memory returns zeroed memory that can be registered, until the test ends.
func Memory(t testing.TB, sizeBytes int) []byte {
	t.Helper()
	mapping, err := offheap.Alloc("test", sizeBytes)
	Must(t, err)
	t.Cleanup(func() { Must(t, mapping.Close()) })
	return mapping.Bytes()
}

// Registered returns registered memory that holds contents.
func (e End) Registered(contents []byte) fabric.Local {
	e.t.Helper()
	memory := Memory(e.t, len(contents))
	copy(memory, contents)
	return e.Register(memory)
}

// Register registers memory until the test ends, and then closes the connection.
func (e End) Register(memory []byte) fabric.Local {
	e.t.Helper()
	region, err := e.Domain().Register(Context(e.t), memory)
	Must(e.t, err)
	e.t.Cleanup(func() { Must(e.t, errors.Join(e.Close(), region.Deregister())) })
	return fabric.Local{Bytes: memory, Region: region}
}

// Open grants memory.
func (e End) Open(memory fabric.Local, rights fabric.Rights) fabric.Remote {
	e.t.Helper()
	remote, err := e.Grant(memory, rights, nil)
	Must(e.t, err)
	return remote
}

// Say sends a message.
func (e End) Say(message []byte) {
	e.t.Helper()
	Must(e.t, e.Send(Context(e.t), message, nil, nil))
}

// Next receives a message, and keeps its buffer until the test ends.
func (e End) Next() fabric.Message {
	e.t.Helper()
	m, err := e.Receive(Context(e.t))
	Must(e.t, err)
	e.t.Cleanup(func() { e.Release(m) })
	return m
}

// Expect receives and releases a message, which must be want.
func (e End) Expect(want []byte) {
	e.t.Helper()
	m, err := e.Receive(Context(e.t))
	Must(e.t, err)
	defer e.Release(m)
	if m.WasWrite || !bytes.Equal(m.Bytes, want) {
		e.t.Fatalf("received %d bytes (a write: %v) that are not the %d sent", len(m.Bytes), m.WasWrite, len(want))
	}
}

// AwaitEnd waits for the connection to end, and returns why it did.
func (e End) AwaitEnd() error {
	e.t.Helper()
	select {
	case <-e.Done():
	case <-Context(e.t).Done():
		e.t.Fatal("the connection did not end")
	}
	MustBe(e.t, e.Err(), fabric.ErrClosed)
	return e.Err()
}

// Context returns a context that ends only if the test hangs.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	t.Cleanup(cancel)
	return ctx
}

// Must fails the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// MustBe fails the test unless err wraps want.
func MustBe(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

// Part returns a range of memory.
func Part(memory fabric.Local, offset, length int) fabric.Local {
	return fabric.Local{Bytes: memory.Bytes[offset : offset+length], Region: memory.Region}
}

func mustEqual(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("%s holds the wrong bytes", what)
	}
}
