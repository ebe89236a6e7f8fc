//go:build guest

package remote_test

import (
	"io"
	"os"
	"testing"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/transfer"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/persist"
	"github.com/crfs/crfs/server"
)

// serveDevDAX serves a new store on the emulated NVDIMM, over Soft-RoCE.
func serveDevDAX(t *testing.T) (*server.Server, link.URL) {
	keep := func(c io.Closer, err error) {
		t.Helper()
		check(t, err)
		t.Cleanup(func() { check(t, c.Close()) })
	}
	device, err := medium.Open("/dev/dax0.0", medium.Options{})
	keep(device, err)
	check(t, persist.Format(device, persist.FormatOptions{Force: true}))
	store, err := persist.Open(device, persist.Options{Log: inproc.Quiet})
	keep(store, err)
	s, err := server.New(store, server.Config{Lease: longLease, ReadAfterWriteIsDurable: true})
	keep(s, err)
	listener, err := link.Listen(link.URL{Scheme: link.RDMA, Host: os.Getenv("RDMA_ADDR")}, s, link.ListenOptions{})
	keep(listener, err)
	return s, listener.URL()
}

func placesDirectly(t *testing.T, s *server.Server, u link.URL, ask, want transfer.FlushMode) {
	fs, err := tryDial(t, remote.Options{Flush: ask}, u)
	check(t, err)
	const parts, partBytes = 3, 512 << 10
	data := testenv.Bytes(1, parts*partBytes)
	file, _ := create(t, fs, string(want), nil)
	for at := 0; at < len(data); at += partBytes {
		check(t, write(file, data[at:at+partBytes], at))
	}
	holds(t, file, data)
	stats := fs.Stats()
	if stats.FlushMode != string(want) || stats.DirectWriteBytes != uint64(len(data)) || stats.DirectReadBytes != uint64(len(data)) {
		t.Errorf("want all %d bytes to go directly, with the flush mode %q; the client counted %+v", len(data), want, stats)
	}
	check(t, fs.Close())
	awaitNoLeases(t, s)
}

func TestGuestDirectPlacement(t *testing.T) {
	s, u := serveDevDAX(t)
	placesDirectly(t, s, u, transfer.FlushByRequest, transfer.FlushByRequest)
	placesDirectly(t, s, u, transfer.ReadAfterWrite, transfer.ReadAfterWrite)
}

func TestGuestNativeFlushIsChosen(t *testing.T) {
	s, u := serveDevDAX(t)
	placesDirectly(t, s, u, transfer.BestFlush, transfer.NativeFlush)
}
