package rpcrdma

import (
	"context"
	"errors"

	"github.com/crfs/crfs/bufpool"
	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/pincache"
)

// bouncePieceBytes is how much unregistrable memory is copied at a time.
const bouncePieceBytes = 1 << 20

// Memory is what the connections of a process share to move bulk data.
type Memory struct {
	Pins *pincache.Cache
	// Bounce stands in for memory that cannot be registered. Its largest
	// buffer bounds a call that is made from such memory; at least 1 MiB.
	Bounce *bufpool.Pool
}

// mover carries out one-sided operations on any local memory.
type mover struct {
	Memory
	conn  fabric.Conn
	meter *oncrpc.Meter
}

// pull fills dst from the start of src, which is at least as long.
func (m *mover) pull(ctx context.Context, dst []byte, src chunk) error {
	// Each READ is waited for, so each segment is a round trip.
	return eachSegment(dst, src, func(part []byte, at fabric.Remote) error { return m.read(ctx, part, at) })
}

// push writes src to the start of dst, which is at least as long.
func (m *mover) push(ctx context.Context, dst chunk, src []byte) error {
	return eachSegment(src, dst, func(part []byte, at fabric.Remote) error { return m.write(ctx, at, part) })
}

func eachSegment(memory []byte, c chunk, move func([]byte, fabric.Remote) error) error {
	for _, segment := range c {
		if length := min(len(memory), int(segment.Length)); length > 0 {
			if err := move(memory[:length], segment); err != nil {
				return err
			}
			memory = memory[length:]
		}
	}
	return nil
}

func (m *mover) read(ctx context.Context, dst []byte, src fabric.Remote) error {
	if pincache.Usable(m.conn, dst) {
		if err := m.Pins.Read(ctx, m.conn, dst, src); !errors.Is(err, fabric.ErrUnregistrable) {
			m.meter.RoundTrips.Add(1)
			return err
		}
	}
	return m.bounce(ctx, dst, src, func(part, buffer []byte, at fabric.Remote) error {
		m.meter.RoundTrips.Add(1)
		if err := m.Pins.Read(ctx, m.conn, buffer, at); err != nil {
			return err
		}
		return m.meter.Copy(part, buffer)
	})
}

func (m *mover) write(ctx context.Context, dst fabric.Remote, src []byte) error {
	if pincache.Usable(m.conn, src) {
		if err := m.Pins.Write(ctx, m.conn, dst, src); !errors.Is(err, fabric.ErrUnregistrable) {
			return err
		}
	}
	return m.bounce(ctx, src, dst, func(part, buffer []byte, at fabric.Remote) error {
		if err := m.meter.Copy(buffer, part); err != nil {
			return err
		}
		return m.Pins.Write(ctx, m.conn, at, buffer)
	})
}

// bounce calls move for each piece of memory, with a buffer of the same length.
func (m *mover) bounce(ctx context.Context, memory []byte, remote fabric.Remote, move func(part, buffer []byte, at fabric.Remote) error) error {
	if len(memory) > int(remote.Length) {
		return fabric.ErrTooLong
	}
	buffer, err := m.Bounce.Get(ctx, min(len(memory), bouncePieceBytes))
	if err != nil {
		return err
	}
	defer m.Bounce.Put(buffer)
	for done := 0; done < len(memory) && err == nil; done += len(buffer) {
		length := min(len(buffer), len(memory)-done)
		err = move(memory[done:done+length], buffer[:length], remote.Slice(done, length))
	}
	return err
}
