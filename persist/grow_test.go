package persist

import (
	"bytes"
	"log/slog"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
)

func TestGrowingSurvivesACrashAtEveryFence(t *testing.T) {
	t.Parallel()
	const oldBytes = 4 << 20
	for name, newBytes := range map[string]int64{"more zones": 16 << 20, "wider zones": 2 * maxZones * minZoneBytes * 9 / 16} {
		t.Run(name, func(t *testing.T) {
			small, data := newBench(t, sim.Disk, oldBytes), testenv.Bytes(1, 1<<20)
			ok(t, errorOf(small.create("folded").Write(inRuns(data, 0, 10_000))))
			small.store.foldAll(t)
			small.store.snapshotNow()
			small.put("journalled", data)
			refused(t, write(small.create("filler"), make([]byte, oldBytes), 0), syscall.ENOSPC)
			ok(t, small.store.Close())
			m, rng := newSim(t, sim.Disk, newBytes), testenv.Rand(t)
			overwrite(t, m, readMedium(t, small.medium, span(0, oldBytes)), 0)
			if Grow(m, oldBytes-1) == nil || Grow(m, newBytes+blockBytes) == nil {
				t.Fatal("the store shrank, or outgrew its medium")
			}
			g, err := PlanGrowth(m, newBytes)
			ok(t, err)
			equal(t, "widens zones", g.WidensZones, name == "wider zones")

			var images []*sim.Medium
			m.OnFence(func(int) bool {
				images = append(images, m.Crash(nil), m.Crash(rng), m.Crash(rng))
				return true
			})
			ok(t, Grow(m, newBytes))
			sizes := map[int64]bool{}
			for _, image := range images {
				pair, err := readSuperblocks(image)
				ok(t, err)
				sizes[pair.Layout.SizeBytes] = true
				ok(t, Grow(image, newBytes))
				b := openBench(t, image, Options{})
				b.put("large", make([]byte, oldBytes))
				b.holds("folded", data)
				b.holds("journalled", data)
				b.sound()
				b.store.state = nil // the test's cleanup keeps the store
				ok(t, image.Close())
			}
			equal(t, "crashes left both sizes, and no other", len(sizes) == 2 && sizes[oldBytes] && sizes[newBytes], true)
		})
	}
}

func TestABudgetThatCannotCoverTheCapacityIsLogged(t *testing.T) {
	var log bytes.Buffer
	warnings := func() int { return strings.Count(log.String(), "does not cover the capacity") }
	options := Options{Log: slog.New(slog.NewTextHandler(&log, nil)), MetadataBytes: 128 << 10}
	for want, sizeBytes := range []int64{1 << 30, 4 << 30} {
		m := newSim(t, sim.Disk, sizeBytes)
		ok(t, Format(m, FormatOptions{JournalBytes: 1 << 20}))
		b := openBench(t, m, options)
		equal(t, "warnings", warnings(), want)
		ok(t, b.store.Close())
	}
}
