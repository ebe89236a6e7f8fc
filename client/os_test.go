package client_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
)

func dial(t *testing.T, door *inproc.Door) *client.Client {
	c, err := client.Dial(t.Context(), []string{door.URL.String()}, quiet)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func onEachSource(t *testing.T, test func(t *testing.T, c *client.Client)) {
	t.Run("directory", func(t *testing.T) {
		c, _ := stacked(t)
		test(t, c)
	})
	t.Run("crfsd", func(t *testing.T) { test(t, dial(t, inproc.Start(t, inproc.Options{}).Door(link.SHM))) })
}

func errorOf[T any](_ T, err error) error { return err }

func wantError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("got the error %v, want %v", got, want)
	}
}

func plant(t *testing.T, c *client.Client) {
	must(t, errors.Join(
		c.MkdirAll("a/b/empty", 0o755), c.WriteFile("a/b/f", testenv.Bytes(1, 300), 0o644), c.WriteFile("a/nothing", nil, 0o600),
		c.Symlink("b/f", "a/tofile"), c.Symlink("a/b", "todir"), c.Link("a/b/f", "hard"),
	))
}

func TestFSPassesFSTest(t *testing.T) {
	onEachSource(t, func(t *testing.T, c *client.Client) {
		plant(t, c)
		must(t, fstest.TestFS(c.FS(), "a/b/f", "a/b/empty", "a/nothing", "a/tofile", "todir", "hard"))
	})
}

func TestCallsFailAsInPackageOS(t *testing.T) {
	onEachSource(t, func(t *testing.T, c *client.Client) {
		plant(t, c)
		for i, refusal := range []struct{ got, want error }{
			{c.MkdirAll("hard", 0o755), syscall.ENOTDIR},
			{c.MkdirAll("hard/x/y", 0o755), syscall.ENOTDIR},
			{c.RemoveAll("/"), syscall.EINVAL},
			{c.RemoveAll("a/."), syscall.EINVAL},
			{c.RemoveAll("a/b/.."), syscall.EINVAL},
			{c.RemoveAll("hard/x"), syscall.ENOTDIR},
			{errorOf(c.ReadFile("a")), syscall.EISDIR},
			{c.WriteFile("none/f", nil, 0o644), fs.ErrNotExist},
			{errorOf(c.Lstat("a/tofile/")), syscall.ENOTDIR},
			{errorOf(c.Readlink("hard")), syscall.EINVAL},
			{c.Chmod("none", 0), fs.ErrNotExist},
			{c.Chown("hard", -2, 0), syscall.EINVAL},
			{c.Chtimes("hard", time.Time{}, time.Unix(1<<40, 0)), syscall.EOVERFLOW},
			{c.Truncate("hard", -1), syscall.EINVAL},
			{c.Truncate("a", 0), syscall.EISDIR},
			{c.SetXattr("hard", "user.none", nil, unix.XATTR_REPLACE), syscall.ENODATA},
			{errorOf(c.FS().Open("/a")), fs.ErrInvalid},
		} {
			if _, ok := refusal.got.(*fs.PathError); !ok || !errors.Is(refusal.got, refusal.want) { //nolint:errorlint // it must not be wrapped
				t.Errorf("call %d gave %#v, want a PathError of %v", i, refusal.got, refusal.want)
			}
		}
		for i, refusal := range []struct{ got, want error }{
			{c.Symlink("x", "hard"), fs.ErrExist},
			{c.Symlink("x", "none/"), fs.ErrNotExist},
			{c.Link("none", "x"), fs.ErrNotExist},
			{c.Link("a", "x"), fs.ErrPermission},
		} {
			if _, ok := errors.AsType[*os.LinkError](refusal.got); !ok || !errors.Is(refusal.got, refusal.want) {
				t.Errorf("link %d gave %#v, want a LinkError of %v", i, refusal.got, refusal.want)
			}
		}
	})
}

func TestRemoveAllFollowsNoLink(t *testing.T) {
	onEachSource(t, func(t *testing.T, c *client.Client) {
		plant(t, c)
		must(t, errors.Join(c.MkdirAll("doomed/deep", 0o755), c.Symlink("../../a", "doomed/deep/out")))
		for i := range 600 { // more than one page of a listing
			must(t, c.Mkdir(fmt.Sprint("doomed/", i), 0o755))
		}
		for _, name := range []string{"", "none", "none/deeper", "todir/", "doomed"} {
			must(t, c.RemoveAll(name))
		}
		left, err := fs.Glob(c.FS(), "*")
		if must(t, errors.Join(err, errorOf(c.Stat("a/b/f")))); !slices.Equal(left, []string{"a", "hard"}) {
			t.Errorf("%q are left", left)
		}
	})
}

func TestRanksMakeAndRemoveOneTreeTogether(t *testing.T) {
	onEachSource(t, func(t *testing.T, c *client.Client) {
		var ranks errgroup.Group
		for rank := range 8 {
			ranks.Go(func() error { return c.MkdirAll(fmt.Sprint("job/step//ranks/", rank, "/"), 0o755) })
		}
		must(t, ranks.Wait())
		for range 8 {
			ranks.Go(func() error { return c.RemoveAll("job") })
		}
		must(t, ranks.Wait())
		wantError(t, errorOf(c.Stat("job")), fs.ErrNotExist)
	})
}

func TestAttributesAndLinks(t *testing.T) {
	onEachSource(t, func(t *testing.T, c *client.Client) {
		plant(t, c)
		first, second, mode := time.Unix(1e9, 1), time.Unix(2e9, 2), 0o777|fs.ModeSetuid
		must(t, errors.Join(
			c.Truncate("a/tofile", 5), c.Chown("a/tofile", -1, os.Getegid()), c.Chmod("a/tofile", mode),
			c.Chtimes("a/tofile", first, first), c.Chtimes("a/tofile", time.Time{}, second), c.Link("a/tofile", "second"),
		))
		info, err := c.Lstat("hard")
		must(t, err)
		stat := info.Sys().(*syscall.Stat_t)
		if info.Size() != 5 || info.Mode() != mode || !info.ModTime().Equal(second) || stat.Atim.Nano() != first.UnixNano() || stat.Nlink != 2 {
			t.Errorf("got %v, %+v", fs.FormatFileInfo(info), stat)
		}
		if target, err := c.Readlink("second"); target != "b/f" {
			t.Errorf("a hard link to a symbolic link leads to %q (%v)", target, err)
		}
		if info, err := c.Lstat("todir/"); err != nil || !info.IsDir() {
			t.Errorf("a slash after a link gave %v (%v)", info, err)
		}
	})
}

func TestADirectoryHasNoCheckpoints(t *testing.T) {
	c, _ := stacked(t)
	wantError(t, errorOf(c.ListCheckpoints(t.Context(), "/")), errors.ErrUnsupported)
}
