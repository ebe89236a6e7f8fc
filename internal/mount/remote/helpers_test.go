package remote_test

import (
	"bytes"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/internal/vfs"
)

var alice = vfs.Cred{UID: 1000, GID: 1000}

// onEach runs a test over both transports, with a peer that may act for any user.
func onEach(t *testing.T, test func(t *testing.T, scheme string)) {
	for _, scheme := range []string{link.TCP, link.SHM} {
		t.Run(scheme, func(t *testing.T) { test(t, scheme) })
	}
}

// doorOf opens a door whose shm peers pass for root, whoever runs the test.
func doorOf(h *inproc.Host, scheme string) *inproc.Door {
	door := h.Door(scheme)
	door.Disguise(asRoot)
	return door
}

func asRoot(peer *oncrpc.Peer) {
	if peer.Process != nil {
		peer.Process = &oncrpc.Auth{Sys: true}
	}
}

func tryDial(t testing.TB, options remote.Options, urls ...link.URL) (*remote.FS, error) {
	options.Link.Logger = inproc.Quiet
	fs, err := remote.Dial(t.Context(), urls, options)
	if err == nil {
		t.Cleanup(func() {
			if err := fs.Close(); err != nil && !errors.Is(err, link.ErrClosed) {
				t.Error(err)
			}
		})
	}
	return fs, err
}

func dial(t testing.TB, door *inproc.Door, options remote.Options) *remote.FS {
	t.Helper()
	fs, err := tryDial(t, options, door.URL)
	check(t, err)
	return fs
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t testing.TB, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("%s gave %v, want %v", what, err, want)
	}
}

func second[T any](_ T, err error) error         { return err }
func third[T, U any](_ T, _ U, err error) error  { return err }
func setLock(file vfs.File, lock vfs.Lock) error { return file.(vfs.Locker).SetLock(lock) }
func write(file vfs.File, data []byte, at int) error {
	return second(file.Write(vfs.NewBatch(data, int64(at))))
}

func wholeFile(kind vfs.LockType) vfs.Lock {
	return vfs.Lock{Type: kind, Owner: 1, Last: vfs.LockToEnd}
}

// create makes a file that holds data, and leaves it open.
func create(t testing.TB, fs vfs.FS, name string, data []byte) (vfs.File, vfs.Handle) {
	t.Helper()
	file, entry, err := fs.Create(alice, fs.Root(), name, 0o644, vfs.Read|vfs.Write)
	check(t, err)
	if len(data) > 0 {
		check(t, write(file, data, 0))
	}
	return file, entry.Handle
}

func open(t testing.TB, fs vfs.FS, h vfs.Handle, access vfs.Access) vfs.File {
	t.Helper()
	file, _, err := fs.Open(alice, h, access)
	check(t, err)
	return file
}

// holds fails the test unless want is the whole of the file.
func holds(t testing.TB, file vfs.File, want []byte) {
	t.Helper()
	got := bytes.Repeat([]byte{0xee}, len(want)+1)
	n, err := file.Read(got, 0)
	check(t, err)
	if !bytes.Equal(got[:n], want) {
		t.Fatalf("read %d bytes that are not the %d written", n, len(want))
	}
}

// onNext has the door hand the next call of proc to intercept, and reports when it has.
func onNext(door *inproc.Door, proc crfsproto.Proc, intercept inproc.Interceptor) (met func() bool) {
	var done atomic.Bool
	door.Intercept(func(req *oncrpc.Request, serve, cut func()) {
		if req.Procedure == proc.Procedure() && !done.Swap(true) {
			intercept(req, serve, cut)
		} else {
			serve()
		}
	})
	return done.Load
}

// shutBeforeReply has the next call of proc take effect unanswered, and the door shut behind it.
func shutBeforeReply(door *inproc.Door, proc crfsproto.Proc) (served <-chan struct{}) {
	done := make(chan struct{})
	onNext(door, proc, func(req *oncrpc.Request, serve, _ func()) {
		loseReplyTo(req, door.Shut)
		serve()
		close(done)
	})
	return done
}

// meanwhile starts a call, and returns a way to wait for its outcome.
func meanwhile(call func() error) (wait func() error) {
	outcome := make(chan error, 1)
	go func() { outcome <- call() }()
	return func() error { return <-outcome }
}

// loseReplyTo has req take effect, and its connection end before the reply leaves.
func loseReplyTo(req *oncrpc.Request, cut func()) { req.Exchange = loser{req.Exchange, cut} }

type loser struct {
	oncrpc.Exchange
	cut func()
}

func (l loser) Reply([]byte, []byte) error {
	l.cut()
	return oncrpc.ErrDisconnected
}
