package shm

import (
	"context"
	"io"
	"net"
	"testing"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

func BenchmarkRoundTrip(b *testing.B) {
	dialler, acceptor := connect(b)
	ctx, message := context.Background(), make([]byte, 4096)
	go echo(ctx, acceptor)
	b.ReportAllocs()
	for b.Loop() {
		if err := dialler.Send(ctx, message, nil, nil); err != nil {
			b.Fatal(err)
		}
		m, err := dialler.Receive(ctx)
		if err != nil {
			b.Fatal(err)
		}
		dialler.Release(m)
	}
}

// BenchmarkUnixSocketRoundTrip is what BenchmarkRoundTrip has to beat.
func BenchmarkUnixSocketRoundTrip(b *testing.B) {
	listener, err := net.Listen("unix", subject.Address(b))
	must(b, err)
	near, err := net.Dial("unix", listener.Addr().String())
	must(b, err)
	far, err := listener.Accept()
	must(b, err)
	defer func() { _, _, _ = listener.Close(), near.Close(), far.Close() }()
	go func() { _, _ = io.Copy(struct{ io.Writer }{far}, struct{ io.Reader }{far}) }()
	message := make([]byte, 1)
	for b.Loop() {
		if _, err = near.Write(message); err == nil {
			_, err = near.Read(message)
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkGrantReadRevoke(b *testing.B) {
	dialler, acceptor := connect(b)
	source, target := dialler.Registered(make([]byte, 1<<20)), fabric.Local{Bytes: make([]byte, 1<<20)}
	b.SetBytes(1 << 20)
	b.ReportAllocs()
	for b.Loop() {
		remote := dialler.Open(source, fabric.RemoteRead)
		must(b, acceptor.Read(context.Background(), target, remote))
		dialler.Revoke(remote.Key)
	}
}
