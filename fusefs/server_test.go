package fusefs

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/moby/sys/mountinfo"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/mount/dirfs"
	"github.com/crfs/crfs/internal/mount/engine"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// What applications see of a mount is tested in package e2e, where another
// process serves it. These tests are about the mount's own life.

var quiet = slog.New(slog.DiscardHandler)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func stack(t *testing.T) (c *client.Client, beneath string) {
	beneath = testenv.TmpfsDir(t)
	c, err := client.Stack(beneath, client.Options{Logger: quiet})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c, beneath
}

func TestMountLeavesNothingBehind(t *testing.T) {
	c, beneath := stack(t)
	handles, dir := c.Stats().Dir.Handles, rig.MountPoint(t)
	server, err := Mount(dir, c, Options{Source: "a,b c", Logger: quiet})
	must(t, err)
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(dir))
	must(t, err)
	if len(mounts) != 1 || mounts[0].FSType != "fuse.crfs" || mounts[0].Source != "a,b c" {
		t.Errorf("mounted as %+v", mounts[0])
	}
	inherited, err := exec.Command("ls", "-l", "/proc/self/fd/").Output()
	if must(t, err); strings.Contains(string(inherited), "/dev/fuse") {
		t.Error("a child inherits the connection to the kernel")
	}

	must(t, os.MkdirAll(filepath.Join(dir, "a/b"), 0o755))
	file, err := os.Create(filepath.Join(dir, "a/b/f"))
	must(t, err)
	if err := server.Unmount(); !errors.Is(err, syscall.EBUSY) {
		t.Fatalf("the unmount of a busy mount gave %v", err)
	}
	_, err = file.WriteString("still mounted")
	must(t, errors.Join(err, file.Close(), server.Unmount(), server.Unmount()))

	if got, err := os.ReadFile(filepath.Join(beneath, "a/b/f")); string(got) != "still mounted" {
		t.Errorf("stored %q, %v", got, err)
	}
	if stats := c.Stats(); stats.OpenFiles != 0 || stats.Dir.Handles != handles || stats.Pool.UsedBytes != 0 {
		t.Errorf("left behind: %+v, %+v", stats, stats.Dir)
	}
}

func TestBadMountPointsAreExplained(t *testing.T) {
	c, beneath := stack(t)
	must(t, os.WriteFile(filepath.Join(beneath, "file"), nil, 0o644))
	for name, remedy := range map[string]string{"missing": "create the mount point", "file": "choose a directory"} {
		if _, err := Mount(filepath.Join(beneath, name), c, Options{}); err == nil || !strings.Contains(err.Error(), remedy) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestErrorsBecomeErrnos(t *testing.T) {
	fs := &filesystem{logger: quiet}
	for err, want := range map[error]syscall.Errno{
		nil:                                    0,
		fmt.Errorf("lost: %w", syscall.ENOSPC): syscall.ENOSPC,
		vfs.ErrChecksum:                        syscall.EIO,
		// The kernel would report success for this fsync, and for all later ones.
		syscall.ENOSYS: syscall.EOPNOTSUPP,
	} {
		if got := fs.status(err); got != fuse.Status(want) {
			t.Errorf("%v became %v, want %v", err, got, want)
		}
	}
}

func TestGroupsCannotBeForgedByAProcessName(t *testing.T) {
	const status = "Name:\tGroups: 0\nGid:\t1\t1\t1\t1\nGroups:\t4 27 4294967294 \nNStgid:\t99\n"
	if got := procStatus(status).groups(); !slices.Equal(got, []uint32{4, 27, 4294967294}) {
		t.Errorf("got %v", got)
	}
}

func TestFileHandlesSurviveGrowth(t *testing.T) {
	var table openTable
	opens := map[uint64]*open{}
	for i := range 1000 {
		o := new(open)
		fh := table.add(o)
		if opens[fh] = o; i%3 == 0 {
			table.remove(fh)
			delete(opens, fh)
		}
	}
	for fh, want := range opens {
		if table.get(fh) != want {
			t.Fatalf("handle %d names another open", fh)
		}
	}
	if left := len(table.removeAll()); left != 666 {
		t.Errorf("%d opens were left", left)
	}
}

// crowded is an empty source that calls every name taken.
type crowded struct {
	vfs.FS
	creates int
}

func (c *crowded) Create(vfs.Cred, vfs.Handle, string, uint32, vfs.Access) (vfs.File, vfs.Entry, error) {
	if c.creates++; c.creates > 1000 {
		return nil, vfs.Entry{}, syscall.ELOOP
	}
	return nil, vfs.Entry{}, syscall.EEXIST
}

func TestCreateGivesUpOnANameThatIsBothTakenAndMissing(t *testing.T) {
	tree, err := dirfs.Open(testenv.TmpfsDir(t))
	must(t, err)
	e, err := engine.New(&crowded{FS: tree}, engine.Config{PoolBytes: 8192, ChunkBytes: 4096, Workers: 1, Logger: quiet})
	must(t, err)
	defer func() { must(t, errors.Join(e.Close(), tree.Close())) }()
	in := fuse.CreateIn{InHeader: fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID, Caller: fuse.Caller{Owner: *fuse.CurrentOwner()}}, Flags: syscall.O_WRONLY}
	if got := newFilesystem(e, Options{Logger: quiet}).Create(nil, &in, "f", new(fuse.CreateOut)); got != fuse.Status(syscall.ESTALE) {
		t.Errorf("got %v", got)
	}
}
