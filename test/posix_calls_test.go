package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/libc"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// TestPosixCalls runs each case on a local directory too, which shows that what
// it expects is what Linux does.
func TestPosixCalls(t *testing.T) {
	testenv.Root(t)
	run := func(t *testing.T, top string) {
		for _, c := range []struct {
			name string
			run  func(t *testing.T, dir string)
		}{
			{"times", posixTimes}, {"special files", posixSpecialFiles}, {"renames", posixRenames},
			{"odd names", posixOddNames}, {"long listing", posixLongListing}, {"open and unlinked", posixOpenUnlinked},
			{"tmpfile", posixTmpfile}, {"holes", posixHoles}, {"xattrs", posixXattrs}, {"append", posixAppend},
			{"mappings", posixMappings}, {"copies in the kernel", posixKernelCopies}, {"execution", posixExecution},
			{"process locks", posixLocksBelongToTheProcess}, {"open file locks", posixLocksOfAnOpenFile},
			{"many groups", posixManyGroups}, {"sticky and setgid", posixStickyAndSetgid}, {"ownership", posixOwnership},
			{"rights at open", posixRightsAreSettledAtOpen}, {"set-ID bits", posixWritesDropSetID},
		} {
			t.Run(c.name, func(t *testing.T) { c.run(t, freshDir(t, top)) })
		}
	}
	t.Run("local directory", func(t *testing.T) { run(t, testenv.Dir(t)) })
	for _, source := range []posixSource{posixShm, posixShmWriteback, posixDir, posixDirWriteback} {
		t.Run(source.name, func(t *testing.T) {
			mount := source.mount(t, "--allow-other")
			run(t, mount.Dir)
			expectRingsIfUnderRun(t, mount)
			mount.Unmount()
		})
	}
}

// go-fuse makes this name up, and no node or open file is behind it.
func TestThePollProbeIsNoFile(t *testing.T) {
	mount := posixDir.mount(t)
	probe := openAt(t, mount.Path(".go-fuse-epoll-hack"), os.O_RDONLY)
	if os.Geteuid() == 0 { // the kernel turns other writers away
		_, err := openAt(t, probe.Name(), os.O_WRONLY).Write(make([]byte, 4096))
		expectErrno(t, "write", err, unix.EPERM)
	}
	expectErrno(t, "flock", unix.Flock(int(probe.Fd()), unix.LOCK_EX), unix.EPERM)
	expectErrno(t, "link", os.Link(probe.Name(), mount.Path("link")), unix.EPERM)
	check(t, libc.WriteFile(mount.Path("f"), []byte("still served"), 0o644))
}

func expectErrno(t *testing.T, what string, err error, want syscall.Errno) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func expectEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// openAt opens a file until the test ends.
func openAt(t *testing.T, path string, flags int) *os.File {
	t.Helper()
	file, err := os.OpenFile(path, flags, 0o644)
	check(t, err)
	t.Cleanup(func() {
		if err := file.Close(); !errors.Is(err, os.ErrClosed) {
			check(t, err)
		}
	})
	return file
}

func createAt(t *testing.T, path string) *os.File {
	t.Helper()
	return openAt(t, path, os.O_RDWR|os.O_CREATE|os.O_EXCL)
}

func putAt(t *testing.T, file *os.File, offset int64, text string) {
	t.Helper()
	_, err := libc.Of(file).WriteAt([]byte(text), offset)
	check(t, err)
}

func textAt(t *testing.T, file *os.File, offset int64, length int) string {
	t.Helper()
	text, err := io.ReadAll(io.NewSectionReader(file, offset, int64(length)))
	check(t, err)
	return string(text)
}

func lstatOf(t *testing.T, path string) (stat unix.Stat_t) {
	t.Helper()
	check(t, unix.Lstat(path, &stat))
	return stat
}

func fstatOf(t *testing.T, file *os.File) (stat unix.Stat_t) {
	t.Helper()
	check(t, unix.Fstat(int(file.Fd()), &stat))
	return stat
}

