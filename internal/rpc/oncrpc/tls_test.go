package oncrpc_test

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/certs/throwaway"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/oncrpc/echo"
	"github.com/crfs/crfs/internal/testenv"
)

// serveTLS returns an address, and certificates that suit its clients.
func serveTLS(t *testing.T) (string, oncrpc.TLS) {
	ca, err := throwaway.NewCA(testenv.Dir(t))
	must(t, err)
	files, err := ca.Issue("127.0.0.1", time.Hour)
	must(t, err)
	config, err := files.Load()
	must(t, err)
	certificates := func() *tls.Config { return config }
	resources, err := oncrpc.NewResources(oncrpc.Limits{})
	must(t, err)
	listener, err := oncrpc.ListenTLS("127.0.0.1:0", certificates, &echo.Service{Memory: make([]byte, 16*miB)}, resources, slog.New(slog.DiscardHandler))
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(listener.Close(), resources.Close())) })
	return listener.Addr().String(), certificates
}

func dialTLS(t *testing.T, address string, certificates oncrpc.TLS) oncrpc.Conn {
	conn, err := oncrpc.DialTLS(t.Context(), address, certificates, new(oncrpc.Meter))
	must(t, err)
	t.Cleanup(func() { must(t, conn.Close()) })
	return conn
}

func TestTLSCarriesConcurrentCallsOfAnySize(t *testing.T) {
	t.Parallel()
	address, certificates := serveTLS(t)
	conn := dialTLS(t, address, certificates)
	var callers sync.WaitGroup
	for i, size := range []int{1, 4095, 16 << 10, 16<<10 + 1, 256<<10 - 3, 256 << 10, 2*miB - 1} {
		callers.Go(func() {
			for round := range 8 {
				sent, got := testenv.Bytes(uint64(8*i+round), size), make([]byte, size)
				_, writeErr := do(t, conn, echo.Write(2*miB*i, sent, 0))
				_, readErr := do(t, conn, echo.Read(2*miB*i, got, 0))
				if err := errors.Join(writeErr, readErr); err != nil || !bytes.Equal(got, sent) {
					t.Errorf("%d bytes did not come back: %v", size, err)
				}
			}
		})
	}
	callers.Wait()
}

// A short reply would be a verdict. A lost connection has the call sent again.
func TestAStreamCutWithinATLSRecordIsADisconnection(t *testing.T) {
	t.Parallel()
	address, certificates := serveTLS(t)
	relay, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { must(t, relay.Close()) }()
	behind := server{address: address}.raw(t)
	go func() {
		if client, err := relay.Accept(); err == nil {
			go func() { _, _ = io.Copy(behind, client) }()
			_, _ = io.CopyN(client, behind, 100_001)
			_ = client.Close()
		}
	}()
	if _, err := do(t, dialTLS(t, relay.Addr().String(), certificates), echo.Read(0, make([]byte, miB), 0)); !errors.Is(err, oncrpc.ErrDisconnected) {
		t.Errorf("got %v", err)
	}
}

func TestAPayloadThatFaultsEndsOnlyItsTLSConnection(t *testing.T) {
	t.Parallel()
	address, certificates := serveTLS(t)
	unreadable, err := unix.Mmap(-1, 0, miB, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	must(t, err)
	defer func() { must(t, unix.Munmap(unreadable)) }()
	if _, err := do(t, dialTLS(t, address, certificates), echo.Write(0, unreadable, 0)); !errors.Is(err, oncrpc.ErrDisconnected) || !strings.Contains(err.Error(), "memory fault") {
		t.Errorf("got %v", err)
	}
}

func TestTLS12IsRefused(t *testing.T) {
	t.Parallel()
	address, certificates := serveTLS(t)
	older := certificates().Clone()
	older.ServerName, older.MaxVersion = "127.0.0.1", tls.VersionTLS12
	if err := tls.Client(server{address: address}.raw(t), older).Handshake(); err == nil || !strings.Contains(err.Error(), "protocol version") {
		t.Errorf("got %v", err)
	}
}
