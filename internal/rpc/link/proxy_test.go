package link_test

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/rpc/link"
)

// proxy stands for a network that can stop carrying bytes without a word.
type proxy struct {
	url      link.URL
	accepted atomic.Int64
	// Connections that were accepted as number silentUpTo or before are silent.
	silentUpTo atomic.Int64
}

func newProxy(t *testing.T, to link.URL) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	p := &proxy{url: to}
	p.url.Port = listener.Addr().(*net.TCPAddr).Port
	var running sync.WaitGroup
	running.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			number := p.accepted.Add(1)
			far, err := net.Dial("tcp", to.Address())
			if err != nil {
				_ = near.Close()
				continue
			}
			running.Go(func() { p.carry(number, near, far) })
			running.Go(func() { p.carry(number, far, near) })
		}
	})
	closeAtEnd(t, func() error {
		defer running.Wait()
		return listener.Close()
	})
	return p
}

func (p *proxy) carry(number int64, from, to net.Conn) {
	defer func() { _ = to.Close() }()
	buffer := make([]byte, 64*kiB)
	for {
		n, err := from.Read(buffer)
		if err == nil && number > p.silentUpTo.Load() {
			_, err = to.Write(buffer[:n])
		}
		if err != nil {
			return
		}
	}
}
