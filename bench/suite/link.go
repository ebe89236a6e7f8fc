package main

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
)

const (
	relayBytes = 128 << 10
	// The burst makes up for a sleep that ends late.
	burstBytes = 8 * relayBytes
)

// link relays TCP on loopback at one rate each way, which all its connections
// share. With it two cores can stand for a server that its network holds back.
type link struct {
	listener net.Listener
	up, down direction
	cancel   context.CancelFunc
	group    errgroup.Group
}

type direction struct {
	limiter      *rate.Limiter
	carriedBytes atomic.Int64
}

func openLink(ctx context.Context, server string, bytesPerSecond rate.Limit) (*link, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	l := &link{listener: listener}
	l.up.limiter, l.down.limiter = rate.NewLimiter(bytesPerSecond, burstBytes), rate.NewLimiter(bytesPerSecond, burstBytes)
	ctx, l.cancel = context.WithCancel(ctx)
	l.group.Go(func() error {
		for {
			client, err := listener.Accept()
			if err != nil {
				return unlessHungUp(err)
			}
			l.group.Go(func() error { return l.relay(ctx, client, server) })
		}
	})
	return l, nil
}

func (l *link) close() error {
	l.cancel()
	return errors.Join(l.listener.Close(), l.group.Wait())
}

// relay ends both connections when either ends.
func (l *link) relay(ctx context.Context, client net.Conn, address string) error {
	server, err := net.Dial("tcp", address)
	if err != nil {
		return errors.Join(err, client.Close())
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	l.group.Go(func() error { defer hangUp(); return unlessHungUp(l.up.carry(ctx, server, client)) })
	l.group.Go(func() error { defer hangUp(); return unlessHungUp(l.down.carry(ctx, client, server)) })
	<-ctx.Done()
	return errors.Join(client.Close(), server.Close())
}

func (d *direction) carry(ctx context.Context, to, from net.Conn) error {
	buffer := make([]byte, relayBytes)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return err
		}
		if err := d.limiter.WaitN(ctx, n); err != nil {
			return err
		}
		d.carriedBytes.Add(int64(n))
		if _, err := to.Write(buffer[:n]); err != nil {
			return err
		}
	}
}

func unlessHungUp(err error) error {
	for _, end := range []error{io.EOF, net.ErrClosed, context.Canceled, syscall.ECONNRESET, syscall.EPIPE} {
		if errors.Is(err, end) {
			return nil
		}
	}
	return err
}
