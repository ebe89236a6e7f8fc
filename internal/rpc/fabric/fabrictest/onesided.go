package fabrictest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/testenv"
)

const readWrite = fabric.RemoteRead | fabric.RemoteWrite

// Nobody is in Receive at the far end: one-sided operations need no help.
func testReadAndWrite(t *testing.T, from, to End) {
	const sizeBytes = 200_003
	want := testenv.Bytes(1, sizeBytes+2*pageBytes)
	target, local := to.Registered(want), from.Registered(make([]byte, sizeBytes+1))
	remote := to.Open(Part(target, 4001, sizeBytes), readWrite)
	for i, r := range [][2]int{{0, sizeBytes}, {0, 1}, {sizeBytes - 1, 1}, {777, 9000}, {5, 0}} {
		offset, data := r[0], testenv.Bytes(uint64(i+2), r[1])
		piece, at := Part(local, 1, len(data)), remote.Slice(offset, len(data))
		copy(piece.Bytes, data)
		Must(t, from.Write(Context(t), at, piece))
		clear(piece.Bytes)
		Must(t, from.Read(Context(t), piece, at))
		mustEqual(t, "what was read back", piece.Bytes, data)
		copy(want[4001+offset:], data)
		mustEqual(t, "the target", target.Bytes, want)
	}
}

func testWriteImmediate(t *testing.T, from, to End) {
	data := testenv.Bytes(1, 30_000)
	target, source := to.Registered(make([]byte, len(data))), from.Registered(data)
	remote := to.Open(target, fabric.RemoteWrite)
	for i, sizes := range [][2]int{{100, 20_000}, {messageBytes, 0}, {0, 30_000}, {0, 0}} {
		clear(target.Bytes)
		written, immediate := sizes[0]+sizes[1], 0x01020304+uint32(i)
		from.Say([]byte("before"))
		Must(t, from.WriteImmediate(Context(t), remote, data[:sizes[0]], Part(source, sizes[0], sizes[1]), immediate))
		from.Say([]byte("after"))
		to.Expect([]byte("before"))
		if m := to.Next(); !m.WasWrite || m.Immediate != immediate || m.WrittenBytes != written || len(m.Bytes) != 0 {
			t.Fatalf("got notice %+v, want immediate %d and %d bytes", m, immediate, written)
		}
		mustEqual(t, "the written range", target.Bytes[:written], data[:written])
		mustEqual(t, "the rest", target.Bytes[written:], make([]byte, len(data)-written))
		to.Expect([]byte("after"))
	}
}

// A message that follows overlapping writes finds the last of them in place.
func testWritesInOrder(t *testing.T, from, to End) {
	const sizeBytes = 16 << 10
	data := testenv.Bytes(1, sizeBytes+16)
	target, source := to.Registered(make([]byte, sizeBytes)), from.Registered(data)
	remote := to.Open(target, fabric.RemoteWrite)
	for round := 0; round < 16; round += 2 {
		Must(t, from.Write(Context(t), remote, Part(source, round, sizeBytes)))
		Must(t, from.Write(Context(t), remote, Part(source, round+1, sizeBytes)))
		from.Say([]byte("written"))
		to.Expect([]byte("written"))
		mustEqual(t, "the target", target.Bytes, data[round+1:][:sizeBytes])
	}
}

// More workers than any queue is deep, each with grants that come and go.
func testConcurrentWork(t *testing.T, from, to End) {
	const workers, sizeBytes = 80, 3000
	target, local := to.Registered(make([]byte, workers*sizeBytes)), from.Registered(make([]byte, workers*sizeBytes))
	group, ctx := errgroup.WithContext(Context(t))
	for w := range workers {
		group.Go(func() error {
			mine, data := Part(local, w*sizeBytes, sizeBytes), testenv.Bytes(uint64(w), sizeBytes)
			remote, err := to.Grant(Part(target, w*sizeBytes, sizeBytes), readWrite, nil)
			if err != nil {
				return err
			}
			defer to.Revoke(remote.Key)
			copy(mine.Bytes, data)
			err = from.Write(ctx, remote, mine)
			clear(mine.Bytes)
			if err = errors.Join(err, from.Read(ctx, mine, remote)); err == nil && !bytes.Equal(mine.Bytes, data) {
				err = fmt.Errorf("worker %d read back other bytes", w)
			}
			return err
		})
	}
	Must(t, group.Wait())
}

// Grants that reuse what revoked ones left each open their own range.
func testGrantsReused(t *testing.T, from, to End) {
	source, got := to.Registered([]byte{0, 1, 2, 3}), from.Registered(make([]byte, 1))
	for range 3 {
		var remotes [4]fabric.Remote
		for i := range remotes {
			remotes[i] = to.Open(Part(source, i, 1), fabric.RemoteRead)
		}
		for i, remote := range remotes {
			Must(t, from.Read(Context(t), got, remote))
			mustEqual(t, "what was read", got.Bytes, []byte{byte(i)})
			to.Revoke(remote.Key)
		}
	}
}

func testFlushVisible(t *testing.T, from, to End) {
	data := testenv.Bytes(1, 5000)
	target := to.Registered(make([]byte, len(data)))
	remote := to.Open(target, fabric.RemoteWrite)
	Must(t, from.Write(Context(t), remote, from.Registered(data)))
	if !from.NativeFlush() {
		MustBe(t, from.Flush(Context(t), remote, fabric.Visible), errors.ErrUnsupported)
		Must(t, from.Err())
		return
	}
	Must(t, from.Flush(Context(t), remote, fabric.Visible))
	mustEqual(t, "the target", target.Bytes, data)
	MustBe(t, from.Flush(Context(t), remote, fabric.Persistent), fabric.ErrAccess)
}

