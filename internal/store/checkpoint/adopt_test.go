package checkpoint

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/mount/catalog"
	"github.com/crfs/crfs/internal/store/drain"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

func TestACopyWithADamagedManifestIsNeverTakenForNone(t *testing.T) {
	old, drainDir := drainedSite(t)
	old.save(1, 10)
	old.wait("job/1")
	manifests, err := filepath.Glob(drainDir + "/manifests/*")
	old.ok(err)
	old.ok(os.WriteFile(manifests[0], []byte("{"), 0o600))
	s := newSite(t, drainAt(t, drainDir))
	for _, verify := range []bool{false, true, false} {
		s.refused(errOf(s.latest(verify)), catalog.ErrDamaged, "")
	}
	if problem := s.examine("job/1").Problem; !strings.Contains(problem, filepath.Base(manifests[0])) {
		t.Errorf("the problem shown is %q", problem)
	}
}

// inventory describes a tree by all that must survive a drain.
func (s *site) inventory(dir string) []drain.Entry {
	cp, _ := find(s.fs, s.at(dir))
	entries, _, err := manifestOf(cp, &transfer{})
	s.ok(err)
	return entries
}

func TestANewStoreOffersEverythingAsItWas(t *testing.T) {
	old, drainDir := drainedSite(t)
	const dir = "home/\xffjob/step%41"
	user := old.as(alice)
	for _, name := range []string{"manifest.json", "sub/\xfe\n", "program"} {
		user.put(dir+"/"+name, []byte(name))
	}
	user.put(dir+"/empty", nil)
	user.mkdir(dir + "/sub/bare")
	sparse := user.create(dir + "/sparse")
	user.ok(user.write(sparse, []byte("end"), 2*storeBytes))
	user.ok(sparse.Close(vfs.Complete))
	top := old.at(dir)
	old.ok(errOf(old.fs.Link(alice, old.at(dir+"/program"), top, "twin")))
	old.ok(errOf(old.fs.Make(alice, top, "link", vfs.Spec{Mode: syscall.S_IFLNK | 0o777, Target: "../\xff"})))
	old.ok(errOf(old.fs.Make(root, top, "device", vfs.Spec{Mode: syscall.S_IFCHR | 0o600, Major: 1, Minor: 3})))
	old.ok(old.fs.SetXattr(alice, top, "user.step", []byte{0, 1}, 0))
	old.chmod(dir+"/program", 0o4750)
	old.chmod(dir+"/sub", 0o500)
	old.chmod("home", 0o710)
	old.ok(old.tryCommit(dir))
	committed := old.wait(dir)

	s := newSite(t, drainAt(t, drainDir))
	s.settle()
	if got, want := s.inventory(dir), old.inventory(dir); !reflect.DeepEqual(got, want) {
		t.Fatalf("got\n%+v\nwant\n%+v", got, want)
	}
	home, err := s.resolve("home")
	if s.ok(err); home.Attr.Mode != syscall.S_IFDIR|0o710 || home.Attr.UID != alice.UID || s.examine(dir).Time != committed.Time {
		t.Errorf("its ancestor is %+v, and it is %+v", home.Attr, s.examine(dir))
	}
	s.expect(dir+"/sub/\xfe\n", []byte("sub/\xfe\n"))
	s.ok(errOf(s.catalog().Restore(t.Context(), dir, "work")))
	s.ok(s.fs.Recall(s.at("work/sparse")))
	s.expect("work/sparse", append(make([]byte, 2*storeBytes), "end"...))
}

func TestCommitOrderSurvivesGenerationsOfStores(t *testing.T) {
	first, drainDir := drainedSite(t)
	first.save(9, 10)
	first.save(5, 10)
	first.wait("job/5")
	first.store.NoteWithdrawals("", nil) // as in the first release, whose removed copies come back
	first.removeAll("job/5")
	first.save(5, 20)
	first.wait("job/5")

	second := newSite(t, drainAt(t, drainDir))
	second.lists("job", "9:evicted 5.commit-2:evicted 5:evicted")
	second.expect("job/5/data", stepData(5, 20))
	second.expect("job/5.commit-2/data", stepData(5, 10))
	second.store.NoteWithdrawals("", nil)
	second.removeAll("job/9")
	second.save(1, 10)
	second.start()
	second.lists("job", "5.commit-2:evicted 5:evicted 1:drained")
	newSite(t, drainAt(t, drainDir)).lists("job", "9:evicted 5.commit-2:evicted 5:evicted 1:evicted")
}

