package nfsclient

import (
	"encoding/binary"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/vfs"
)

var anyPort = link.URL{Scheme: link.TCP, Host: "127.0.0.1"}

// only serves one of a service's programs, as a kernel server's ports do.
type only struct {
	oncrpc.Service
	oncrpc.Handler
	program uint32
}

func (o only) Admit(peer oncrpc.Peer) (_ oncrpc.Handler, err error) {
	o.Handler, err = o.Service.Admit(peer)
	return o, err
}

func (o only) Serve(req *oncrpc.Request) {
	if req.Program == o.program {
		o.Handler.Serve(req)
	} else {
		_ = req.Refuse(oncrpc.Refusal{Code: oncrpc.ProgramUnavailable}) // the client notices a failure
	}
}

// portmapper answers GETPORT from a map.
type portmapper map[uint32]int

func (p portmapper) Admit(oncrpc.Peer) (oncrpc.Handler, error)      { return p, nil }
func (p portmapper) PayloadAt(oncrpc.Procedure, []byte) (int, bool) { return 0, false }
func (p portmapper) Close()                                         {}

func (p portmapper) Serve(req *oncrpc.Request) {
	_ = req.Reply(binary.BigEndian.AppendUint32(nil, uint32(p[binary.BigEndian.Uint32(req.Args)])), nil)
}

func usePortmapper(t *testing.T, ports portmapper) {
	usualPort, usualTimeout := portmapPort, courtesyTimeout
	portmapPort, courtesyTimeout = listen(t, anyPort, ports).Port, time.Minute
	t.Cleanup(func() { portmapPort, courtesyTimeout = usualPort, usualTimeout })
}

func wantDialError(t *testing.T, u link.URL, parts ...string) {
	t.Helper()
	_, err := Dial(t.Context(), []link.URL{u}, link.Options{Logger: quiet})
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%s: got %v, want one line with %q", u, err, part)
		}
	}
}

func TestDialFindsMOUNT(t *testing.T) {
	f := newFiler(t)
	dir := mkdir(t, f.mount(), "dir")
	nfs := listen(t, anyPort, only{Service: f, program: nfs3.Program})
	mountd := listen(t, anyPort, only{Service: f, program: nfs3.MountProgram})
	nfs.Export = "dir"

	usePortmapper(t, portmapper{})
	wantDialError(t, nfs, "not registered", "?mountport=")
	explicit := nfs
	explicit.MountPort = mountd.Port
	equal(t, "root, by ?mountport=", dial(t, explicit).Root(), dir)

	usePortmapper(t, portmapper{nfs3.Program: nfs.Port, nfs3.MountProgram: mountd.Port})
	portless, err := link.Parse("tcp://127.0.0.1/dir")
	must(t, err)
	urls := FindPorts(t.Context(), []link.URL{portless, mountd})
	if urls[0] != nfs || urls[1] != mountd {
		t.Fatalf("found %v", urls)
	}
	fs := dial(t, urls[0])
	equal(t, "root, by the portmapper", fs.Root(), dir)
	parent, err := fs.Lookup(root, dir, "..")
	must(t, err)
	equal(t, "its parent", parent.Handle, dir)

	var unmounted atomic.Bool
	f.intercept(func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		unmounted.Store(unmounted.Load() || req.Procedure == nfs3.MountProcedure(nfs3.MountProcUnmount))
		serve(req)
	})
	must(t, fs.Close())
	equal(t, "the server was told of the unmount", unmounted.Load(), true)
}

func TestDialExplainsARefusal(t *testing.T) {
	f := newFiler(t)
	missing := f.url
	missing.Export = "missing"
	wantDialError(t, missing, "mount /missing", "no such file", `lists "/"`)

	const kerberos = 390003
	f.intercept(func(req *oncrpc.Request, _ func(*oncrpc.Request)) {
		reply(req, &nfs3.MountResult{Root: "root", Flavors: []uint32{kerberos}})
	})
	wantDialError(t, f.url, "sec=sys")
}

func TestAnotherServerIsNeverTakenForTheFirst(t *testing.T) {
	first, second := newFiler(t), newFiler(t)
	listener, err := link.Listen(anyPort, first, link.ListenOptions{Logger: quiet})
	must(t, err)
	fs, err := Dial(t.Context(), []link.URL{listener.URL(), second.url, first.url}, link.Options{Logger: quiet, Timeout: time.Minute})
	must(t, err)
	file, _ := create(t, fs, fs.Root(), "file", "kept")
	must(t, listener.Close())
	equal(t, "contents", contents(t, file), "kept")
	equal(t, "server in use", fs.Stats().Link.URL, first.url.String())
	must(t, file.Close(vfs.Complete))
	must(t, fs.Close())
}
