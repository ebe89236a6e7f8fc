package remote_test

import (
	"bytes"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/transfer"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/server"
)

// sabotage turns the range that is to be flushed into the one that is.
type sabotage func(offset, length int) (int, int)

// badDevice carries out FLUSH wrongly, or lacks it.
type badDevice struct {
	oncrpc.Exposer
	spoil sabotage
}

func (d badDevice) NativeFlush() bool { return d.spoil != nil }

func (d badDevice) Expose(memory []byte, rights oncrpc.Rights, persist func(offset, length int) error) (oncrpc.Window, error) {
	if persist == nil {
		return d.Exposer.Expose(memory, rights, nil)
	}
	return d.Exposer.Expose(memory, rights, func(offset, length int) error { return persist(d.spoil(offset, length)) })
}

func withDevice(spoil sabotage) func(*oncrpc.Peer) {
	return func(peer *oncrpc.Peer) {
		asRoot(peer)
		peer.Exposer = badDevice{peer.Exposer, spoil}
	}
}

const placedBytes = 300_000

// badCPU writes placed data back wrongly.
type badCPU struct {
	medium.Medium
	spoil sabotage
}

func (m badCPU) WriteBack(offset, length int64) error {
	if length >= vfs.MaxRunBytes {
		from, n := m.spoil(int(offset), int(length))
		offset, length = int64(from), int64(n)
	}
	return m.Medium.WriteBack(offset, length)
}

func TestPlacedDataSurvivesAPowerCutOnlyByItsFlush(t *testing.T) {
	for _, mode := range []transfer.FlushMode{transfer.NativeFlush, transfer.ReadAfterWrite, transfer.FlushByRequest} {
		for fault, spoil := range map[string]sabotage{
			"sound":       func(offset, length int) (int, int) { return offset, length },
			"missing":     func(offset, _ int) (int, int) { return offset, 0 },
			"misdirected": func(offset, length int) (int, int) { return offset + 4096, length - 4096 },
		} {
			t.Run(fmt.Sprint(mode, " ", fault), func(t *testing.T) {
				if lost := filesLostToAPowerCut(t, mode, spoil); (lost == 0) != (fault == "sound") {
					t.Errorf("%d acknowledged files were lost", lost)
				}
			})
		}
	}
}

func filesLostToAPowerCut(t *testing.T, mode transfer.FlushMode, spoil sabotage) (lost int) {
	options := inproc.Options{SizeBytes: 32 << 20, Config: server.Config{ReadAfterWriteIsDurable: true}}
	if mode != transfer.NativeFlush {
		options.Wrap = func(m medium.Medium) medium.Medium { return badCPU{m, spoil} }
	}
	host := inproc.Start(t, options)
	door := host.Door(link.SHM)
	door.Disguise(withDevice(spoil))
	fs := dial(t, door, remote.Options{Placement: transfer.Direct, Flush: mode})
	files := make([]vfs.File, 3)
	for i := range files {
		files[i], _ = create(t, fs, fmt.Sprint(i), testenv.Bytes(uint64(i), placedBytes))
	}
	s := host.Server.Stats()
	flushes := map[transfer.FlushMode]uint64{transfer.NativeFlush: s.NativeFlushes, transfer.ReadAfterWrite: s.ReadFlushes, transfer.FlushByRequest: s.RequestedFlushes}
	if flushes[mode] != uint64(len(files)) || fs.Stats().FlushMode != string(mode) {
		t.Fatalf("the server counted the flushes %v, and the client says %q", flushes, fs.Stats().FlushMode)
	}

	host.PowerCut(testenv.Rand(t))
	host.Boot()
	for i, file := range files {
		got := make([]byte, placedBytes)
		if _, err := file.Read(got, 0); errors.Is(err, vfs.ErrChecksum) {
			lost++
		} else if err != nil || !bytes.Equal(got, testenv.Bytes(uint64(i), placedBytes)) {
			t.Errorf("file %d gave other bytes than were written: %v", i, err)
		}
	}
	return lost
}

// volatile is a mapped medium that is not persistent memory.
type volatile struct{ medium.Medium }

func (v volatile) Info() medium.Info {
	info := v.Medium.Info()
	info.Kind, info.Persistent = medium.Tmpfs, false
	return info
}

