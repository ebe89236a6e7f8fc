package e2e

import (
	"bytes"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// delay stands for a network that holds up one connection's bytes, and delivers
// them long after their sender has given up.
type delay struct {
	url    string
	server *net.TCPConn // of the first connection
	held   chan []byte  // once the client has hung up
	ended  chan struct{}
}

// newDelay passes the first passBytes of the first connection and holds the rest.
// Other connections wait until the client has given that one up.
func newDelay(t *testing.T, url string, passBytes int64) *delay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	address := strings.TrimPrefix(url, "tcp://")
	first, err := net.Dial("tcp", address)
	check(t, err)
	d := &delay{"tcp://" + listener.Addr().String(), first.(*net.TCPConn), make(chan []byte, 1), make(chan struct{})}
	var running sync.WaitGroup
	t.Cleanup(func() {
		_, _ = listener.Close(), first.Close()
		running.Wait()
	})
	running.Go(func() {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		running.Go(func() {
			defer close(d.ended)
			_, _ = io.Copy(client, first)
			_, _ = io.Copy(io.Discard, first)
		})
		_, _ = io.CopyN(first, client, passBytes)
		rest, _ := io.ReadAll(client)
		d.held <- rest
		_ = client.Close()
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if server, err := net.Dial("tcp", address); err == nil {
				running.Go(func() { _, _ = io.Copy(server, client); _ = server.Close() })
				running.Go(func() { _, _ = io.Copy(client, server); _ = client.Close() })
			}
		}
	})
	return d
}

// deliver sends what was held, and returns it once the server is done with it.
func (d *delay) deliver(t *testing.T) []byte {
	late := <-d.held
	// The server is free to have closed the connection.
	_, _ = d.server.Write(late)
	_ = d.server.CloseWrite()
	select {
	case <-d.ended:
	case <-time.After(time.Minute):
		t.Fatal("the server never finished with the late transfer")
	}
	return late
}

func TestATransferThatFinishesAfterItsTimeOutDamagesNothing(t *testing.T) {
	const sizeBytes = 1 << 20
	for medium, dir := range map[string]func(testing.TB) string{"memory": testenv.TmpfsDir, "disk": testenv.Dir} {
		t.Run(medium, func(t *testing.T) {
			t.Parallel()
			server := rig.Serve(t, rig.ServerOptions{Store: dir(t) + "/store", Size: "32M", Lone: "the data must cross the link that is delayed"})
			network := newDelay(t, server.URL("tcp"), sizeBytes/2)
			c := twoNodes{server, rig.Mount(t, "--server", network.url, "--pool-size=2M", "--chunk-size=1M"), rig.Mount(t, "--server", server.URL("shm"))}
			file, old := openFile(t, c.a.Path("f"), createFlags), testenv.Bytes(1, sizeBytes)
			writeAt(t, file, old, 0)
			check(t, file.Sync())
			c.expect(t, "f", old)

			// Twice the store's size, so that every buffer and extent is used again.
			var want []byte
			for round := range uint64(64) {
				want = testenv.Bytes(2+round, sizeBytes)
				writeAt(t, file, want, 0)
				check(t, file.Sync())
			}
			other := testenv.Bytes(0, 8*sizeBytes)
			check(t, os.WriteFile(c.a.Path("other"), other, 0o644))

			if !bytes.Contains(network.deliver(t), old[sizeBytes*3/4:]) {
				t.Fatal("the end of the first write was not what came late")
			}
			check(t, file.Close())
			c.expect(t, "f", want)
			c.expect(t, "other", other)
			c.a.Unmount()
			c.b.Unmount()
			server.StopAndCheck()
		})
	}
}
