package shm

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// Peers must not be able to use up this process's mappings or address space.
const (
	maxSharesPerConn     = 128
	maxShareBytesPerConn = 256 << 30
	maxShares            = 32 << 10
	maxShareBytes        = 32 << 40
)

// mapped counts the memfds of all peers.
var mapped struct{ shares, bytes atomic.Int64 }

// peerMemory is the acceptor's view of what its dialler has registered.
type peerMemory struct {
	segment *segment

	mu        sync.RWMutex // shared by copies
	byID      map[uint32][]byte
	sizeBytes int64
}

func (p *peerMemory) add(id uint32, fd int) shareResult {
	sizeBytes, err := sealedBytes(fd)
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil || p.byID[id] != nil {
		return shareUnusable
	}
	if len(p.byID) == maxSharesPerConn || sizeBytes > maxShareBytesPerConn-p.sizeBytes {
		return shareOverLimit
	}
	if !p.account(1, sizeBytes) {
		p.account(-1, -sizeBytes)
		return shareOverLimit
	}
	memory, err := mapShared(fd, sizeBytes)
	if err != nil {
		p.account(-1, -sizeBytes)
		return shareUnusable
	}
	p.byID[id] = memory
	return shareMapped
}

// account reports whether the process is still within its limits.
func (p *peerMemory) account(shares, sizeBytes int64) bool {
	p.sizeBytes += sizeBytes
	allShares, allBytes := mapped.shares.Add(shares), mapped.bytes.Add(sizeBytes)
	return allShares <= maxShares && allBytes <= maxShareBytes
}

func (p *peerMemory) remove(id uint32) error {
	p.mu.Lock()
	memory := p.byID[id]
	if memory == nil {
		p.mu.Unlock()
		return errProtocol
	}
	delete(p.byID, id)
	p.account(-1, -int64(len(memory)))
	p.mu.Unlock()
	return offheap.Unmap(memory)
}

// removeAll is called once nothing else uses p.
func (p *peerMemory) removeAll() (err error) {
	for id := range p.byID {
		err = errors.Join(err, p.remove(id))
	}
	return err
}

// read fills dst from the start of src.
func (p *peerMemory) read(dst []byte, src fabric.Remote) error {
	if len(dst) == 0 {
		return nil
	}
	slot := p.segment.slotOf(src.Key)
	if !opens(slot.state.Load(), src.Key) {
		return fabric.ErrAccess
	}
	err := p.touch(slot, src.Addr, len(dst), fabric.RemoteRead, func(memory []byte) { copy(dst, memory) })
	// Unlike a load, an addition cannot overtake the copy.
	if err == nil && !opens(slot.state.Add(0), src.Key) {
		return fabric.ErrAccess
	}
	return err
}

// write copies head and body to the start of dst.
func (p *peerMemory) write(dst fabric.Remote, head, body []byte) error {
	if len(head)+len(body) == 0 {
		return nil
	}
	slot := p.segment.slotOf(dst.Key)
	// The dialler never reuses a slot with writers, so joining them is safe
	// only while the key is open.
	for tries := 0; ; tries++ {
		state := slot.state.Load()
		if !opens(state, dst.Key) || tries == 1<<16 {
			return fabric.ErrAccess
		}
		if slot.state.CompareAndSwap(state, state+1) {
			break
		}
	}
	defer slot.state.Add(^uint64(0))
	return p.touch(slot, dst.Addr, len(head)+len(body), fabric.RemoteWrite, func(memory []byte) {
		copy(memory[copy(memory, head):], body)
	})
}

// check reports whether r is open for writing.
func (p *peerMemory) check(r fabric.Remote) error {
	slot := p.segment.slotOf(r.Key)
	if !opens(slot.state.Load(), r.Key) {
		return fabric.ErrAccess
	}
	return p.touch(slot, r.Addr, int(r.Length), fabric.RemoteWrite, func([]byte) {})
}

// touch calls use with a range of a grant, reading each field of slot once.
func (p *peerMemory) touch(slot *grantSlot, address uint64, length int, right fabric.Rights, use func([]byte)) error {
	offset, grantBytes := slot.offset.Load(), uint64(slot.length.Load())
	rights, id := fabric.Rights(slot.rights.Load()), slot.share.Load()
	p.mu.RLock()
	defer p.mu.RUnlock()
	memory := p.byID[id]
	if rights&right == 0 || !within(offset, grantBytes, uint64(len(memory))) ||
		!within(address-offset, uint64(length), grantBytes) {
		return fabric.ErrAccess
	}
	// This end's side of a copy may be a mapped store, which can fault.
	return offheap.Guard(func() { use(memory[address:][:length]) })
}
