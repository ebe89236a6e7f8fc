package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crfs/crfs/internal/mount/catalog"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

func drainedSite(t *testing.T) (s *site, drainDir string) {
	drainDir = testenv.TmpfsDir(t) + "/drain"
	if err := os.Mkdir(drainDir, 0o755); err != nil {
		t.Fatal(err)
	}
	return newSite(t, drainAt(t, drainDir)), drainDir
}

// takeAway makes a drain unreachable until the returned function is called.
func (s *site) takeAway(drainDir string) (bringBack func()) {
	s.settle()
	s.ok(os.Rename(drainDir, drainDir+".away"))
	return func() { s.ok(os.Rename(drainDir+".away", drainDir)) }
}

func TestWritersWaitForTheDrainUpToOneCheckpoint(t *testing.T) {
	for name, quota := range map[string]int64{"store": 0, "quota": 3 * mebibyte} {
		t.Run(name, func(t *testing.T) {
			s, _ := drainedSite(t)
			s.fs.SetQuota(quota)
			capacity, full := int(s.store.Info().CapacityBytes), error(syscall.ENOSPC)
			if quota > 0 {
				capacity, full = int(quota), syscall.EDQUOT
			}
			size := capacity * 2 / 3
			for step := range 4 {
				s.save(step, size)
			}
			s.refused(s.write(s.create("too much"), stepData(0, 2*capacity), 0), full, "")
			s.lists("job", "0:evicted 1:evicted 2:evicted 3:evicted")
			for step := range 4 {
				s.expect(fmt.Sprintf("job/%d/data", step), stepData(step, size))
			}
		})
	}
}

func TestADrainThatIsAwayCostsNoData(t *testing.T) {
	s, drainDir := drainedSite(t)
	s.save(0, 1000)
	s.evict("job/0")
	bringBack := s.takeAway(drainDir)
	s.refused(errOf(s.read("job/0/data")), vfs.ErrLater, "")
	s.refused(errOf(s.latest(true)), vfs.ErrDrainAway, "")
	s.service.outage.first = time.Now().Add(-outageTimeout)
	if _, err := s.read("job/0/data"); vfs.Errno(err) != syscall.EIO || errors.Is(err, vfs.ErrLater) {
		t.Errorf("after a long outage a read gives %v", err)
	}
	s.lists("job", "0:evicted")

	s.ok(s.trySetPolicy("job", vfs.Policy{Keep: 1}))
	s.save(1, 1000)
	s.save(2, 1000)
	s.lists("job", "1:draining 2:draining")
	if problem := s.examine("job/1").Problem; !strings.Contains(problem, drainDir) || !s.service.Stats().DrainFailing {
		t.Errorf("the problem shown is %q", problem)
	}
	bringBack()
	s.wait("job/2")
	s.lists("job", "2:drained")
	if s.copies() != 3 {
		t.Errorf("the drain holds %d copies of 3 checkpoints", s.copies())
	}
}

func TestALostCopyIsWrittenAgainBeforeEviction(t *testing.T) {
	s, _ := drainedSite(t)
	s.save(1, 2*mebibyte)
	copied := s.wait("job/1").Copy + "/data"
	s.ok(os.Remove(copied))
	s.evict("job/1")
	s.lists("job", "1:drained")
	s.evict("job/1")
	s.expect("job/1/data", stepData(1, 2*mebibyte))

	s.ok(os.WriteFile(copied, stepData(2, 2*mebibyte), 0o644))
	s.refused(errOf(s.read("job/1/data")), vfs.ErrChecksum, "")
	s.lists("job", "1:damaged")
	s.refused(errOf(s.catalog().Wait(t.Context(), "job/1")), catalog.ErrDamaged, "")
}

func TestTheDrainedCopyHealsDamage(t *testing.T) {
	s, _ := drainedSite(t)
	s.save(1, 1000)
	s.wait("job/1")
	s.flip("job/1/data")
	s.offers(true, "1")
	s.expect("job/1/data", stepData(1, 1000))
}

func TestDamageIsNotDrained(t *testing.T) {
	s, drainDir := drainedSite(t)
	bringBack := s.takeAway(drainDir)
	s.save(1, 1000)
	s.save(2, 1000)
	s.flip("job/1/data")
	bringBack()
	s.wait("job/2")
	s.retry()
	s.lists("job", "1:damaged 2:drained")
	if s.copies() != 1 {
		t.Errorf("the drain holds %d copies", s.copies())
	}
}

