package datapath

import (
	"errors"
	"math/bits"
	"os"
	"syscall"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/sys/offheap"
	"github.com/crfs/crfs/internal/vfs"
)

// flushes returns the ways in which this connection may make directly placed
// data durable. There are none if it cannot place data at all.
func (c *Conn) flushes() crfsproto.Flush {
	if c.peer.Exposer == nil || !c.service.reachesStore(c.peer) {
		return 0
	}
	flushes := crfsproto.FlushByRequest
	if c.service.store.Medium().Info().Persistent {
		if c.service.config.ReadAfterWriteIsDurable {
			flushes |= crfsproto.FlushByRead
		}
		if c.peer.Exposer.NativeFlush() {
			flushes |= crfsproto.FlushNative
		}
	}
	return flushes
}

// Placement returns what to offer a client that attaches.
func (c *Conn) Placement() (flushes crfsproto.Flush, preferred bool) {
	flushes = c.flushes()
	if flushes&crfsproto.FlushNative != 0 && c.deviceRefusesToPersist() {
		flushes &^= crfsproto.FlushNative
	}
	info := c.service.store.Medium().Info()
	return flushes, flushes != 0 && (info.Persistent || info.Kind == medium.DevDAX)
}

// deviceRefusesToPersist finds out whether the kernel agrees that the store is
// persistent memory, which it says only when asked to register some.
func (c *Conn) deviceRefusesToPersist() bool {
	space, err := c.service.store.Reserve(os.Getpagesize())
	if err != nil {
		return false
	}
	defer space.Release()
	l := &placementLease{sizeBytes: os.Getpagesize(), space: space, flush: crfsproto.FlushNative}
	defer l.revoke()
	return c.exposeSpace(l, new(crfsproto.Lease)) != nil
}

// probeBytes is what a flush by read reads. It follows the lease's space, which
// may hold what others deleted and so is never readable itself.
const probeBytes = 8

func (c *Conn) exposeSpace(l *placementLease, granted *crfsproto.Lease) (err error) {
	memory := l.space.Bytes()[:l.sizeBytes]
	switch l.flush {
	case crfsproto.FlushNative:
		m, start := c.service.store.Medium(), l.space.Range().Offset
		granted.Remote, err = c.expose(l, memory, oncrpc.RemoteWrite|oncrpc.RemotePersist, func(offset, length int) error {
			if err := m.WriteBack(start+int64(offset), int64(length)); err != nil {
				return err
			}
			return m.Fence()
		})
		return err
	case crfsproto.FlushByRead:
		probe := l.space.Bytes()[l.sizeBytes:][:probeBytes]
		if err := offheap.Guard(func() { clear(probe) }); err != nil {
			return err
		}
		if granted.Probe, err = c.expose(l, probe, oncrpc.RemoteRead, nil); err != nil {
			return err
		}
	}
	granted.Remote, err = c.expose(l, memory, oncrpc.RemoteWrite, nil)
	return err
}

// expose opens memory to the peer for as long as the lease lasts.
func (c *Conn) expose(l *placementLease, memory []byte, rights oncrpc.Rights, persist func(offset, length int) error) (oncrpc.Remote, error) {
	window, err := c.peer.Exposer.Expose(memory, rights, persist)
	if err != nil {
		return oncrpc.Remote{}, err
	}
	l.windows = append(l.windows, window)
	return window.Remote(), nil
}

// Lease serves LEASE.
func (call *Call) Lease(want *crfsproto.Want) (xdr.Message, error) {
	granted, err := call.conn.leaseSpace(*want)
	if err != nil {
		call.conn.service.counters.leasesRefused.Add(1)
	}
	return &granted, err
}

func (c *Conn) leaseSpace(want crfsproto.Want) (granted crfsproto.Lease, err error) {
	if want.SizeBytes == 0 || want.SizeBytes > vfs.MaxBatchBytes ||
		bits.OnesCount8(uint8(want.Flush)) != 1 || want.Flush&c.flushes() == 0 {
		return granted, crfsproto.ErrNoLease
	}
	granted.ID, err = c.newLease(want.SizeBytes, func(l *placementLease) (err error) {
		l.flush = want.Flush
		reserveBytes := want.SizeBytes
		if l.flush == crfsproto.FlushByRead {
			reserveBytes += probeBytes
		}
		if l.space, err = c.service.store.Reserve(reserveBytes); err != nil {
			return err
		}
		return c.exposeSpace(l, &granted)
	})
	if err != nil {
		return crfsproto.Lease{}, err
	}
	return granted, nil
}

