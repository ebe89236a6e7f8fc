package server_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// bigJob is a server on tmpfs with two clients over TCP: one that asks for big
// operations, and another job's, which times small ones meanwhile.
type bigJob struct {
	*testing.B
	store     *persist.Store
	local     persist.Export // fills the store faster than a client could
	fs, other *remote.FS
	otherFile vfs.File
}

func newBigJob(b *testing.B, sizeBytes int64) *bigJob {
	processors := runtime.GOMAXPROCS(runtime.NumCPU() + 4) // as crfsd does
	b.Cleanup(func() { runtime.GOMAXPROCS(processors) })
	j := &bigJob{B: b}
	device, err := medium.Open(filepath.Join(testenv.TmpfsDir(b), "store"), medium.Options{SizeBytes: sizeBytes})
	j.must(err)
	b.Cleanup(func() { j.must(device.Close()) })
	j.must(persist.Format(device, persist.FormatOptions{}))
	host := inproc.Start(b, inproc.Options{Wrap: func(medium.Medium) medium.Medium { return device }})
	door := host.Door(link.TCP)
	dial := func() *remote.FS {
		fs, err := remote.Dial(b.Context(), []link.URL{door.URL}, remote.Options{Link: link.Options{Logger: inproc.Quiet}})
		j.must(err)
		b.Cleanup(func() { _ = fs.Close() }) // the figures are in
		return fs
	}
	j.store, j.fs, j.other = host.Store, dial(), dial()
	j.local, err = host.Store.Export("")
	j.must(err)
	j.local = j.local.In(persist.Request{Unstable: true})
	j.otherFile, _, err = j.other.Create(benchUser, j.other.Root(), "other", 0o644, vfs.Write)
	j.must(err)
	return j
}

var benchUser = vfs.Cred{UID: 1000, GID: 1000}

func (j *bigJob) must(err error) {
	j.Helper()
	if err != nil {
		j.Fatal(err)
	}
}

func (j *bigJob) mkdir(parent vfs.Handle, name string) vfs.Handle {
	entry, err := j.local.Make(benchUser, parent, name, vfs.Spec{Mode: syscall.S_IFDIR | 0o755})
	j.must(err)
	return entry.Handle
}

func (j *bigJob) put(dir vfs.Handle, name string, batches int, batch vfs.Batch) {
	f, _, err := j.local.Create(benchUser, dir, name, 0o644, vfs.Write)
	j.must(err)
	for written := range batches {
		for i := range batch.Runs {
			batch.Runs[i].Offset = int64(written*len(batch.Runs)+i) * int64(batch.Runs[i].Length)
		}
		_, err = f.Write(batch)
		j.must(err)
	}
	j.must(f.Close(vfs.Complete))
}

func (j *bigJob) ask(request vfs.CheckpointRequest) {
	_, err := j.fs.Checkpoint(benchUser, request)
	j.must(err)
}

// measure reports how long an operation takes, and the other client's worst
// stat and worst durable write of 4 KiB meanwhile.
func (j *bigJob) measure(name string, operation func()) {
	var done atomic.Bool
	var probes sync.WaitGroup
	probe := func(worst *time.Duration, call func() error) {
		for last := false; !last; time.Sleep(200 * time.Microsecond) {
			last = done.Load()
			began := time.Now()
			if err := call(); err != nil {
				j.Error(err)
				return
			}
			*worst = max(*worst, time.Since(began))
		}
	}
	var stat, write time.Duration
	batch := vfs.NewBatch(make([]byte, 4<<10), 0)
	probes.Go(func() {
		probe(&stat, func() error { _, err := j.other.Lookup(benchUser, j.other.Root(), "other"); return err })
	})
	probes.Go(func() { probe(&write, func() error { _, err := j.otherFile.Write(batch); return err }) })
	began := time.Now()
	operation()
	took := time.Since(began)
	done.Store(true)
	probes.Wait()
	j.Logf("%-9s took %7.1f ms; worst stat %5.1f ms, worst write %5.1f ms", name, took.Seconds()*1000, stat.Seconds()*1000, write.Seconds()*1000)
	j.ReportMetric(stat.Seconds()*1000, name+"-stat-ms")
	j.ReportMetric(write.Seconds()*1000, name+"-write-ms")
}

