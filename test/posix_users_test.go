package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/libc"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// asUser runs calls on a thread that has the file rights of a user, whose own
// group has the same number. The thread ends with them.
func asUser(t *testing.T, uid int, groups []int, calls func()) {
	t.Helper()
	done := make(chan error, 1)
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if err := errors.Join(unix.Setgroups(groups), unix.Setfsgid(uid), unix.Setfsuid(uid)); err != nil {
			done <- err
			return
		}
		calls()
	}()
	check(t, <-done)
}

func expectSuccess(t *testing.T, what string, err error) {
	t.Helper()
	if err != nil {
		t.Errorf("%s: %v", what, err)
	}
}

func openAndClose(path string, flags int) error {
	file, err := os.OpenFile(path, flags, 0o644)
	if err != nil {
		return err
	}
	return file.Close()
}

func standing(t *testing.T, path string) string {
	t.Helper()
	stat := lstatOf(t, path)
	return fmt.Sprintf("%d:%d %o", stat.Uid, stat.Gid, stat.Mode&0o7777)
}

func makeOwned(t *testing.T, path string, uid, gid int, mode uint32) string {
	t.Helper()
	if mode&unix.S_IFDIR != 0 {
		check(t, os.Mkdir(path, 0))
	} else {
		check(t, libc.WriteFile(path, []byte("data"), 0))
	}
	check(t, errors.Join(os.Chown(path, uid, gid), unix.Chmod(path, mode&0o7777)))
	return path
}

func posixManyGroups(t *testing.T, dir string) {
	var groups []int
	for gid := 2001; gid <= 2100; gid++ {
		groups = append(groups, gid)
	}
	team := makeOwned(t, filepath.Join(dir, "team"), 0, 2100, unix.S_IFDIR|0o770)
	file := makeOwned(t, filepath.Join(team, "f"), 0, 2050, 0o660)
	// The same user comes back with other groups, and then with the first again.
	for _, held := range [][]int{groups, groups[:99], groups} {
		asUser(t, 1000, held, func() {
			_, listErr := os.ReadDir(team)
			mine := filepath.Join(team, "mine")
			for i, err := range []error{listErr, libc.WriteFile(file, []byte("x"), 0), libc.WriteFile(mine, nil, 0o600), os.Chown(mine, -1, 2077), os.Remove(mine)} {
				if len(held) == len(groups) {
					expectSuccess(t, fmt.Sprint("a member's call ", i), err)
				} else {
					expectErrno(t, fmt.Sprint("an outsider's call ", i), err, unix.EACCES)
				}
			}
		})
	}
}

func posixStickyAndSetgid(t *testing.T, dir string) {
	shared := makeOwned(t, filepath.Join(dir, "shared"), 0, 3000, unix.S_IFDIR|0o3777)
	file, sub := filepath.Join(shared, "f"), filepath.Join(shared, "sub")
	asUser(t, 1000, nil, func() {
		expectSuccess(t, "create", errors.Join(libc.WriteFile(file, nil, 0o700), os.Mkdir(sub, 0o700)))
		expectSuccess(t, "chmod outside the group", unix.Chmod(file, 0o2750))
	})
	expectEqual(t, "the file", standing(t, file), "1000:3000 750")
	expectEqual(t, "the directory", standing(t, sub), "1000:3000 2700")
	asUser(t, 1001, nil, func() {
		expectErrno(t, "a stranger's unlink", unix.Unlink(file), unix.EPERM)
		expectErrno(t, "a stranger's rename", unix.Rename(file, file+"2"), unix.EPERM)
	})
	asUser(t, 1000, []int{3000}, func() { expectSuccess(t, "chmod within the group", unix.Chmod(file, 0o2750)) })
	expectEqual(t, "the file", standing(t, file), "1000:3000 2750")
}