func TestTheFlushModeIsNegotiated(t *testing.T) {
	for name, c := range map[string]struct {
		tmpfs, oldDevice, declaredSafe bool
		options                        remote.Options
		want                           string // or "" for a refusal
	}{
		"both ends have FLUSH":   {want: "native"},
		"the server lacks it":    {oldDevice: true, want: "request"},
		"the platform is safe":   {oldDevice: true, declaredSafe: true, want: "read"},
		"tmpfs":                  {tmpfs: true, declaredSafe: true, want: "none"},
		"tmpfs, forced":          {tmpfs: true, declaredSafe: true, options: remote.Options{Placement: transfer.Direct}, want: "request"},
		"tmpfs, native demanded": {tmpfs: true, options: remote.Options{Flush: transfer.NativeFlush}},
		"an unsafe read":         {options: remote.Options{Flush: transfer.ReadAfterWrite}},
	} {
		t.Run(name, func(t *testing.T) {
			options := inproc.Options{SizeBytes: 32 << 20, Config: server.Config{ReadAfterWriteIsDurable: c.declaredSafe}}
			if c.tmpfs {
				options.Wrap = func(m medium.Medium) medium.Medium { return volatile{m} }
			}
			host := inproc.Start(t, options)
			door := host.Door(link.SHM)
			if c.oldDevice {
				door.Disguise(withDevice(nil))
			}
			fs, err := tryDial(t, c.options, door.URL)
			switch {
			case c.want == "" && (err == nil || host.Server.Stats().Sessions != 0):
				t.Errorf("Dial gave %v and left %d sessions, want a refusal and none", err, host.Server.Stats().Sessions)
			case c.want != "" && err != nil:
				t.Error(err)
			case c.want != "" && fs.Stats().FlushMode != c.want:
				t.Errorf("the flush mode is %q, want %q", fs.Stats().FlushMode, c.want)
			}
		})
	}
}

func TestLeasesComeWithCommitsAndGoBackWhenIdle(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	door := doorOf(host, link.SHM)
	var leaseCalls, releaseCalls atomic.Int32
	door.Intercept(func(req *oncrpc.Request, serve, _ func()) {
		switch req.Procedure {
		case crfsproto.ProcLease.Procedure():
			leaseCalls.Add(1)
		case crfsproto.ProcRelease.Procedure():
			releaseCalls.Add(1)
		}
		serve()
	})
	file, _ := create(t, dial(t, door, remote.Options{}), "f", nil)
	data := testenv.Bytes(1, placedBytes)
	for range 20 {
		check(t, write(file, data, 0))
	}
	holds(t, file, data)
	testenv.Await(t, "all leases are given back", func() bool { return host.Server.Stats().Leases == 0 })
	if leases, releases := leaseCalls.Load(), releaseCalls.Load(); leases == 0 || leases > releases {
		t.Errorf("20 writes took %d LEASE calls, with %d RELEASE calls between them", leases, releases)
	}
}

func TestWithoutALeaseDataGoesByChunks(t *testing.T) {
	host := inproc.Start(t, inproc.Options{Config: server.Config{Limits: server.Limits{LeaseBytes: placedBytes - 1}}})
	fs := dial(t, doorOf(host, link.SHM), remote.Options{Placement: transfer.Direct})
	data := testenv.Bytes(1, placedBytes)
	file, _ := create(t, fs, "f", data)
	holds(t, file, data)
	if s := fs.Stats(); s.LeasesRefused != 2 || s.SentWriteBytes != placedBytes || s.SentReadBytes != placedBytes {
		t.Errorf("the client counted %+v", s)
	}
}

func TestPlacementGivesWayWhenTheLinkFallsBackToTCP(t *testing.T) {
	host := inproc.Start(t, inproc.Options{})
	shm, tcp := doorOf(host, link.SHM), host.Door(link.TCP)
	fs, err := tryDial(t, remote.Options{Placement: transfer.Direct}, shm.URL, tcp.URL)
	check(t, err)
	onNext(shm, crfsproto.ProcPublish, func(*oncrpc.Request, func(), func()) { shm.Shut() })
	data := testenv.Bytes(1, placedBytes)
	file, _ := create(t, fs, "f", data)
	holds(t, file, data)
	if s := fs.Stats(); s.Link.URL != tcp.URL.String() || s.FlushMode != "none" {
		t.Errorf("the client is on %s with the flush mode %q", s.Link.URL, s.FlushMode)
	}
	testenv.Await(t, "the lost connection's lease is freed", func() bool { return host.Server.Stats().Leases == 0 })
}
