package shm

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/sys/chans"
)

// dialler is the end that shares its memory, and asks the other to copy.
type dialler struct {
	*conn
	shares *shares

	keysMu sync.Mutex
	keys   keys
}

var errPersistAtDialler = errors.New("only the accepting end can grant a persistent FLUSH")

func newDialler(c *conn) *dialler {
	d := &dialler{conn: c, shares: newShares(c), keys: newKeys()}
	c.role = d
	go c.watch()
	return d
}

func (d *dialler) Domain() fabric.Domain { return d.shares }

func (d *dialler) Grant(memory fabric.Local, rights fabric.Rights, _ fabric.PersistFunc) (fabric.Remote, error) {
	if rights&fabric.RemotePersist != 0 {
		return fabric.Remote{}, errPersistAtDialler
	}
	if err := fabric.CheckGrant(memory.Bytes); err != nil {
		return fabric.Remote{}, err
	}
	share, offset, err := d.shares.locate(memory)
	if err != nil {
		return fabric.Remote{}, err
	}
	if err := d.Enter(); err != nil {
		return fabric.Remote{}, err
	}
	defer d.Leave()
	d.keysMu.Lock()
	key, err := d.keys.take()
	d.keysMu.Unlock()
	if err != nil {
		return fabric.Remote{}, err
	}
	slot, length := d.segment.slotOf(key), uint32(len(memory.Bytes))
	slot.offset.Store(offset)
	slot.length.Store(length)
	slot.share.Store(share)
	slot.rights.Store(uint32(rights))
	slot.state.Store(openState(key))
	d.counters.Grants.Add(1)
	return fabric.Remote{Key: key, Addr: offset, Length: length}, nil
}

func (d *dialler) Revoke(key uint32) {
	if d.Enter() != nil {
		d.AwaitFinish()
		return
	}
	defer d.Leave()
	d.keysMu.Lock()
	defer d.keysMu.Unlock()
	if !d.keys.isLive(key) {
		return
	}
	if slot := d.segment.slotOf(key); slot.state.And(^uint64(slotOpen))&slotWriters != 0 {
		d.keysMu.Unlock()
		d.awaitWriters(slot, key)
		d.keysMu.Lock()
	}
	if d.keys.put(key) {
		d.counters.Grants.Add(-1)
	}
}

// awaitWriters waits out the copies into a slot that is no longer open. The
// acceptor closes its socket only after its last copy.
func (d *dialler) awaitWriters(slot *grantSlot, key uint32) {
	runtime.Gosched()
	for pause := 20 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		state := slot.state.Load()
		if state&slotWriters == 0 || uint32(state>>32) != key || d.socket.peerGone() {
			return
		}
		time.Sleep(pause)
	}
}

func (d *dialler) fence() error {
	d.socket.hangUp()
	for _, key := range d.keys.live {
		if slot := d.segment.slotOf(key); key != 0 && slot.state.And(^uint64(slotOpen))&slotWriters != 0 {
			d.awaitWriters(slot, key)
		}
	}
	d.counters.Grants.Add(-int64(d.keys.count()))
	return nil
}

func (d *dialler) Read(ctx context.Context, dst fabric.Local, src fabric.Remote) error {
	d.counters.Reads.Add(1)
	return d.transfer(ctx, record{kind: recordRead, remote: src}, nil, dst, fabric.RemoteWrite)
}

func (d *dialler) Write(ctx context.Context, dst fabric.Remote, src fabric.Local) error {
	d.counters.Writes.Add(1)
	return d.transfer(ctx, record{kind: recordWrite, remote: dst}, nil, src, fabric.RemoteRead)
}

func (d *dialler) WriteImmediate(ctx context.Context, dst fabric.Remote, head []byte, body fabric.Local, immediate uint32) error {
	if err := fabric.CheckMessage(len(head), d.messageBytes); err != nil {
		return err
	}
	d.counters.Writes.Add(1)
	r := record{kind: recordWriteImmediate, remote: dst, immediate: immediate}
	return d.transfer(ctx, r, head, body, fabric.RemoteRead)
}

func (d *dialler) Flush(ctx context.Context, r fabric.Remote, level fabric.FlushLevel) error {
	d.counters.Flushes.Add(1)
	if level == fabric.Persistent {
		return d.operate(ctx, record{kind: recordFlushPersistent, remote: r}, nil)
	}
	return d.operate(ctx, record{kind: recordFlushVisible, remote: r}, nil)
}

// transfer opens local to the acceptor for as long as one operation takes.
func (d *dialler) transfer(ctx context.Context, r record, head []byte, local fabric.Local, rights fabric.Rights) (err error) {
	if err := fabric.CheckFits(len(head)+len(local.Bytes), r.remote); err != nil {
		return err
	}
	r.remote.Length = uint32(len(head) + len(local.Bytes))
	if len(local.Bytes) > 0 {
		if r.local, err = d.grantWhenFree(ctx, local, rights); err != nil {
			return err
		}
		defer d.Revoke(r.local.Key)
	}
	return d.operate(ctx, r, head)
}

func (d *dialler) grantWhenFree(ctx context.Context, local fabric.Local, rights fabric.Rights) (fabric.Remote, error) {
	for {
		remote, err := d.Grant(local, rights, nil)
		if !errors.Is(err, errNoKeys) {
			return remote, err
		}
		if !chans.Sleep(ctx.Done(), time.Millisecond) {
			return remote, d.fail(context.Cause(ctx))
		}
	}
}

// operate posts an operation, and waits until the acceptor has carried it out.
func (d *dialler) operate(ctx context.Context, r record, head []byte) error {
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Leave()
	end, err := d.post(ctx, r, head)
	if err == nil {
		err = d.awaitHead(ctx, end)
	}
	if err != nil {
		return d.fail(err)
	}
	return nil
}

func (d *dialler) execute(r record, _ uint64) error {
	if r.kind != recordNotice {
		return errProtocol
	}
	return d.deliverNotice(r.immediate, r.remote.Length)
}

func (d *dialler) handleControl(m control, _ int) error {
	if m.kind != controlShared {
		return errProtocol
	}
	select {
	case d.shares.results <- shareResult(m.value):
		return nil
	default:
		return errProtocol
	}
}
