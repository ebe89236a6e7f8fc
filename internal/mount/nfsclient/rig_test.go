package nfsclient

import (
	"bytes"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

var (
	quiet = slog.New(slog.DiscardHandler)
	root  vfs.Cred
)

// filer plays a foreign NFS server. It is crfs's own on a simulated medium,
// behind a hook that can bend any call or cut the power.
type filer struct {
	t       *testing.T
	url     link.URL
	current atomic.Pointer[boot]
	hook    atomic.Pointer[hook]
	cutting sync.Mutex
}

type boot struct {
	medium *sim.Medium
	server *server.Server
}

// hook sees each call. It answers by itself or calls serve.
type hook func(req *oncrpc.Request, serve func(*oncrpc.Request))

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func newFiler(t *testing.T) *filer {
	f, m := &filer{t: t}, sim.New(sim.Disk, 128<<20)
	must(t, persist.Format(m, persist.FormatOptions{}))
	f.start(m)
	f.url = f.listen(link.URL{Scheme: link.TCP, Host: "127.0.0.1"})
	return f
}

func (f *filer) listen(u link.URL) link.URL { return listen(f.t, u, f) }

func listen(t *testing.T, u link.URL, service oncrpc.Service) link.URL {
	listener, err := link.Listen(u, service, link.ListenOptions{Logger: quiet})
	must(t, err)
	t.Cleanup(func() { must(t, listener.Close()) })
	return listener.URL()
}

func (f *filer) start(m *sim.Medium) {
	store, err := persist.Open(m, persist.Options{Log: quiet})
	must(f.t, err)
	s, err := server.New(store, server.Config{Exports: []server.Export{{NoRootSquash: true}}, Logger: quiet})
	must(f.t, err)
	f.t.Cleanup(func() { must(f.t, errors.Join(s.Close(), store.Close(), m.Close())) })
	f.current.Store(&boot{m, s})
}

// cutPower restarts the server with only what was durable, and no reply cache.
func (f *filer) cutPower() {
	f.cutting.Lock()
	defer f.cutting.Unlock()
	f.start(f.current.Load().medium.Crash(nil))
}

func (f *filer) intercept(h hook) { f.hook.Store(&h) }

// on intercepts the calls to one NFS procedure.
func (f *filer) on(procedure uint32, h hook) {
	f.intercept(func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		if req.Procedure == nfs3.Procedure(procedure) {
			h(req, serve)
		} else {
			serve(req)
		}
	})
}

// crashAfter runs the next call to a procedure, and cuts the power before it is answered.
func (f *filer) crashAfter(procedure uint32) (happened *atomic.Bool) {
	happened = new(atomic.Bool)
	f.on(procedure, func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		if happened.Swap(true) {
			serve(req)
			return
		}
		capture(req, serve)
		f.cutPower()
	})
	return happened
}

func (f *filer) Admit(peer oncrpc.Peer) (oncrpc.Handler, error) {
	c := &filerConn{filer: f, boot: f.current.Load(), peer: peer}
	var err error
	c.Handler, err = c.boot.server.Admit(peer)
	return c, err
}

type filerConn struct {
	oncrpc.Handler
	filer *filer
	boot  *boot
	peer  oncrpc.Peer
}

// Serve lets nothing out of a server whose power has been cut.
func (c *filerConn) Serve(req *oncrpc.Request) {
	answer := capture(req, func(req *oncrpc.Request) {
		if h := c.filer.hook.Load(); h != nil {
			(*h)(req, c.Handler.Serve)
		} else {
			c.Handler.Serve(req)
		}
	})
	c.filer.cutting.Lock()
	alive := c.filer.current.Load() == c.boot
	c.filer.cutting.Unlock()
	switch {
	case !alive:
		c.peer.Disconnect()
	case answer.refusal.Code != 0:
		_ = req.Refuse(answer.refusal) // the client notices a failure
	default:
		_ = req.Reply(answer.results, answer.payload)
	}
}

// captured holds an answer back.
type captured struct {
	oncrpc.Exchange
	results, payload []byte
	refusal          oncrpc.Refusal
}

func (c *captured) Reply(results, payload []byte) error {
	c.results, c.payload = bytes.Clone(results), bytes.Clone(payload)
	return nil
}

func (c *captured) Refuse(why oncrpc.Refusal) error {
	c.refusal = why
	return nil
}

func capture(req *oncrpc.Request, serve func(*oncrpc.Request)) *captured {
	held, answer := *req, &captured{Exchange: req.Exchange}
	held.Exchange = answer
	serve(&held)
	return answer
}

// Hooks run where a test cannot stop, and what they mangle shows at the client.
func decode[M xdr.Message](data []byte, m M) M {
	_ = xdr.Decode(data, m)
	return m
}

func reply(req *oncrpc.Request, result xdr.Message, payload ...byte) {
	_ = req.Reply(xdr.Append(nil, result), payload)
}

// amend serves a call and changes its result.
func amend[M xdr.Message](req *oncrpc.Request, serve func(*oncrpc.Request), result M, change func(M)) {
	answer := capture(req, serve)
	change(decode(answer.results, result))
	reply(req, result, answer.payload...)
}

func (f *filer) mount() *FS { return dial(f.t, f.url) }

func dial(t *testing.T, urls ...link.URL) *FS {
	fs, err := Dial(t.Context(), urls, link.Options{Logger: quiet})
	must(t, err)
	t.Cleanup(func() { must(t, fs.Close()) })
	return fs
}

func create(t *testing.T, fs *FS, dir vfs.Handle, name, contents string) (vfs.File, vfs.Handle) {
	t.Helper()
	file, entry, err := fs.Create(root, dir, name, 0o644, vfs.Read|vfs.Write)
	must(t, err)
	_, err = file.Write(vfs.NewBatch([]byte(contents), 0))
	must(t, err)
	return file, entry.Handle
}

func mkdir(t *testing.T, fs *FS, name string) vfs.Handle {
	t.Helper()
	entry, err := fs.Make(root, fs.Root(), name, vfs.Spec{Mode: syscall.S_IFDIR | 0o755})
	must(t, err)
	return entry.Handle
}

func contents(t *testing.T, file vfs.File) string {
	t.Helper()
	buffer := make([]byte, 4<<20)
	filled, err := file.Read(buffer, 0)
	must(t, err)
	return string(buffer[:filled])
}

func names(t *testing.T, fs *FS, dir vfs.Handle) (names []string) {
	t.Helper()
	page, err := fs.ReadDir(root, dir, 0, 100)
	must(t, err)
	for _, entry := range page.Entries {
		names = append(names, entry.Name)
	}
	return names
}