// violation is an access that must fail. It is aimed at a grant with rights, in
// the middle of a larger region.
type violation struct {
	rights fabric.Rights
	write  bool
	aim    func(to End, granted fabric.Remote, memory fabric.Local) fabric.Remote
}

func asGranted(_ End, r fabric.Remote, _ fabric.Local) fabric.Remote { return r }

func revoked(to End, r fabric.Remote, _ fabric.Local) fabric.Remote {
	to.Revoke(r.Key)
	return r
}

func superseded(to End, r fabric.Remote, memory fabric.Local) fabric.Remote {
	to.Revoke(r.Key)
	to.Open(memory, readWrite)
	return r
}

func changed(keyBits uint32, addrBytes int64) func(End, fabric.Remote, fabric.Local) fabric.Remote {
	return func(_ End, r fabric.Remote, _ fabric.Local) fabric.Remote {
		return fabric.Remote{Key: r.Key ^ keyBits, Addr: r.Addr + uint64(addrBytes), Length: r.Length}
	}
}

var violations = map[string]violation{
	"WriteBadKey":      {readWrite, true, changed(0x40001, 0)},
	"ReadBadKey":       {readWrite, false, changed(0x40000, 0)},
	"WriteRevoked":     {readWrite, true, revoked},
	"ReadRevoked":      {readWrite, false, revoked},
	"WriteSuperseded":  {readWrite, true, superseded},
	"WritePastEnd":     {readWrite, true, changed(0, 1)},
	"ReadPastEnd":      {readWrite, false, changed(0, 1)},
	"WriteBeforeStart": {readWrite, true, changed(0, -1)},
	"ReadFarAway":      {readWrite, false, changed(0, -1<<62)},
	"WriteReadOnly":    {fabric.RemoteRead, true, asGranted},
	"ReadWriteOnly":    {fabric.RemoteWrite, false, asGranted},
}

func testViolation(t *testing.T, from, to End, v violation) {
	secret, blank := testenv.Bytes(1, 3*pageBytes), make([]byte, 500)
	target, local := to.Registered(secret), from.Registered(blank)
	granted := Part(target, pageBytes+100, len(blank))
	remote := v.aim(to, to.Open(granted, v.rights), granted)
	if v.write {
		MustBe(t, from.Write(Context(t), remote, local), fabric.ErrAccess)
	} else {
		MustBe(t, from.Read(Context(t), local, remote), fabric.ErrAccess)
	}
	MustBe(t, from.AwaitEnd(), fabric.ErrAccess)
	_ = to.AwaitEnd()
	mustEqual(t, "the target", target.Bytes, secret)
	mustEqual(t, "the local memory", local.Bytes, blank)
}

func testKeyOfAnotherConn(t *testing.T, s Subject) {
	n := s.Listen(t, Roomy)
	for _, fromDialler := range []bool{true, false} {
		rightful, owner := n.Connect(Roomy)
		other, otherPeer := n.Connect(Roomy)
		if !fromDialler {
			rightful, owner, other, otherPeer = owner, rightful, otherPeer, other
		}
		target := owner.Registered([]byte("original"))
		remote := owner.Open(target, readWrite)
		otherPeer.Open(otherPeer.Register(target.Bytes), readWrite) // the same range, under its own key
		MustBe(t, other.Write(Context(t), remote, other.Registered([]byte("trespass"))), fabric.ErrAccess)
		copied := rightful.Registered(make([]byte, 8))
		Must(t, rightful.Read(Context(t), copied, remote))
		mustEqual(t, "the target", copied.Bytes, []byte("original"))
	}
}

func testRevokeInFlight(t *testing.T, from, to End) {
	testFence(t, from, to, func(key uint32) { to.Revoke(key) })
}

func testCloseInFlight(t *testing.T, from, to End) {
	testFence(t, from, to, func(uint32) { Must(t, to.Close()) })
}

// testFence calls fence under a stream of writes, none of which may land after.
func testFence(t *testing.T, from, to End, fence func(key uint32)) {
	const writers, sizeBytes = 3, 256 << 10
	target, source := to.Registered(make([]byte, sizeBytes)), from.Registered(bytes.Repeat([]byte{1}, sizeBytes))
	remote := to.Open(target, fabric.RemoteWrite)
	flowing, failed := make(chan struct{}, 1), make(chan error, writers)
	ctx := Context(t)
	for range writers {
		go func() { failed <- writeUntilFailure(ctx, from, remote, source, flowing) }()
	}
	select {
	case <-flowing:
	case err := <-failed:
		t.Fatal(err)
	}
	fence(remote.Key)
	clear(target.Bytes)
	for range writers {
		MustBe(t, <-failed, fabric.ErrClosed)
	}
	Must(t, ctx.Err())
	mustEqual(t, "the fenced memory", target.Bytes, make([]byte, sizeBytes))
}

func writeUntilFailure(ctx context.Context, from End, dst fabric.Remote, src fabric.Local, flowing chan<- struct{}) error {
	for ctx.Err() == nil {
		if err := from.Write(ctx, dst, src); err != nil {
			return err
		}
		select {
		case flowing <- struct{}{}:
		default:
		}
	}
	return ctx.Err()
}
