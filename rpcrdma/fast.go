package rpcrdma

import (
	"errors"
	"sync"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/pincache"
)

// A fast buffer receives a whole call by one RDMA WRITE with immediate. It
// takes a credit like any call, and is free again with the reply.
//
//	buffer     header | RPC message up to the payload's length word | payload
//	immediate  index of the buffer (8 bits) | bytes before the payload (24 bits)
const (
	fastHeadBytes    = 4 * kiB
	fastPayloadBytes = 64 * kiB
	fastBufferBytes  = fastHeadBytes + fastPayloadBytes
	maxFastPerConn   = 8
)

func fastImmediate(index, headBytes int) uint32 { return uint32(index<<24 | headBytes) }

// fastPool is the fast buffers that a listener's connections share.
type fastPool struct {
	arena *offheap.Mapping
	count int

	mu   sync.Mutex
	free [][]byte
}

func newFastPool(count int) (*fastPool, error) {
	arena, err := offheap.Alloc("fast-buffers", count*fastBufferBytes)
	if err != nil {
		return nil, err
	}
	p := &fastPool{arena: arena, count: count}
	for i := count; i > 0; i-- {
		p.free = append(p.free, arena.Bytes()[(i-1)*fastBufferBytes:i*fastBufferBytes])
	}
	return p, nil
}

// take returns a buffer for a connection that has some already, or nil. Nobody
// gets more than is left for the others.
func (p *fastPool) take(has int) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.free) - 1
	if has >= min(maxFastPerConn, len(p.free)) {
		return nil
	}
	buffer := p.free[last]
	p.free = p.free[:last]
	return buffer
}

func (p *fastPool) put(buffer []byte) {
	// The next client could name these bytes as a payload without writing any.
	clear(buffer)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, buffer)
}

func (p *fastPool) lent() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.count - len(p.free)
}

// lendFast opens fast buffers to the peer, and appends them to lent. Like the
// functions below, it needs the turn to receive.
func (s *servedConn) lendFast(lent chunk) chunk {
	pool := s.listener.fast
	for buffer := pool.take(len(s.fast)); buffer != nil; buffer = pool.take(len(s.fast)) {
		window := [1]pincache.Window{{Memory: buffer, Rights: fabric.RemoteWrite}}
		if s.Pins.TryGrant(s.conn, window[:]) != nil {
			pool.put(buffer) // pinned memory is scarce: read chunks will do
			break
		}
		s.meter.Exposures.Add(1)
		s.fast = append(s.fast, window[0])
	}
	for _, window := range s.fast {
		lent = append(lent, window.Remote)
	}
	return lent
}

func (s *servedConn) revokeFast() {
	s.Pins.Revoke(s.conn, s.fast)
	for _, window := range s.fast {
		s.listener.fast.put(window.Memory)
	}
	s.fast = nil
}

// fastCall returns the two parts of the call that a message announces. The
// peer can still change both.
func (s *servedConn) fastCall(message fabric.Message) (head, payload []byte, err error) {
	index, headBytes := int(message.Immediate>>24), int(message.Immediate&(1<<24-1))
	if index >= len(s.fast) || headBytes > min(fastHeadBytes, message.WrittenBytes) || message.WrittenBytes > fastBufferBytes {
		return nil, nil, errors.New("the peer announced a write outside its fast buffers")
	}
	buffer := s.fast[index].Memory
	return buffer[:headBytes], buffer[headBytes:message.WrittenBytes], nil
}
