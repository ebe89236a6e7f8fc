package shm

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/offheap"
)

// acceptor is the end that does every copy. It is its own domain.
type acceptor struct {
	*conn
	peer peerMemory

	grantsMu sync.Mutex
	keys     keys
	grants   []grant // by slot
	inUse    uint32  // the key of the operation under way, if any
	unused   sync.Cond
}

// grant is memory of the acceptor. Nothing about it is in the segment.
type grant struct {
	memory  []byte
	rights  fabric.Rights
	persist fabric.PersistFunc
}

// grantAddress is where every grant of an acceptor starts. Its real address is
// none of the peer's business.
const grantAddress = 1 << 32

var errNoPersist = errors.New("a grant with RemotePersist needs a persist function")

func newAcceptor(c *conn) *acceptor {
	a := &acceptor{conn: c, keys: newKeys()}
	a.peer.segment, a.peer.byID = c.segment, map[uint32][]byte{}
	a.unused.L = &a.grantsMu
	c.role = a
	go c.watch()
	return a
}

func (a *acceptor) Domain() fabric.Domain { return a }
func (a *acceptor) Traits() fabric.Traits { return fabric.Traits{AnyMemory: true} }

func (a *acceptor) Register(context.Context, []byte) (fabric.Region, error) { return noRegion{}, nil }

type noRegion struct{}

func (noRegion) Deregister() error { return nil }

func (a *acceptor) Read(_ context.Context, dst fabric.Local, src fabric.Remote) error {
	a.counters.Reads.Add(1)
	return a.operate(len(dst.Bytes), src, func() error { return a.peer.read(dst.Bytes, src) })
}

func (a *acceptor) Write(_ context.Context, dst fabric.Remote, src fabric.Local) error {
	a.counters.Writes.Add(1)
	return a.operate(len(src.Bytes), dst, func() error { return a.peer.write(dst, nil, src.Bytes) })
}

func (a *acceptor) WriteImmediate(ctx context.Context, dst fabric.Remote, head []byte, body fabric.Local, immediate uint32) error {
	if err := fabric.CheckMessage(len(head), a.messageBytes); err != nil {
		return err
	}
	a.counters.Writes.Add(1)
	sizeBytes := len(head) + len(body.Bytes)
	return a.operate(sizeBytes, dst, func() error {
		if err := a.peer.write(dst, head, body.Bytes); err != nil {
			return err
		}
		_, err := a.post(ctx, record{kind: recordNotice, immediate: immediate, remote: fabric.Remote{Length: uint32(sizeBytes)}})
		return err
	})
}

func (a *acceptor) Flush(_ context.Context, r fabric.Remote, level fabric.FlushLevel) error {
	a.counters.Flushes.Add(1)
	return a.operate(0, r, func() error {
		if level == fabric.Persistent {
			return fabric.ErrAccess // a dialler cannot grant it
		}
		return a.peer.check(r)
	})
}

// operate runs one of this end's own operations, on the calling goroutine.
func (a *acceptor) operate(sizeBytes int, r fabric.Remote, run func() error) error {
	if err := fabric.CheckFits(sizeBytes, r); err != nil {
		return err
	}
	if err := a.Enter(); err != nil {
		return err
	}
	defer a.Leave()
	if err := run(); err != nil {
		return a.fail(err)
	}
	a.counters.CopiedBytes.Add(uint64(sizeBytes))
	return nil
}

func (a *acceptor) Grant(memory fabric.Local, rights fabric.Rights, persist fabric.PersistFunc) (fabric.Remote, error) {
	if err := fabric.CheckGrant(memory.Bytes); err != nil {
		return fabric.Remote{}, err
	}
	if rights&fabric.RemotePersist != 0 && persist == nil {
		return fabric.Remote{}, errNoPersist
	}
	if err := a.Enter(); err != nil {
		return fabric.Remote{}, err
	}
	defer a.Leave()
	a.grantsMu.Lock()
	defer a.grantsMu.Unlock()
	key, err := a.keys.take()
	if err != nil {
		return fabric.Remote{}, err
	}
	if int(key%grantSlots) == len(a.grants) {
		a.grants = append(a.grants, grant{})
	}
	a.grants[key%grantSlots] = grant{memory.Bytes, rights, persist}
	a.counters.Grants.Add(1)
	return fabric.Remote{Key: key, Addr: grantAddress, Length: uint32(len(memory.Bytes))}, nil
}