// throttled starts to drain job/1 at a pace at which it never ends.
func throttled(t *testing.T) (*site, string) {
	s, drainDir := drainedSite(t)
	s.config.BytesPerSecond = 1
	s.start()
	s.save(1, mebibyte)
	rig.Eventually(t, "the copy starts", func() bool {
		files, err := filepath.Glob(drainDir + "/parts/*")
		return err == nil && len(files) == 1
	})
	s.config.BytesPerSecond = 0
	return s, drainDir
}

func TestRenamesAreFollowedDuringAndAfterTheDrain(t *testing.T) {
	s, drainDir := throttled(t)
	s.rename("job/1", "job/during")
	s.start()
	s.wait("job/during")
	newSite(t, drainAt(t, drainDir)).lists("job", "during:evicted")
	s.rename("job", "after")
	s.wait("after/during")
	next := newSite(t, drainAt(t, drainDir))
	next.settle()
	next.expect("after/during/data", stepData(1, mebibyte))
}

func TestAWithdrawnCheckpointLeavesNothingInTheDrain(t *testing.T) {
	s, drainDir := throttled(t)
	s.removeAll("job/1")
	s.start()
	s.settle()
	if left, err := filepath.Glob(drainDir + "/*/*"); err != nil || len(left) > 0 {
		t.Errorf("the drain holds %q, %v", left, err)
	}
}

func TestPruningSparesACopyThatIsStillRead(t *testing.T) {
	s, _ := drainedSite(t)
	s.save(1, 1000)
	s.evict("job/1")
	s.ok(errOf(s.catalog().Restore(t.Context(), "job/1", "work")))
	s.ok(s.trySetPolicy("job", vfs.Policy{Keep: 1, PruneDrain: true}))
	s.save(2, 1000)
	s.save(3, 1000)
	s.lists("job", "3:drained")
	s.expect("work/data", stepData(1, 1000))
	spared := s.copies()

	file, _, err := s.fs.Open(root, s.at("work/data"), vfs.Write)
	s.ok(err)
	s.ok(s.write(file, []byte("more"), 1000))
	s.ok(file.Close(vfs.Complete))
	s.retry()
	s.settle()
	s.expect("work/data", append(stepData(1, 1000), "more"...))
	if spared != 2 || s.copies() != 1 {
		t.Errorf("the drain held %d copies and then %d, want 2 and 1", spared, s.copies())
	}
}

func TestPruningLeavesTheDrainAWholeCopy(t *testing.T) {
	s, drainDir := drainedSite(t)
	s.save(1, 1000)
	s.wait("job/1")
	s.ok(s.trySetPolicy("job", vfs.Policy{Keep: 1, PruneDrain: true}))
	// With this in the way, the drain can delete but can finish no large file.
	s.ok(os.WriteFile(drainDir+"/checksums", nil, 0o600))
	s.save(2, mebibyte+1)
	s.lists("job", "1:drained 2:draining")
	newSite(t, drainAt(t, drainDir)).lists("job", "1:evicted")
	s.ok(os.Remove(drainDir + "/checksums"))
	s.wait("job/2")
	s.lists("job", "2:drained")
}

func TestACopyIsDeletedOnlyOnceItsLastReaderIsDurablyGone(t *testing.T) {
	s, drainDir := drainedSite(t)
	s.save(1, 1000)
	s.evict("job/1")
	s.ok(errOf(s.catalog().Restore(t.Context(), "job/1", "work")))
	s.ok(s.trySetPolicy("job", vfs.Policy{Keep: 1, PruneDrain: true}))
	s.save(2, 1000)
	s.lists("job", "2:drained")
	stop := recordCrashes(t, s.medium, drainDir, new(atomic.Int32))
	s.removeAll("work") // as unstable as the end of a recall
	s.retry()
	s.settle()
	atFirstFence, err := filepath.Glob(stop()[0].drainDir + "/manifests/*")
	if s.ok(err); len(atFirstFence) != 2 || s.copies() != 1 {
		t.Errorf("the drain held %d copies before the removal was durable, and %d after", len(atFirstFence), s.copies())
	}
}