func TestAdoptionThatCannotFinishIsNeverTakenForNone(t *testing.T) {
	old, drainDir := drainedSite(t)
	old.save(1, 10)
	old.save(2, 10)
	old.save(3, 10)
	old.wait("job/3")
	manifests, err := filepath.Glob(drainDir + "/manifests/*-2-*")
	old.ok(err)
	old.ok(os.WriteFile(manifests[0], []byte("{"), 0o600))
	old.ok(os.Rename(drainDir+"/manifests", drainDir+"/away"))
	old.ok(os.Symlink("manifests", drainDir+"/manifests"))

	s := newSite(t, drainAt(t, drainDir))
	s.refused(errOf(s.latest(false)), vfs.ErrDrainAway, "manifests")
	s.save(3, 20)
	s.offers(true, "3")
	// In one step: a retry that found neither would take the drain for empty.
	s.ok(unix.Renameat2(unix.AT_FDCWD, drainDir+"/away", unix.AT_FDCWD, drainDir+"/manifests", unix.RENAME_EXCHANGE))
	s.wait("job/3")
	s.lists("job", "1:evicted 2:damaged 3.commit-3:evicted 3:drained")
}

// The clock is simulated, so that no stall uses up startTimeout.
func TestAMissingDirectoryStopsOnlyItsFirstUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, drainDir := drainedSite(t)
		s.takeAway(drainDir)
		s.start()
		s.service.Close()
		_, err := Start(s.store, []Export{{Export: s.fs}}, Config{Drain: drainAt(t, drainDir+"-typo").Drain, Log: quiet})
		s.refused(err, drain.ErrNoDirectory, "-typo")
	})
}

func TestACopyWithADamagedPlaceIsNeverTakenForNone(t *testing.T) {
	old, drainDir := drainedSite(t)
	old.save(1, 10)
	old.rename("job/1", "job/moved")
	id := filepath.Base(old.wait("job/moved").Copy)
	place := drainDir + "/places/" + id + ".json"
	whole, err := os.ReadFile(place)
	old.ok(err)
	old.ok(os.WriteFile(place, []byte("{"), 0o600))
	newSite(t, drainAt(t, drainDir)).offers(true, "moved")

	old.ok(os.RemoveAll(drainDir + "/places"))
	s := newSite(t, drainAt(t, drainDir))
	s.refused(errOf(s.latest(false)), vfs.ErrDrainAway, id)
	s.start()
	s.refused(errOf(s.latest(false)), vfs.ErrDrainAway, id)
	s.save(2, 10)
	s.wait("job/2")

	s.ok(os.WriteFile(place, whole, 0o600))
	s.retry()
	s.lists("job", "moved:evicted 2:drained")
	s.refused(errOf(s.catalog().Latest(t.Context(), "other", false)), catalog.ErrNone, "")
	newSite(t, drainAt(t, drainDir)).lists("job", "moved:evicted 2:evicted")
}

// unmount leaves an empty directory in the drain's place.
func (s *site) unmount(drainDir string) (mount func()) {
	bringBack := s.takeAway(drainDir)
	s.ok(os.Mkdir(drainDir, 0o755))
	return func() {
		s.settle()
		s.ok(os.Remove(drainDir)) // which fails if anything was written there
		bringBack()
	}
}

func TestABareMountPointIsNotTakenForTheDrain(t *testing.T) {
	s, drainDir := drainedSite(t)
	s.save(1, 10)
	s.evict("job/1")
	mount := s.unmount(drainDir)
	s.start()
	s.save(2, 10)
	s.lists("job", "1:evicted 2:draining")
	s.refused(errOf(s.read("job/1/data")), vfs.ErrLater, "")
	s.refused(errOf(s.catalog().Latest(t.Context(), "other", false)), vfs.ErrDrainAway, "mount")
	mount()
	s.retry()
	s.lists("job", "1:evicted 2:drained")
}

func TestADrainThatIsMountedLateIsAdopted(t *testing.T) {
	old, drainDir := drainedSite(t)
	old.save(1, 10)
	mount := old.unmount(drainDir)
	s := newSite(t, drainAt(t, drainDir))
	s.settle()
	mount()
	rig.Eventually(t, "the checkpoint is offered", func() bool { return errOf(s.latest(false)) == nil })
	s.expect("job/1/data", stepData(1, 10))
}

func TestADrainThatWasEmptiedOnPurposeIsFilledAgain(t *testing.T) {
	s, drainDir := drainedSite(t)
	s.save(1, 10)
	s.unmount(drainDir)
	s.ok(os.WriteFile(drainDir+"/crfs-drain", nil, 0o600))
	s.retry()
	s.lists("job", "1:drained")
	next := newSite(t, drainAt(t, drainDir))
	next.settle()
	next.expect("job/1/data", stepData(1, 10))
}

func TestAdoptionIntoAFullStoreLetsTheDrainMakeRoom(t *testing.T) {
	old, drainDir := drainedSite(t)
	for name := range 2000 {
		old.ok(errOf(old.fs.Make(root, old.mkdir("job/1"), strings.Repeat("n", 200)+strconv.Itoa(name), vfs.Spec{Mode: syscall.S_IFIFO})))
	}
	old.save(1, 10)
	old.wait("job/1")

	s := newSite(t, Config{})
	s.save(2, storeBytes/2)
	filler := s.create("filler")
	if err := s.write(filler, stepData(0, storeBytes), 0); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("filling the store gave %v", err)
	}
	s.config = drainAt(t, drainDir)
	s.start()
	rig.Eventually(t, "both are offered", func() bool { return s.listing("job") == "1:evicted 2:evicted" })
}