func namesIn(t *testing.T, dir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	check(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func posixTimes(t *testing.T, dir string) {
	path := filepath.Join(dir, "f")
	file := createAt(t, path)
	for _, times := range [][]unix.Timespec{
		{{Sec: 1234567890, Nsec: 123456789}, {Sec: 987654321, Nsec: 999999999}},
		{{Sec: -1000, Nsec: 1}, {Sec: 5e9, Nsec: 2}},
	} {
		// As in cp -p, the times are set while data is still buffered.
		putAt(t, file, 0, "data")
		check(t, unix.UtimesNano(path, times))
		check(t, file.Sync())
		stat := lstatOf(t, path)
		expectEqual(t, "times", [2]unix.Timespec{stat.Atim, stat.Mtim}, [2]unix.Timespec(times))
	}
	check(t, unix.UtimesNano(path, []unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: 7}}))
	check(t, file.Close())
	stat := lstatOf(t, path)
	expectEqual(t, "times", [2]int64{stat.Atim.Sec, stat.Mtim.Sec}, [2]int64{-1000, 7})

	putAt(t, openAt(t, path, os.O_WRONLY), 0, "more")
	if age := time.Since(time.Unix(lstatOf(t, path).Mtim.Sec, 0)); age.Abs() > time.Hour {
		t.Errorf("just after a write the file is %v old", age)
	}
}

func posixSpecialFiles(t *testing.T, dir string) {
	for name, want := range map[string]unix.Stat_t{
		"fifo": {Mode: unix.S_IFIFO | 0o600}, "socket": {Mode: unix.S_IFSOCK | 0o600}, "regular": {Mode: unix.S_IFREG | 0o600},
		"char": {Mode: unix.S_IFCHR | 0o600, Rdev: unix.Mkdev(1, 3)}, "block": {Mode: unix.S_IFBLK | 0o600, Rdev: unix.Mkdev(4000, 70000)},
	} {
		check(t, unix.Mknod(filepath.Join(dir, name), want.Mode, int(want.Rdev)))
		stat := lstatOf(t, filepath.Join(dir, name))
		expectEqual(t, name, [2]uint64{uint64(stat.Mode), stat.Rdev}, [2]uint64{uint64(want.Mode), want.Rdev})
	}
	fifo := openAt(t, filepath.Join(dir, "fifo"), os.O_RDWR)
	asUser(t, 1000, nil, func() {
		expectErrno(t, "a stranger's open of a FIFO", openAndClose(fifo.Name(), os.O_RDWR), unix.EACCES)
	})
	_, err := fifo.WriteString("ping")
	check(t, err)
	got := make([]byte, 4)
	_, err = io.ReadFull(fifo, got)
	check(t, err)
	expectEqual(t, "through the FIFO", string(got), "ping")
	check(t, openAt(t, dir, os.O_RDONLY).Sync())
}

