package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/crfs/crfs/internal/mount/catalog"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

// crash is the store after a power cut, and the drain at that moment.
type crash struct {
	medium       *sim.Medium
	drainDir     string
	acknowledged int // the last step whose commit had returned
}

// recordCrashes cuts the power at every fence until the returned function is called.
func recordCrashes(t *testing.T, m *sim.Medium, drainDir string, acknowledged *atomic.Int32) func() []crash {
	var mu sync.Mutex
	var crashes []crash
	random, scratch := testenv.Rand(t), testenv.TmpfsDir(t)
	m.OnFence(func(fence int) bool {
		mu.Lock()
		defer mu.Unlock()
		c := crash{acknowledged: int(acknowledged.Load()), drainDir: fmt.Sprint(scratch, "/", fence)}
		c.medium = m.Crash(random)
		if err := copyAtRest(c.drainDir, drainDir); err != nil {
			t.Error(err)
		}
		crashes = append(crashes, c)
		return true
	})
	return func() []crash {
		m.OnFence(nil)
		mu.Lock()
		defer mu.Unlock()
		t.Logf("%d crashes", len(crashes))
		return crashes
	}
}

// copyAtRest copies a drain that may be at work. If a name came or went
// meanwhile, the copy could hold a manifest without its data, as no crash would.
func copyAtRest(to, from string) error {
	names := func() (all []string) {
		_ = filepath.WalkDir(from, func(path string, _ fs.DirEntry, _ error) error { all = append(all, path); return nil })
		return all
	}
	for {
		before := names()
		err := errors.Join(os.RemoveAll(to), os.CopyFS(to, os.DirFS(from)))
		if slices.Equal(before, names()) && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
}

const crashBytes = 5000

func (s *site) saveInTwoFiles(step int) {
	s.put(fmt.Sprintf("job/%d/sub/more", step), stepData(-step, crashBytes))
	s.save(step, crashBytes)
}

// restartsFrom returns the step offered, having read it, or 0 for none.
func (s *site) restartsFrom() int {
	s.Helper()
	name, err := s.latest(false)
	if errors.Is(err, catalog.ErrNone) {
		return 0
	}
	s.ok(err)
	step, err := strconv.Atoi(name)
	s.ok(err)
	s.expect("job/"+name+"/data", stepData(step, crashBytes))
	s.expect("job/"+name+"/sub/more", stepData(-step, crashBytes))
	return step
}

func TestACrashAtEveryFenceLeavesAWholeCheckpointThatDrains(t *testing.T) {
	live, drainDir := drainedSite(t)
	live.mkdir("job")
	live.ok(live.trySetPolicy("job", vfs.Policy{Keep: 1, PruneDrain: true}))
	var acknowledged atomic.Int32
	stop := recordCrashes(t, live.medium, drainDir, &acknowledged)
	for step := 1; step <= 2; step++ {
		live.saveInTwoFiles(step)
		acknowledged.Store(int32(step))
		live.evict(fmt.Sprint("job/", step))
		live.settle()
	}
	unrecorded := 0
	for i, c := range stop() {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			report, err := persist.Check(c.medium, false)
			if err != nil || len(report.Damage) > 0 {
				t.Fatalf("the checker found %+v, %v", report.Damage, err)
			}
			manifests, err := filepath.Glob(c.drainDir + "/manifests/*.json")
			s := openSite(t, c.medium, drainAt(t, c.drainDir))
			s.ok(err)
			step := s.restartsFrom()
			if step < c.acknowledged {
				t.Fatalf("step %d was committed, and %d is offered", c.acknowledged, step)
			}
			if step == 0 {
				return
			}
			s.wait(fmt.Sprint("job/", step))
			s.settle()
			if stats := s.service.Stats(); len(manifests) == step && stats.Drained == 1 {
				if unrecorded++; stats.DrainedBytes > 0 {
					t.Errorf("a whole copy was sent again: %+v", stats)
				}
			}
			page, err := s.fs.ReadDir(root, s.at("job"), 0, 10)
			if s.ok(err); len(s.fs.Seals()) != 1 || s.copies() != 1 || isTemporary(page.Entries[0].Name) || isTemporary(page.Entries[len(page.Entries)-1].Name) {
				t.Errorf("retention left %+v, and %d copies", page.Entries, s.copies())
			}
			if got := newSite(t, drainAt(t, c.drainDir)).restartsFrom(); got != step {
				t.Errorf("a new store offers step %d, not %d", got, step)
			}
		})
	}
	if unrecorded == 0 {
		t.Error("no crash fell between the last drained byte and the record of it")
	}
}

func TestACrashAtEveryFenceOfAdoption(t *testing.T) {
	old, drainDir := drainedSite(t)
	for step := 1; step <= 3; step++ {
		old.saveInTwoFiles(step)
	}
	old.settle()
	live := newSite(t, Config{})
	stop := recordCrashes(t, live.medium, drainDir, new(atomic.Int32))
	live.config = drainAt(t, drainDir)
	live.start()
	live.settle()
	for i, c := range stop() {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			s := openSite(t, c.medium, drainAt(t, drainDir))
			s.lists("job", "1:evicted 2:evicted 3:evicted")
			s.lists("", "job:uncommitted")
			if step := s.restartsFrom(); step != 3 || len(s.fs.Seals()) != 3 {
				t.Errorf("step %d is offered, among %d seals", step, len(s.fs.Seals()))
			}
		})
	}
}