func (a *acceptor) Revoke(key uint32) {
	a.grantsMu.Lock()
	defer a.grantsMu.Unlock()
	if a.keys.put(key) {
		a.grants[key%grantSlots] = grant{}
		a.counters.Grants.Add(-1)
	}
	for key != 0 && a.inUse == key {
		a.unused.Wait()
	}
}

func (a *acceptor) fence() error {
	a.grantsMu.Lock()
	a.counters.Grants.Add(-int64(a.keys.count()))
	a.keys, a.grants = keys{}, nil
	a.grantsMu.Unlock()
	return a.peer.removeAll()
}

func (a *acceptor) handleControl(m control, fd int) error {
	switch m.kind {
	case controlShare:
		return a.socket.send(control{kind: controlShared, value: uint32(a.peer.add(m.value, fd))}, noFile)
	case controlUnshare:
		return a.peer.remove(m.value)
	default:
		return errProtocol
	}
}

// execute carries out one of the dialler's operations.
func (a *acceptor) execute(r record, inlineAt uint64) error {
	switch r.kind {
	case recordRead:
		return a.withGrant(r.remote, fabric.RemoteRead, func(memory []byte, _ grant) error {
			a.counters.CopiedBytes.Add(uint64(len(memory)))
			return a.peer.write(r.local, nil, memory)
		})
	case recordWrite:
		return a.place(r, inlineAt)
	case recordWriteImmediate:
		if err := a.place(r, inlineAt); err != nil {
			return err
		}
		return a.deliverNotice(r.immediate, r.remote.Length)
	case recordFlushVisible:
		return a.withGrant(r.remote, fabric.RemoteWrite, func([]byte, grant) error { return nil })
	case recordFlushPersistent:
		return a.withGrant(r.remote, fabric.RemotePersist, func(memory []byte, g grant) error {
			if err := g.persist(int(r.remote.Addr-grantAddress), len(memory)); err != nil {
				return fmt.Errorf("flush to persistence: %w", err)
			}
			return nil
		})
	default:
		return errProtocol
	}
}

// place carries out a WRITE: first the inline bytes, then the dialler's memory.
func (a *acceptor) place(r record, inlineAt uint64) error {
	if r.inlineBytes > r.remote.Length {
		return errProtocol
	}
	return a.withGrant(r.remote, fabric.RemoteWrite, func(memory []byte, _ grant) error {
		a.counters.CopiedBytes.Add(uint64(len(memory)))
		if err := offheap.Guard(func() { a.in.get(memory[:r.inlineBytes], inlineAt) }); err != nil {
			return err
		}
		return a.peer.read(memory[r.inlineBytes:], r.local)
	})
}

// withGrant calls use with the memory that r names, and holds off its Revoke
// meanwhile. As on a device, an empty READ or WRITE needs no key.
func (a *acceptor) withGrant(r fabric.Remote, right fabric.Rights, use func([]byte, grant) error) error {
	if r.Length == 0 && right != fabric.RemotePersist {
		return nil
	}
	var g grant
	a.grantsMu.Lock()
	if a.keys.isLive(r.Key) {
		g = a.grants[r.Key%grantSlots]
	}
	a.inUse = r.Key
	a.grantsMu.Unlock()
	defer func() {
		a.grantsMu.Lock()
		a.inUse = 0
		a.grantsMu.Unlock()
		a.unused.Broadcast()
	}()
	offset := r.Addr - grantAddress
	if g.rights&right == 0 || !within(offset, uint64(r.Length), uint64(len(g.memory))) {
		return fabric.ErrAccess
	}
	return use(g.memory[offset:][:r.Length], g)
}