func TestTheWrongDrainDamagesNothing(t *testing.T) {
	s, drainDir := drainedSite(t)
	s.save(1, 1000)
	s.evict("job/1")
	s.config = drainAt(t, testenv.TmpfsDir(t))
	s.start()
	s.lists("job", "1:draining")
	s.config = drainAt(t, drainDir)
	s.start()
	s.lists("job", "1:evicted")
	s.expect("job/1/data", stepData(1, 1000))
}

func TestADrainedCheckpointNeedsOnlyItsOwnCopy(t *testing.T) {
	s, _ := drainedSite(t)
	s.save(1, 1000)
	s.evict("job/1")
	s.ok(errOf(s.catalog().Restore(t.Context(), "job/1", "job/2")))
	s.ok(s.tryCommit("job/2"))
	s.wait("job/2")
	s.ok(os.RemoveAll(s.examine("job/1").Copy))
	s.offers(true, "2")
	s.expect("job/2/data", stepData(1, 1000))
}

func TestPace(t *testing.T) {
	for _, c := range []struct {
		name            string
		bytesPerSecond  int64
		writing, urgent bool
		least, most     time.Duration
	}{
		{"idle", 0, false, false, 0, 0},
		{"limited", 2 * mebibyte, false, true, 4800 * time.Millisecond, 5 * time.Second},
		{"behind writers", 0, true, false, 10 * yieldPause, 10 * yieldPause},
		{"writers wait for it", 0, true, true, 0, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			var written uint64
			p := newPacer(c.bytesPerSecond, func() uint64 { return written }, func() bool { return c.urgent })
			started := time.Now()
			for range 10 {
				if c.writing {
					written++
				}
				if err := p.wait(context.Background(), vfs.NameServer, mebibyte); err != nil {
					t.Fatal(err)
				}
			}
			if took := time.Since(started); took < c.least || took > c.most {
				t.Errorf("%s: 10 MiB took %v on the simulated clock", c.name, took)
			}
		})
	}
}

// rot changes a drained file and keeps its size. The service starts afresh, and
// so has not just read it.
func (s *site) rot(copied string) {
	s.settle()
	data, err := os.ReadFile(copied)
	s.ok(err)
	data[len(data)-1] ^= 1
	s.ok(os.WriteFile(copied, data, 0o644))
	s.config = drainAt(s.TB, s.config.Drain.String())
	s.start()
}

func TestNothingIsEvictedInFavourOfACopyThatHasRotted(t *testing.T) {
	s, _ := drainedSite(t)
	s.save(1, 1000)
	s.rot(s.wait("job/1").Copy + "/data")
	s.evict("job/1")
	s.lists("job", "1:drained")
	s.evict("job/1")
	s.lists("job", "1:evicted")
	s.expect("job/1/data", stepData(1, 1000))
}

func TestNothingIsPrunedInFavourOfACopyThatHasRotted(t *testing.T) {
	s, _ := drainedSite(t)
	s.save(1, 1000)
	s.save(2, 1000)
	s.evict("job/2")
	s.rot(s.wait("job/2").Copy + "/data")
	s.ok(s.trySetPolicy("job", vfs.Policy{Keep: 1, PruneDrain: true}))
	s.lists("job", "1:drained 2:damaged")
}

func TestACheckpointThatARepairWithdrewIsNotTakenForNone(t *testing.T) {
	broken, drainDir := drainedSite(t)
	broken.save(1, 1000)
	copied := broken.wait("job/1").Copy
	broken.flip("job/1/data")
	broken.settle()
	image := broken.medium.Crash(nil)
	broken.ok(errOf(persist.Check(image, true)))

	s := openSite(t, image, drainAt(t, drainDir))
	for _, verify := range []bool{false, true} {
		s.refused(errOf(s.latest(verify)), catalog.ErrDamaged, "")
	}
	if problem := s.examine("job/1").Problem; !strings.Contains(problem, copied) {
		t.Errorf("the problem shown is %q", problem)
	}
	s.save(1, 1000)
	s.offers(true, "1")
	s.ok(errOf(s.catalog().Uncommit(t.Context(), "job/1")))
	s.lists("job", "1:uncommitted")
}