// Publish serves PUBLISH.
func (call *Call) Publish(args *crfsproto.Publish) (xdr.Message, error) {
	attr, err := call.publishLease(args)
	if err != nil {
		return nil, err
	}
	// Without a next lease the client asks for one when it needs it.
	next, _ := call.conn.leaseSpace(args.Next)
	return &crfsproto.Published{Outcome: call.files.Outcome(&args.Write, attr), Next: next}, nil
}

// publishLease makes the start of a lease part of a file.
func (call *Call) publishLease(args *crfsproto.Publish) (vfs.Attr, error) {
	l := call.conn.takeLease(args.Lease)
	if l == nil {
		return vfs.Attr{}, crfsproto.ErrNoLease
	}
	defer call.conn.endLease(l)
	// Bytes that the peer can still change are not worth checking.
	l.revoke()
	if l.space == nil || args.Write.PayloadBytes > l.sizeBytes {
		return vfs.Attr{}, vfs.Errorf(syscall.EINVAL, "the lease does not hold %d written bytes", args.Write.PayloadBytes)
	}
	file, err := call.fileToWrite(&args.Write)
	if err != nil {
		return vfs.Attr{}, err
	}
	// The operator vouches for a device's writes. On shm this CPU made them.
	flushed := l.flush == crfsproto.FlushNative || l.flush == crfsproto.FlushByRead && call.conn.peer.Transport == "rdma"
	attr, err := file.Commit(l.space, 0, args.Write.Runs, flushed)
	if errors.Is(err, vfs.ErrChecksum) {
		// Or a peer that wrote nothing could go on guessing at what others deleted.
		err = errors.Join(err, offheap.Guard(func() { clear(l.space.Bytes()) }))
	}

	counters := &call.conn.service.counters
	counters.wrote(&counters.directWriteBytes, args.Write.PayloadBytes, err)
	if err == nil {
		counters.flushesBy(l.flush).Add(1)
	}
	return attr, err
}

// Locate serves LOCATE.
func (call *Call) Locate(args *crfsproto.Locate) (xdr.Message, error) {
	c := call.conn
	c.releaseLeases(args.Done...)
	file, err := call.files.FileToRead(&args.Range)
	if err != nil {
		return nil, err
	}
	if c.flushes() == 0 {
		return nil, crfsproto.ErrNoLease
	}
	var results crfsproto.Located
	results.Lease, err = c.newLease(args.Length, func(l *placementLease) (err error) {
		if l.pinned, err = file.Locate(args.Offset, args.Length, crfsproto.MaxReadRuns); err != nil {
			return err
		}
		return c.exposeLocated(l, args.Offset, &results)
	})
	if err != nil {
		call.conn.service.counters.leasesRefused.Add(1)
	}
	return &results, err
}

// exposeLocated opens to the peer exactly the bytes of the file that l pins.
func (c *Conn) exposeLocated(l *placementLease, offset int64, results *crfsproto.Located) error {
	spans := spansOf(l.pinned, offset)
	if len(spans) > crfsproto.MaxPieces {
		return errors.New("the bytes lie in too many places")
	}
	memory, exposedBytes := c.service.store.Medium().Memory(), int64(0)
	for _, span := range spans {
		if span.isHole() {
			results.Pieces = append(results.Pieces, crfsproto.Piece{Remote: oncrpc.Remote{Length: uint32(span.Length)}})
			continue
		}
		checks, err := span.checks(memory)
		if err != nil {
			return err
		}
		remote, err := c.expose(l, span.bytes(memory), oncrpc.RemoteRead, nil)
		if err != nil {
			return err
		}
		results.Pieces = append(results.Pieces, crfsproto.Piece{Remote: remote, Checks: checks})
		exposedBytes += span.Length
	}
	results.End = max(offset, l.pinned.End) >= l.pinned.Attr.Size
	c.service.counters.directReadBytes.Add(uint64(exposedBytes))
	return nil
}

// Release serves RELEASE.
func (call *Call) Release(args *crfsproto.Release) (xdr.Message, error) {
	call.conn.releaseLeases(args.Done...)
	return nil, nil
}
