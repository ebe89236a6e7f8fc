package e2e

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// randomACL is mostly valid, and mostly generous, so that many calls get far.
func randomACL(random *rand.Rand) []byte {
	value := binary.LittleEndian.AppendUint32(nil, 2)
	add := func(tag uint16, id uint32) {
		value = binary.LittleEndian.AppendUint16(value, tag)
		value = binary.LittleEndian.AppendUint16(value, uint16(random.IntN(8)|random.IntN(8)))
		value = binary.LittleEndian.AppendUint32(value, id)
	}
	for tag, named := uint16(1), false; tag <= 32; tag *= 2 {
		switch {
		case tag == 2 || tag == 8:
			for id := uint32(1000); id < 1004; id++ {
				if random.IntN(4) == 0 {
					add(tag, id)
					named = true
				}
			}
		case tag == 16 && !named && random.IntN(4) > 0, random.IntN(100) == 0:
		default:
			add(tag, ^uint32(0))
		}
	}
	return value
}

func xattrOf(path, name string) string {
	value := make([]byte, 4096)
	length, err := unix.Getxattr(path, name, value)
	return fmt.Sprintf("%x %v", value[:max(length, 0)], err)
}

// rightsAt describes all that decides who may use a file.
func rightsAt(path string) string {
	var stat unix.Stat_t
	err := unix.Lstat(path, &stat)
	return fmt.Sprintf("%d:%d %o %v, access %s, default %s", stat.Uid, stat.Gid, stat.Mode, err, xattrOf(path, vfs.AccessACL), xattrOf(path, vfs.DefaultACL))
}

func randomRightsCall(random *rand.Rand) (string, func(path string) error) {
	name, acl := []string{vfs.AccessACL, vfs.DefaultACL}[random.IntN(2)], randomACL(random)
	mode, id, want := random.Uint32N(0o4000)|random.Uint32N(0o1000), 1000+random.IntN(4), 1+random.Uint32N(7)
	open := func(flags int) func(string) error {
		return func(path string) error {
			fd, err := unix.Open(path, flags|unix.O_NONBLOCK|unix.O_CLOEXEC, mode&0o777)
			if err == nil {
				err = unix.Close(fd)
			}
			return err
		}
	}
	calls := []struct {
		what   string
		weight int
		run    func(string) error
	}{
		{fmt.Sprintf("set %s to %x", name, acl), 8, func(path string) error { return unix.Setxattr(path, name, acl, 0) }},
		{"remove " + name, 1, func(path string) error { return unix.Removexattr(path, name) }},
		{fmt.Sprintf("chmod %o", mode), 2, func(path string) error { return unix.Chmod(path, mode) }},
		{fmt.Sprint("chown ", id), 1, func(path string) error { return unix.Chown(path, id, 1000+int(want%4)) }},
		{fmt.Sprintf("mkdir %o", mode), 5, func(path string) error { return unix.Mkdir(path, mode) }},
		{fmt.Sprintf("mkfifo %o", mode), 1, func(path string) error { return unix.Mkfifo(path, mode&0o777) }},
		{fmt.Sprintf("create %o", mode), 2, open(unix.O_CREAT | unix.O_EXCL | unix.O_WRONLY)},
		{"open to read", 3, open(unix.O_RDONLY)},
		{"open to update", 3, open(unix.O_RDWR)},
		{fmt.Sprint("access ", want), 4, func(path string) error { return unix.Faccessat2(unix.AT_FDCWD, path, want, unix.AT_EACCESS) }},
		{"truncate", 1, func(path string) error { return unix.Truncate(path, 0) }},
		{"unlink", 3, unix.Unlink},
		{"rmdir", 2, unix.Rmdir},
		{"rename", 1, func(path string) error { return unix.Rename(path, filepath.Join(filepath.Dir(path), "a")) }},
	}
	for {
		if call := calls[random.IntN(len(calls))]; random.IntN(8) < call.weight {
			return call.what, call.run
		}
	}
}

// withUmask runs calls as a user, on a thread with a umask of its own.
func withUmask(t *testing.T, uid int, groups []int, umask int, calls func()) {
	t.Helper()
	asUser(t, uid, groups, func() {
		runtime.LockOSThread()
		expectSuccess(t, "unshare", unix.Unshare(unix.CLONE_FS))
		unix.Umask(umask)
		calls()
	})
}

func newExt4(t *testing.T) string {
	t.Helper()
	dir, image := testenv.Dir(t), testenv.Dir(t)+"/image"
	var stat unix.Statfs_t
	if check(t, unix.Statfs(dir, &stat)); stat.Type != unix.EXT4_SUPER_MAGIC {
		rig.Must(t, testenv.Program(t, "mkfs.ext4", "e2fsprogs"), "-q", image, "16M")
		rig.Must(t, "mount", "-o", "loop", image, dir)
		t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	}
	return dir
}

