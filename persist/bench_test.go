package persist

import (
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
)

func heapBytes() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// measureScale fills a store on tmpfs with so many things, and reports the heap
// that each takes, the longest write during a metadata snapshot, and the time to open:
// from the metadata snapshot alone, and with 3/8 of the journal to replay too.
func measureScale(b *testing.B, count int, sizeBytes int64, adder func(*bench) func(added int) int) {
	for b.Loop() {
		before := heapBytes()
		s := formatBench(b, newDevice(b, testenv.TmpfsDir(b), sizeBytes), FormatOptions{})
		writer := s.create("writer")
		s.Export = s.In(Request{Unstable: true})
		start, add, longestAdd := time.Now(), adder(s), time.Duration(0)
		for added := 0; added < count; {
			began := time.Now()
			added += add(added)
			longestAdd = max(longestAdd, time.Since(began))
		}
		b.ReportMetric(longestAdd.Seconds()*1000, "longest-add-ms")
		b.ReportMetric(float64(time.Since(start).Nanoseconds())/float64(count), "ns/add")
		s.store.idle()
		b.ReportMetric(float64(s.store.Stats().JournalStalls), "journal-stalls")
		b.ReportMetric((heapBytes()-before)/float64(count), "heap-B/each")

		var stall time.Duration
		done := make(chan struct{})
		go func() { s.store.snapshotNow(); close(done) }()
		for batch, running := vfs.NewBatch(make([]byte, 64), 0), true; running; {
			start := time.Now()
			ok(b, errorOf(writer.Write(batch)))
			stall = max(stall, time.Since(start))
			select {
			case <-done:
				running = false
			case <-time.After(100 * time.Microsecond):
			}
		}
		b.ReportMetric(stall.Seconds()*1000, "stall-ms")

		s = timeOpen(b, s, "open-s")
		b.ReportMetric((heapBytes()-before)/float64(count), "reopened-heap-B/each")

		s.Export = s.In(Request{Unstable: true})
		for j, h := s.store.journal, s.at("writer"); j.Head()-s.store.super.MetaSnapshot.Position < s.store.super.Layout.JournalBytes*3/8; {
			ok(b, errorOf(s.SetAttr(root, h, vfs.Change{Fields: vfs.SetMtimeNow})))
		}
		s = timeOpen(b, s, "open-replay-s")
		ok(b, s.store.Close())
		s.store.state = nil
	}
}

func timeOpen(b *testing.B, s *bench, unit string) *bench {
	ok(b, s.store.Close())
	s.store.state = nil // the test's cleanup keeps the store
	runtime.GC()
	start := time.Now()
	again := openBench(b, s.medium, Options{})
	b.ReportMetric(time.Since(start).Seconds(), unit)
	return again
}

// atTwoSizes shows how the figures grow with the count.
func atTwoSizes(b *testing.B, count int, bytesEach int64, adder func(*bench) func(added int) int) {
	for _, count := range []int{count / 4, count} {
		b.Run(fmt.Sprint(count), func(b *testing.B) { measureScale(b, count, int64(count)*bytesEach+64<<20, adder) })
	}
}

// Each file has a 20-byte name and one extent.
func BenchmarkManyFiles(b *testing.B) {
	atTwoSizes(b, testenv.Number(b, "CRFS_FILES", 1_000_000), 1400, func(s *bench) func(int) int {
		var dir vfs.Handle
		batch := vfs.NewBatch([]byte("data"), 0)
		return func(added int) int {
			if added%1000 == 0 {
				dir = s.mkdir(fmt.Sprint("step-", added))
			}
			f, _, err := s.Create(root, dir, fmt.Sprintf("rank-%010d.ckpt", added), 0o644, vfs.Write)
			ok(b, err)
			ok(b, errorOf(f.Write(batch)))
			ok(b, f.Close(vfs.Complete))
			return 1
		}
	})
}

// Four writers take turns to send their records of one strided file.
func BenchmarkManyExtents(b *testing.B) {
	const writers, runs = 4, 64
	atTwoSizes(b, testenv.Number(b, "CRFS_EXTENTS", 20_000_000), 140, func(s *bench) func(int) int {
		f := s.create("strided")
		batch := vfs.Batch{Runs: slices.Repeat([]vfs.Run{{Length: 1, Sum: vfs.Sum([]byte{0})}}, runs), Data: make([]byte, runs)}
		return func(added int) int {
			turn := added / runs
			for i := range batch.Runs {
				batch.Runs[i].Offset = int64((turn/writers*runs+i)*writers+turn%writers) * 47_008
			}
			ok(b, errorOf(f.Write(batch)))
			return runs
		}
	})
}

func BenchmarkDurableWrite(b *testing.B) {
	for _, length := range []int{4 << 10, 2 << 20} {
		b.Run(fmt.Sprint(length), func(b *testing.B) {
			s := formatBench(b, newDevice(b, testenv.TmpfsDir(b), 256<<20), FormatOptions{})
			f, batch := s.create("file"), vfs.NewBatch(testenv.Bytes(1, length), 0)
			b.SetBytes(int64(length))
			b.ReportAllocs()
			for b.Loop() {
				if _, err := f.Write(batch); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