func posixRenames(t *testing.T, dir string) {
	in := func(name string) string { return filepath.Join(dir, name) }
	rename := func(from, to string, flags uint) error {
		return unix.Renameat2(unix.AT_FDCWD, in(from), unix.AT_FDCWD, in(to), flags)
	}
	check(t, errors.Join(libc.WriteFile(in("a"), []byte("a"), 0o644), libc.WriteFile(in("b"), []byte("b"), 0o644),
		os.MkdirAll(in("full/sub"), 0o755), os.Mkdir(in("empty"), 0o755), os.Link(in("a"), in("twin"))))
	for _, refusal := range []struct {
		from, to string
		flags    uint
		want     syscall.Errno
	}{
		{"none", "a", 0, unix.ENOENT}, {"a", "empty", 0, unix.EISDIR}, {"empty", "a", 0, unix.ENOTDIR},
		{"empty", "full", 0, unix.ENOTEMPTY}, {"full", "full/sub/inner", 0, unix.EINVAL},
		{"a", "b", unix.RENAME_NOREPLACE, unix.EEXIST}, {"a", "none", unix.RENAME_EXCHANGE, unix.ENOENT},
		{"a", strings.Repeat("n", 256), 0, unix.ENAMETOOLONG},
	} {
		expectErrno(t, fmt.Sprint(refusal), rename(refusal.from, refusal.to, refusal.flags), refusal.want)
	}
	expectErrno(t, "rmdir", unix.Rmdir(in("full")), unix.ENOTEMPTY)
	expectErrno(t, "a link to a directory", unix.Link(in("full"), in("x")), unix.EPERM)

	check(t, rename("a", "twin", 0))
	expectEqual(t, "links after a rename onto itself", lstatOf(t, in("a")).Nlink, 2)
	check(t, rename("a", "c", unix.RENAME_NOREPLACE))
	check(t, rename("c", "full/sub", unix.RENAME_EXCHANGE))
	expectFile(t, in("full/sub"), []byte("a"))
	check(t, rename("full", "empty", 0))
	check(t, rename("b", "empty/sub", 0))
	expectFile(t, in("empty/sub"), []byte("b"))
	expectEqual(t, "names", strings.Join(namesIn(t, dir), " "), "c empty twin")
	expectEqual(t, "links of the directory", lstatOf(t, dir).Nlink, 4)
}

func posixOddNames(t *testing.T, dir string) {
	names := []string{"\x01", "\n", " ", "...", "A", "a", `a\b`, "e\u0301", strings.Repeat("n", 255), "\u00e9", "\xff\xfe"}
	for _, name := range names {
		check(t, libc.WriteFile(filepath.Join(dir, name), []byte(name), 0o644))
	}
	for _, name := range names {
		expectFile(t, filepath.Join(dir, name), []byte(name))
	}
	if got := namesIn(t, dir); !slices.Equal(got, names) {
		t.Errorf("listed %q", got)
	}
	expectErrno(t, "a long name", libc.WriteFile(filepath.Join(dir, strings.Repeat("n", 256)), nil, 0o644), unix.ENAMETOOLONG)
	target := strings.Repeat("\xff/", 2047)
	check(t, os.Symlink(target, filepath.Join(dir, "link")))
	got, err := os.Readlink(filepath.Join(dir, "link"))
	check(t, err)
	expectEqual(t, "a long link's target is intact", got == target, true)
}

// posixLongListing removes names as it lists them, like rm -r.
func posixLongListing(t *testing.T, dir string) {
	const count = 300
	for i := range count {
		check(t, unix.Mkfifo(filepath.Join(dir, fmt.Sprintf("%0200d", i)), 0o600))
	}
	listing, removed := openAt(t, dir, os.O_RDONLY), 0
	for {
		names, err := listing.Readdirnames(7)
		if errors.Is(err, io.EOF) {
			break
		}
		check(t, err)
		for _, name := range names {
			check(t, os.Remove(filepath.Join(dir, name)))
			removed++
		}
	}
	expectEqual(t, "names removed", removed, count)
}

func posixOpenUnlinked(t *testing.T, dir string) {
	file := createAt(t, filepath.Join(dir, "f"))
	putAt(t, file, 0, "before")
	check(t, os.Remove(file.Name()))
	check(t, os.Remove(dir))
	putAt(t, file, 6, " and after!")
	check(t, errors.Join(file.Truncate(16), file.Chmod(0o600), file.Sync()))
	stat := fstatOf(t, file)
	expectEqual(t, "links, size and mode", fmt.Sprintf("%d %d %o", stat.Nlink, stat.Size, stat.Mode), "0 16 100600")
	expectFile(t, fmt.Sprintf("/proc/self/fd/%d", file.Fd()), []byte("before and after"))
}