func BenchmarkManyFilesBesideAnotherClient(b *testing.B) {
	files := testenv.Number(b, "CRFS_FILES", 640_000)
	nameOf := func(i int) string { return fmt.Sprintf("rank-%010d.ckpt", i) }
	for b.Loop() {
		j := newBigJob(b, int64(files)*4000+256<<20)
		top := j.fs.Root()
		job := j.mkdir(top, "job")
		step := j.mkdir(job, "step-1")
		for i, batch := 0, vfs.NewBatch([]byte("data"), 0); i < files; i++ {
			j.put(step, nameOf(i), 1, batch)
		}
		j.measure("idle", func() { time.Sleep(time.Second) })
		j.measure("snapshot", func() { j.ask(vfs.CheckpointRequest{Op: vfs.OpSnapshot, Dir: step, Into: top, Name: "snapshot"}) })
		j.measure("commit", func() { j.ask(vfs.CheckpointRequest{Op: vfs.OpCommit, Dir: step}) })
		j.measure("restore", func() { j.ask(vfs.CheckpointRequest{Op: vfs.OpRestore, Dir: step, Into: top, Name: "restored"}) })
		j.measure("retention", func() {
			j.ask(vfs.CheckpointRequest{Op: vfs.OpSetPolicy, Dir: job, Policy: vfs.Policy{Keep: 1}})
			j.ask(vfs.CheckpointRequest{Op: vfs.OpCommit, Dir: j.mkdir(job, "step-2")})
			testenv.Await(b, "the old checkpoint is gone", func() bool {
				_, err := j.local.GetAttr(benchUser, step)
				return errors.Is(err, syscall.ESTALE)
			})
		})
		snapshot, err := j.fs.Lookup(benchUser, top, "snapshot")
		j.must(err)
		j.measure("rm", func() { // only the first unlink has more to do than any other
			for i := range min(files, 10_000) {
				j.must(j.fs.Unlink(benchUser, snapshot.Handle, nameOf(i)))
			}
		})
	}
}

func BenchmarkManyExtentsBesideAnotherClient(b *testing.B) {
	const runs = 1024
	extents := testenv.Number(b, "CRFS_EXTENTS", 16<<20) // as in a file of 1 TiB
	for b.Loop() {
		j := newBigJob(b, int64(extents)*300+256<<20)
		top := j.fs.Root()
		dir := j.mkdir(top, "step")
		j.put(dir, "huge", extents/runs, vfs.Batch{Runs: slices.Repeat([]vfs.Run{{Length: 1, Sum: vfs.Sum([]byte{0})}}, runs), Data: make([]byte, runs)})
		j.measure("snapshot", func() { j.ask(vfs.CheckpointRequest{Op: vfs.OpSnapshot, Dir: dir, Into: top, Name: "snapshot"}) })
		j.measure("rm", func() { j.must(j.fs.Unlink(benchUser, dir, "huge")) })
	}
}

func BenchmarkManyOpensBesideAnotherClient(b *testing.B) {
	const opens = 100_000
	for b.Loop() {
		j := newBigJob(b, 1<<30)
		id, err := j.store.NewSession(0, nil)
		j.must(err)
		for i := range uint64(opens) {
			_, _, err := j.local.In(persist.Request{Session: id, OpenID: i, Unstable: true}).Create(benchUser, j.fs.Root(), fmt.Sprint(i), 0o644, vfs.Write)
			j.must(err)
		}
		j.measure("expiry", func() { j.must(j.store.EndSession(id, vfs.Incomplete)) })
	}
}