func TestACLsAgreeWithExt4(t *testing.T) {
	testenv.Root(t)
	server := rig.Serve(t, rig.ServerOptions{Size: "32M"})
	ext4, random := newExt4(t), testenv.Rand(t)
	mounts := []*rig.Mounted{
		rig.Mount(t, "--server", server.URL("tcp"), "--allow-other"),
		rig.Mount(t, "--server", server.URL("shm"), "--allow-other"),
		rig.Mount(t, "--server", server.URL("tcp")), // for root alone, where the kernel knows of no ACLs
	}
	for _, dir := range []string{ext4, mounts[0].Dir} {
		makeOwned(t, dir+"/top", 0, 0, unix.S_IFDIR|0o777)
	}
	outcomes := map[string]int{}
	for step := range testenv.Number(t, "CRFS_ACL_STEPS", 2000) {
		path := "top"
		for range 1 + random.IntN(3)/2 + random.IntN(4)/3 {
			path += "/" + string(rune('a'+random.IntN(3)))
		}
		uid, groups, mount := 1000+random.IntN(4), []int{1000 + random.IntN(4)}, mounts[random.IntN(2)]
		if random.IntN(4) == 0 {
			uid, mount = 0, mounts[random.IntN(3)]
		}
		what, call := randomRightsCall(random)
		var want, got error
		withUmask(t, uid, groups, []int{0, 0o022, 0o027}[random.IntN(3)], func() { want, got = call(ext4+"/"+path), call(mount.Path(path)) })
		wantRights, gotRights := rightsAt(ext4+"/"+path), rightsAt(mounts[step%3].Path(path))
		if !errors.Is(got, want) || gotRights != wantRights {
			t.Fatalf("step %d: user %d in %v: %s on %s\next4: %v, %s\ncrfs: %v, %s", step, uid, groups, what, path, want, wantRights, got, gotRights)
		}
		if uid != 0 && !strings.Contains(wantRights, "access  ") {
			outcomes[fmt.Sprint(want)]++
		}
	}
	if t.Log("users' calls on files with ACLs: ", outcomes); outcomes["<nil>"] < 50 || outcomes[unix.EACCES.Error()] < 50 {
		t.Error("too few were allowed, or too few refused, to show anything")
	}
}

func TestACLsOutliveSnapshotsAndTheServer(t *testing.T) {
	testenv.Root(t)
	setfacl, drain := testenv.Program(t, "setfacl", "acl"), testenv.Dir(t)
	serve := func() *rig.Mounted {
		server := rig.Serve(t, rig.ServerOptions{Size: "32M", Args: []string{"--drain", drain}})
		return rig.Mount(t, "--server", server.URL("tcp"), "--allow-other")
	}
	mount, staged := serve(), newExt4(t)+"/staged"
	putFile(t, staged+"/shared", []byte("weights"))
	putFile(t, staged+"/private", []byte("secret"))
	check(t, errors.Join(os.Chmod(staged+"/shared", 0o600), os.Chmod(staged+"/private", 0o600), os.Chmod(staged, 0o700), os.Mkdir(mount.Path("job"), 0o755)))
	rig.Must(t, setfacl, "-m", "u:1000:rx,d:g:1001:r", staged)
	rig.Must(t, setfacl, "-m", "u:1000:r", staged+"/shared")
	expectKept := func(dir string) {
		t.Helper()
		for _, name := range []string{"/", "/shared", "/private"} {
			expectEqual(t, dir+name, rightsAt(dir+name), rightsAt(staged+name))
		}
		asUser(t, 1000, nil, func() {
			expectSuccess(t, "the named user's read", openAndClose(dir+"/shared", os.O_RDONLY))
			expectErrno(t, "a read of another file", openAndClose(dir+"/private", os.O_RDONLY), unix.EACCES)
		})
	}
	rig.Must(t, "cp", "-a", staged, mount.Path("work"))
	expectKept(mount.Path("work"))
	rig.Must(t, "crfs", "commit", "--snapshot", mount.Path("work"), mount.Path("job/1"))
	expectKept(mount.Path("job/1"))
	expectErrno(t, "a change to a checkpoint's ACL", unix.Removexattr(mount.Path("job/1/shared"), vfs.AccessACL), unix.EPERM)
	rig.Must(t, "crfs", "restore", mount.Path("job/1"), mount.Path("again"))
	expectKept(mount.Path("again"))
	rig.Must(t, "crfs", "wait", mount.Path("job/1"))

	mount = serve()
	expectLatest(t, mount.Path("job/1"), mount.Path("job"))
	expectKept(mount.Path("job/1"))
}

func TestFilesWithoutACLsCostTheServerNoCallForThem(t *testing.T) {
	testenv.Root(t)
	server := rig.Serve(t, rig.ServerOptions{Size: "32M", Args: []string{"--lease", "1h"}})
	private, shared := rig.Mount(t, "--server", server.URL("tcp")), rig.Mount(t, "--server", server.URL("tcp"), "--allow-other")
	makeOwned(t, private.Path("theirs"), 1001, 1001, unix.S_IFDIR|0o755)
	makeOwned(t, private.Path("theirs/f"), 1001, 1001, 0o644)
	const reads = 200
	cost := func(mount *rig.Mounted, uid int) (calls, getxattrs float64) {
		before := statsOf(t, mount.Dir)
		asUser(t, uid, nil, func() {
			for range reads {
				expectSuccess(t, "open", openAndClose(mount.Path("theirs/f"), os.O_RDONLY))
			}
		})
		awaitReleases(t, mount)
		after := statsOf(t, mount.Dir)
		each := func(name string) float64 { return math.Round((after[name].Value - before[name].Value) / reads) }
		for name := range after {
			if strings.HasSuffix(name, "tcp_calls_total") {
				calls += each(name)
			}
		}
		return calls, each("fuse_getxattr_requests_total")
	}
	calls, getxattrs := cost(private, 0)
	strangersCalls, strangersGetxattrs := cost(shared, 1000)
	t.Logf("an open and a close take %v calls; the kernel asks a shared mount for %v ACLs", calls, strangersGetxattrs)
	if calls == 0 || strangersCalls != calls || getxattrs != 0 {
		t.Errorf("a stranger's take %v calls, and root's own mount is asked for %v ACLs", strangersCalls, getxattrs)
	}
}
