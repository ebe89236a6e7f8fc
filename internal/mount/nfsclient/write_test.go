package nfsclient

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

func TestPiecesLeaveWhatTheRunsWould(t *testing.T) {
	random := testenv.Rand(t)
	for range 2000 {
		var batch vfs.Batch
		var want, got [64]byte
		for i := range 1 + random.IntN(8) {
			run := vfs.Run{Offset: random.Int64N(40), Length: 1 + random.Uint32N(20)}
			for offset := run.Offset; offset < run.End(); offset++ {
				want[offset] = byte(i*32) + byte(offset-run.Offset) + 1
			}
			batch.Runs, batch.Data = append(batch.Runs, run), append(batch.Data, want[run.Offset:run.End()]...)
		}
		end := int64(0)
		for _, p := range split(piecesOf(batch), 16) {
			if p.offset < end || len(p.data) == 0 || len(p.data) > 16 {
				t.Fatalf("%v gives a piece of %d bytes at %d, after one that ends at %d", batch.Runs, len(p.data), p.offset, end)
			}
			copy(got[p.offset:], p.data)
			end = p.end()
		}
		if got != want {
			t.Fatalf("%v:\n got %v\nwant %v", batch.Runs, got, want)
		}
	}
}

func TestTransfersAreAsLargeAsTheServerAllows(t *testing.T) {
	f := newFiler(t)
	f.on(nfs3.ProcFSInfo, func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		amend(req, serve, new(nfs3.FSInfoResult), func(r *nfs3.FSInfoResult) { r.Write.MaxBytes, r.Read.PreferredBytes = 256<<10, 2<<20 })
	})
	fs, data := f.mount(), string(testenv.Bytes(1, 1<<20))
	file, _ := create(t, fs, fs.Root(), "large", data)
	equal(t, "WRITEs and COMMITs for 16 adjacent runs", fmt.Sprint(fs.Stats().Writes, fs.Stats().Commits), "4 1")
	equal(t, "contents", contents(t, file) == data, true)
	equal(t, "READs for 4 MiB", fs.Stats().Reads, 4)
	create(t, fs, fs.Root(), "small", data[:200_000])
	equal(t, "with one more that is stable", fmt.Sprint(fs.Stats().Writes, fs.Stats().Commits), "5 1")
}

func TestWritesTravelTogether(t *testing.T) {
	f := newFiler(t)
	fs := f.mount()
	var arrived sync.WaitGroup
	arrived.Add(3)
	f.on(nfs3.ProcWrite, func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		arrived.Done()
		arrived.Wait() // one at a time would never finish
		serve(req)
	})
	create(t, fs, fs.Root(), "file", string(make([]byte, 3<<20)))
}

func TestWriteOutlivesARestartBeforeItsCommit(t *testing.T) {
	for crashes, rewrites := range map[int32]uint64{1: 3, 2: 6} {
		f := newFiler(t)
		fs, data := f.mount(), string(testenv.Bytes(1, 3<<20))
		var commits atomic.Int32
		f.on(nfs3.ProcCommit, func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
			// Each crash makes the COMMIT come again, and that one is served.
			if n := commits.Add(1); n%2 == 1 && n < 2*crashes {
				f.cutPower()
			} else {
				serve(req)
			}
		})
		file, _ := create(t, fs, fs.Root(), "file", data)
		f.cutPower()
		equal(t, "contents", contents(t, file) == data, true)
		equal(t, "rewrites", fs.Stats().Rewrites, rewrites)
	}
}

func TestWriteNeverHidesAFailure(t *testing.T) {
	answer := func(result nfs3.Result) hook {
		return func(req *oncrpc.Request, _ func(*oncrpc.Request)) { reply(req, result) }
	}
	for what, c := range map[string]struct {
		procedure uint32
		hook      hook
		want      syscall.Errno
	}{
		"a full disk":             {nfs3.ProcWrite, answer(&nfs3.WriteResult{Status: nfs3.ErrNoSpace}), syscall.ENOSPC},
		"a quota found at commit": {nfs3.ProcCommit, answer(&nfs3.CommitResult{Status: nfs3.ErrDQuot}), syscall.EDQUOT},
		"no progress":             {nfs3.ProcWrite, answer(&nfs3.WriteResult{}), syscall.EIO},
		"more than was sent":      {nfs3.ProcWrite, answer(&nfs3.WriteResult{Count: 9}), syscall.EIO},
		"never committed":         {nfs3.ProcWrite, answer(&nfs3.WriteResult{Count: 1, Verifier: 1}), syscall.EIO},
		"a truncated reply":       {nfs3.ProcWrite, answer(&nfs3.WCCResult{}), syscall.EIO},
	} {
		f := newFiler(t)
		fs := f.mount()
		file, _ := create(t, fs, fs.Root(), "file", "")
		f.on(c.procedure, c.hook)
		sum := vfs.Sum([]byte("x"))
		_, err := file.Write(vfs.Batch{Runs: []vfs.Run{{Offset: 0, Length: 1, Sum: sum}, {Offset: 9, Length: 1, Sum: sum}}, Data: []byte("xx")})
		equal(t, what, vfs.Errno(err), c.want)
	}
}

func TestReadRefusesAnEmptyAnswerBeforeTheEnd(t *testing.T) {
	f := newFiler(t)
	fs := f.mount()
	file, _ := create(t, fs, fs.Root(), "file", "data")
	f.on(nfs3.ProcRead, func(req *oncrpc.Request, _ func(*oncrpc.Request)) { reply(req, &nfs3.ReadResult{}) })
	_, err := file.Read(make([]byte, 4), 0)
	equal(t, "errno", vfs.Errno(err), syscall.EIO)
}

func TestADroppedCallIsSentAgain(t *testing.T) {
	f := newFiler(t)
	var fs *FS
	rig.Eventually(t, "a dial beats its short time-out", func() bool {
		fs, _ = Dial(t.Context(), []link.URL{f.url}, link.Options{Logger: quiet, StallTimeout: 100 * time.Millisecond})
		return fs != nil
	})
	var dropped atomic.Bool
	f.on(nfs3.ProcWrite, func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		if dropped.Swap(true) {
			serve(req)
		} else {
			<-t.Context().Done() // meanwhile the connection answers every probe
		}
	})
	file, _ := create(t, fs, fs.Root(), "file", "data")
	equal(t, "contents", contents(t, file), "data")
	must(t, fs.Close())
}

func TestJukeboxIsWaitedOutUntilClose(t *testing.T) {
	f := newFiler(t)
	fs := f.mount()
	var calls atomic.Int32
	stuck := make(chan struct{})
	f.on(nfs3.ProcWrite, func(req *oncrpc.Request, serve func(*oncrpc.Request)) {
		switch calls.Add(1) {
		case 4:
			serve(req)
			return
		case 6:
			close(stuck)
		}
		reply(req, &nfs3.WriteResult{Status: nfs3.ErrJukebox})
	})
	file, _ := create(t, fs, fs.Root(), "file", "data")
	equal(t, "contents", contents(t, file), "data")
	equal(t, "delays", fs.Stats().Delays, 3)

	failed := make(chan error)
	go func() {
		_, err := file.Write(vfs.NewBatch([]byte("more"), 0))
		failed <- err
	}()
	<-stuck
	must(t, fs.Close())
	equal(t, "ended by Close", errors.Is(<-failed, link.ErrClosed), true)
}