func posixTmpfile(t *testing.T, dir string) {
	path := filepath.Join(dir, "named")
	link := func(file *os.File) error {
		return unix.Linkat(unix.AT_FDCWD, fmt.Sprintf("/proc/self/fd/%d", file.Fd()), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
	}
	expectErrno(t, "a link despite O_EXCL", link(openAt(t, dir, unix.O_TMPFILE|os.O_RDWR|os.O_EXCL)), unix.ENOENT)
	dropped, kept := openAt(t, dir, unix.O_TMPFILE|os.O_RDWR), openAt(t, dir, unix.O_TMPFILE|os.O_WRONLY)
	putAt(t, kept, 0, "kept")
	expectEqual(t, "names", len(namesIn(t, dir)), 0)
	check(t, link(kept))
	expectEqual(t, "links", fstatOf(t, kept).Nlink, 1)
	check(t, errors.Join(kept.Close(), dropped.Close()))
	expectFile(t, path, []byte("kept"))
	check(t, os.Remove(path))
	rig.Eventually(t, "nothing is left behind", func() bool { return os.Remove(dir) == nil })
}

func posixHoles(t *testing.T, dir string) {
	const far = 5 << 30
	file := createAt(t, filepath.Join(dir, "f"))
	fd, block := int(file.Fd()), strings.Repeat("x", 1<<16)
	seek := func(from int64, whence int) int64 {
		t.Helper()
		offset, err := unix.Seek(fd, from, whence)
		check(t, err)
		return offset
	}
	putAt(t, file, 0, block+block+block)
	putAt(t, file, far, block)
	expectEqual(t, "the first hole", seek(0, unix.SEEK_HOLE), 3<<16)
	expectEqual(t, "the data after it", seek(3<<16, unix.SEEK_DATA), far)
	_, err := unix.Seek(fd, far+1<<16, unix.SEEK_DATA)
	expectErrno(t, "data past the end", err, unix.ENXIO)
	if blocks := fstatOf(t, file).Blocks; blocks < 512 || blocks > 8192 {
		t.Errorf("256 KiB take %d blocks", blocks)
	}

	check(t, unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 1<<16, 1<<16))
	expectEqual(t, "the punched hole", seek(0, unix.SEEK_HOLE), 1<<16)
	check(t, unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 1, 2))
	expectEqual(t, "punched bytes", textAt(t, file, 0, 4), "x\x00\x00x")
	check(t, file.Truncate(1))
	check(t, unix.Fallocate(fd, 0, 0, 8))
	check(t, unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, 0, 1<<20))
	expectFile(t, file.Name(), []byte("x\x00\x00\x00\x00\x00\x00\x00"))
}

func posixXattrs(t *testing.T, dir string) {
	path, into := createAt(t, filepath.Join(dir, "f")).Name(), make([]byte, 64)
	expectErrno(t, "replace what is not there", unix.Setxattr(path, "user.a", nil, unix.XATTR_REPLACE), unix.ENODATA)
	check(t, unix.Setxattr(path, "user.a", []byte("\x00value"), unix.XATTR_CREATE))
	check(t, unix.Setxattr(dir, "user.empty", nil, 0))
	expectErrno(t, "create what is there", unix.Setxattr(path, "user.a", nil, unix.XATTR_CREATE), unix.EEXIST)
	expectErrno(t, "an unknown namespace", unix.Setxattr(path, "other.a", nil, 0), unix.EOPNOTSUPP)
	_, err := unix.Getxattr(path, "user.a", into[:2])
	expectErrno(t, "a short buffer", err, unix.ERANGE)
	size, err := unix.Getxattr(path, "user.a", nil)
	check(t, err)
	_, err = unix.Getxattr(path, "user.a", into)
	check(t, err)
	expectEqual(t, "the value", string(into[:size]), "\x00value")
	size, err = unix.Listxattr(dir, into)
	check(t, err)
	expectEqual(t, "the list", string(into[:size]), "user.empty\x00")
	check(t, unix.Removexattr(path, "user.a"))
	expectErrno(t, "a second removal", unix.Removexattr(path, "user.a"), unix.ENODATA)
}