func posixOwnership(t *testing.T, dir string) {
	file := makeOwned(t, filepath.Join(dir, "f"), 1000, 1000, 0o666)
	asUser(t, 1000, nil, func() {
		expectErrno(t, "giving a file away", os.Chown(file, 1001, -1), unix.EPERM)
		expectErrno(t, "a foreign group", os.Chown(file, -1, 1001), unix.EPERM)
	})
	asUser(t, 1001, nil, func() {
		expectErrno(t, "a stranger's chmod", os.Chmod(file, 0o777), unix.EPERM)
		expectErrno(t, "a stranger's choice of time", unix.Utimes(file, make([]unix.Timeval, 2)), unix.EPERM)
		expectSuccess(t, "a writer's touch", unix.UtimesNanoAt(unix.AT_FDCWD, file, nil, 0))
		expectSuccess(t, "a writer's truncate", os.Truncate(file, 1))
		expectSuccess(t, "a writer's rewrite", libc.WriteFile(file, []byte("theirs"), 0))
		expectSuccess(t, "a writer's rename", os.Rename(file, file+"2"))
		expectSuccess(t, "a writer's next close", openAndClose(file+"2", os.O_WRONLY))
	})
	expectFile(t, file+"2", []byte("theirs"))
	expectEqual(t, "the file", standing(t, file+"2"), "1000:1000 666")
}

func posixRightsAreSettledAtOpen(t *testing.T, dir string) {
	for _, mode := range []os.FileMode{0o200, 0o600} {
		path := makeOwned(t, filepath.Join(dir, mode.String()), 1000, 1000, uint32(mode))
		asUser(t, 1000, nil, func() {
			file, err := os.OpenFile(path, os.O_WRONLY, 0)
			if expectSuccess(t, "open", err); err != nil {
				return
			}
			_, before := libc.Of(file).WriteAt([]byte("A"), 1)
			chmod := file.Chmod(0)
			_, after := libc.Of(file).WriteAt([]byte("Axy"), 3)
			expectSuccess(t, "calls through the open file", errors.Join(before, chmod, after, file.Truncate(5), file.Close()))
			expectErrno(t, "a new open", openAndClose(path, os.O_WRONLY), unix.EACCES)
		})
		expectFile(t, path, []byte("dAtAx"))
	}
}

func posixWritesDropSetID(t *testing.T, dir string) {
	for name, change := range map[string]func(file *os.File) error{
		"write":    func(file *os.File) error { _, err := libc.Of(file).WriteString("x"); return err },
		"truncate": func(file *os.File) error { return file.Truncate(1) },
	} {
		path := makeOwned(t, filepath.Join(dir, name), 0, 0, 0o6777)
		asUser(t, 1000, nil, func() {
			file, err := os.OpenFile(path, os.O_WRONLY, 0)
			if expectSuccess(t, "open", err); err == nil {
				expectSuccess(t, name, change(file))
				t.Cleanup(func() { check(t, file.Close()) })
			}
		})
		expectEqual(t, "after a "+name, standing(t, path), "0:0 777")
	}
	path := makeOwned(t, filepath.Join(dir, "chown"), 0, 0, 0o6755)
	check(t, os.Chown(path, 1000, 1000))
	expectEqual(t, "after a chown", standing(t, path), "1000:1000 755")
}

func TestMountAdmitsOnlyItsOwnerByDefault(t *testing.T) {
	testenv.Root(t)
	mount := posixShm.mount(t)
	if result := (rig.Launch{User: rig.Nobody}).Run(t, "ls", mount.Dir); result.Code == 0 {
		t.Error("a stranger listed the mount")
	}
}

func TestOrdinaryUserWorksOnTheirMount(t *testing.T) {
	testenv.Root(t)
	testenv.Program(t, "fusermount3", "fuse3")
	user := rig.Launch{User: rig.Nobody}
	testenv.Require(t, user.Run(t, "test", "-w", "/dev/fuse").Code == 0, "ordinary users cannot open /dev/fuse; chmod 666 it")
	for _, source := range []posixSource{posixShm, posixShmWriteback, posixDir} {
		t.Run(source.name, func(t *testing.T) {
			args := source.args(t)
			if args[0] == "--dir" {
				rig.OwnedBy(t, user, args[1])
			}
			if source.writeback {
				args = append(args, "--writeback")
			}
			mount := user.Mount(t, args...)
			got := user.Must(t, "sh", "-ec", `cd "$0"; mkdir d; echo one >d/f; chmod 400 d/f; cp -a d e; flock e/f cat e/f
				echo two 2>/dev/null >>e/f || echo refused; stat -c '%u %a' e/f; rm -rf d e; ls`, mount.Dir)
			expectEqual(t, "output", got, "one\nrefused\n65534 400\n")
			mount.Unmount()
		})
	}
}