func posixAppend(t *testing.T, dir string) {
	plain := createAt(t, filepath.Join(dir, "log"))
	first, second := openAt(t, plain.Name(), os.O_WRONLY|os.O_APPEND), openAt(t, plain.Name(), os.O_WRONLY|os.O_APPEND|os.O_SYNC)
	add := func(file *os.File, text string) {
		_, err := libc.Of(file).WriteString(text)
		check(t, err)
	}
	add(first, "gone")
	check(t, plain.Truncate(0))
	add(first, "a")
	add(second, "b")
	putAt(t, plain, 3, "c")
	add(first, "d")
	offset, err := first.Seek(0, io.SeekCurrent)
	check(t, err)
	expectEqual(t, "the offset after an append", offset, 5)
	expectFile(t, plain.Name(), []byte("ab\x00cd"))
}

func mapped(t *testing.T, file *os.File, length, protection, flags int) []byte {
	t.Helper()
	memory, err := libc.Mmap(int(file.Fd()), 0, length, protection, flags)
	check(t, err)
	t.Cleanup(func() { check(t, libc.Munmap(memory)) })
	return memory
}

func posixMappings(t *testing.T, dir string) {
	want := testenv.Bytes(1, 3<<20+100)
	file := createAt(t, filepath.Join(dir, "new"))
	putAt(t, file, 0, string(want))
	path := filepath.Join(dir, "f")
	check(t, errors.Join(libc.WriteFile(path, []byte("old"), 0o644), file.Chmod(0o444), os.Rename(file.Name(), path)))

	private := mapped(t, file, len(want), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	shared := mapped(t, file, len(want), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	expectEqual(t, "both mappings show the file", bytes.Equal(private, want) && bytes.Equal(shared, want), true)
	copy(private, "private")
	copy(shared[5000:], "shared")
	expectEqual(t, "a read of a store to the mapping", textAt(t, file, 5000, 6), "shared")
	putAt(t, file, 9000, "written")
	expectEqual(t, "the mapping after a write", string(shared[9000:9007]), "written")
	copy(shared[len(want)-4:], "last")
	check(t, unix.Msync(shared, unix.MS_SYNC))

	copy(want[5000:], "shared")
	copy(want[9000:], "written")
	copy(want[len(want)-4:], "last")
	expectFile(t, path, want)
}

func posixKernelCopies(t *testing.T, dir string) {
	want := testenv.Bytes(1, 2<<20+7)
	from := createAt(t, filepath.Join(dir, "from"))
	putAt(t, from, 0, string(want))
	var pipe [2]int
	check(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	defer func() { check(t, errors.Join(unix.Close(pipe[0]), unix.Close(pipe[1]))) }()
	for name, move := range map[string]func(to int, offset *int64) (int, error){
		"copy_file_range": func(to int, offset *int64) (int, error) {
			return libc.CopyFileRange(int(from.Fd()), offset, to, nil, len(want), 0)
		},
		"sendfile": func(to int, offset *int64) (int, error) { return libc.Sendfile(to, int(from.Fd()), offset, len(want)) },
		"splice": func(to int, offset *int64) (int, error) {
			moved, err := libc.Splice(int(from.Fd()), offset, pipe[1], nil, len(want), 0)
			if err == nil {
				moved, err = libc.Splice(pipe[0], nil, to, nil, int(moved), 0)
			}
			return int(moved), err
		},
	} {
		to := createAt(t, filepath.Join(dir, name))
		for offset := int64(0); offset < int64(len(want)); {
			if moved, err := move(int(to.Fd()), &offset); !errors.Is(err, unix.EINTR) && (err != nil || moved == 0) {
				t.Fatalf("%s at %d: moved %d, %v", name, offset, moved, err)
			}
		}
		expectFile(t, to.Name(), want)
	}
}

func posixExecution(t *testing.T, dir string) {
	// Another process writes it, so that no child of this one inherits the descriptor.
	program := filepath.Join(dir, "echo")
	rig.Must(t, "install", "-m", "711", testenv.Program(t, "echo", "coreutils"), program)
	expectEqual(t, "output", rig.Launch{User: rig.Nobody}.Must(t, program, "-n", "ran"), "ran")
}
