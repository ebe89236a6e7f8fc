package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// onTwoMounts runs a test on two mounts of one server, in each mode.
func onTwoMounts(t *testing.T, test func(t *testing.T, a, b *rig.Mounted)) {
	for name, flags := range map[string][]string{"direct": nil, "writeback": {"--writeback"}} {
		t.Run(name, func(t *testing.T) {
			args := append(viaScheme("shm")(t), flags...)
			test(t, rig.Mount(t, args...), rig.Mount(t, args...))
		})
	}
}

func TestOneRequestPerWrite(t *testing.T) {
	const writes = 500
	for _, source := range []posixSource{posixShm, posixShmWriteback} {
		t.Run(source.name, func(t *testing.T) {
			mount := source.mount(t)
			file := createAt(t, mount.Path("f"))
			before := statsOf(t, mount.Dir)
			for i := range writes {
				putAt(t, file, int64(i*4096), strings.Repeat("x", 4096))
			}
			putAt(t, file, writes*4096, strings.Repeat("x", 512<<10))
			check(t, file.Close())
			after := statsOf(t, mount.Dir)
			requests := func(kind string) int {
				name := "fuse_" + kind + "_requests_total"
				return int(after[name].Value - before[name].Value)
			}
			if got := requests("write"); source.writeback && (got == 0 || got > writes/4) || !source.writeback && got != writes+1 {
				t.Errorf("%d writes took %d requests", writes+1, got)
			}
			if others := requests("getattr") + requests("getxattr") + requests("setattr") + requests("read"); others > 10 {
				t.Errorf("%d writes took %d requests of other kinds", writes+1, others)
			}
		})
	}
}

func TestOpenSeesWhatAnotherMountClosed(t *testing.T) {
	onTwoMounts(t, func(t *testing.T, a, b *rig.Mounted) {
		expectErrno(t, "before it is made", openAndClose(b.Path("f"), os.O_RDONLY), unix.ENOENT)
		// It grows, keeps its size, shrinks and grows, with each version still mapped.
		for version, size := range []int{100, 300 << 10, 300 << 10, 5000, 9000} {
			want := testenv.Bytes(uint64(version), size)
			check(t, os.WriteFile(a.Path("f"), want, 0o644))
			file := openAt(t, b.Path("f"), os.O_RDONLY)
			expectEqual(t, "size", fstatOf(t, file).Size, int64(size))
			expectEqual(t, "read", textAt(t, file, 0, size+1) == string(want), true)
			expectEqual(t, "mapping", slices.Equal(mapped(t, file, size, unix.PROT_READ, unix.MAP_SHARED), want), true)
		}
		check(t, errors.Join(os.Rename(a.Path("f"), a.Path("g")), os.Mkdir(a.Path("f"), 0o755)))
		expectEqual(t, "the type under the old name", lstatOf(t, b.Path("f")).Mode&unix.S_IFMT, unix.S_IFDIR)
		check(t, os.Remove(a.Path("g")))
		expectEqual(t, "names", strings.Join(namesIn(t, b.Dir), " "), "f")
	})
}

func TestMountsTakeTurnsToAppend(t *testing.T) {
	onTwoMounts(t, func(t *testing.T, a, b *rig.Mounted) {
		var want []byte
		for turn := range 40 {
			file := openAt(t, []*rig.Mounted{a, b}[turn%2].Path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND)
			_, err := fmt.Fprintln(file, turn)
			check(t, errors.Join(err, file.Close()))
			want = fmt.Appendln(want, turn)
		}
		expectFile(t, a.Path("log"), want)
	})
}

func TestLockSeesWhatWasWrittenUnderIt(t *testing.T) {
	onTwoMounts(t, func(t *testing.T, a, b *rig.Mounted) {
		check(t, os.WriteFile(a.Path("f"), make([]byte, 1<<20), 0o644))
		writer, reader := openAt(t, a.Path("f"), os.O_RDWR), openAt(t, b.Path("f"), os.O_RDONLY)
		memory := mapped(t, reader, 1<<20, unix.PROT_READ, unix.MAP_SHARED)
		for _, text := range []string{"first", "again"} {
			textAt(t, reader, 0, 128<<10) // fills every cache with the old bytes
			check(t, lockRange(writer, unix.F_SETLKW, unix.F_WRLCK, 0, 0))
			putAt(t, writer, 128<<10, text)
			check(t, lockRange(writer, unix.F_SETLK, unix.F_UNLCK, 0, 0))
			check(t, lockRange(reader, unix.F_SETLKW, unix.F_RDLCK, 0, 0))
			expectEqual(t, "read", textAt(t, reader, 128<<10, 5), text)
			expectEqual(t, "mapping", string(memory[128<<10:][:5]), text)
			check(t, lockRange(reader, unix.F_SETLK, unix.F_UNLCK, 0, 0))
		}
	})
}

func TestLockSeesGrowth(t *testing.T) {
	onTwoMounts(t, func(t *testing.T, a, b *rig.Mounted) {
		var files [2]*os.File
		for side, mount := range []*rig.Mounted{a, b} {
			files[side] = openAt(t, mount.Path("log"), os.O_RDWR|os.O_CREATE|os.O_APPEND)
		}
		want := ""
		for turn := range 20 {
			file, line := files[turn%2], strings.Repeat(fmt.Sprint(turn), 500)
			check(t, unix.Flock(int(file.Fd()), unix.LOCK_EX))
			expectEqual(t, "size", fstatOf(t, file).Size, int64(len(want)))
			expectEqual(t, "all earlier lines are there", textAt(t, file, 0, 1<<20) == want, true)
			_, err := file.WriteString(line)
			check(t, errors.Join(err, unix.Flock(int(file.Fd()), unix.LOCK_UN)))
			want += line
		}
	})
}

func TestCreateRacesWithAnotherMount(t *testing.T) {
	const names = 100
	onTwoMounts(t, func(t *testing.T, a, b *rig.Mounted) {
		for i := range names {
			var group errgroup.Group
			var exclusive [2]error
			for side, mount := range []*rig.Mounted{a, b} {
				group.Go(func() error {
					err := openAndClose(mount.Path(fmt.Sprint("shared", i)), os.O_WRONLY|os.O_CREATE|os.O_TRUNC)
					exclusive[side] = openAndClose(mount.Path(fmt.Sprint("only", i)), os.O_WRONLY|os.O_CREATE|os.O_EXCL)
					return err
				})
			}
			check(t, group.Wait())
			if exclusive[0] != nil && exclusive[1] != nil || !errors.Is(errors.Join(exclusive[:]...), unix.EEXIST) {
				t.Fatalf("exclusive creates gave %v", exclusive)
			}
		}
	})
}

func TestNameThatKeepsBeingReplacedAlwaysOpens(t *testing.T) {
	onTwoMounts(t, func(t *testing.T, a, b *rig.Mounted) {
		const text = "a whole version"
		replace := func() error {
			return errors.Join(os.WriteFile(a.Path("new"), []byte(text), 0o644), os.Rename(a.Path("new"), a.Path("file")),
				os.Symlink("file", a.Path("new")), os.Rename(a.Path("new"), a.Path("latest")))
		}
		check(t, replace())
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		var readers errgroup.Group
		for _, mount := range []*rig.Mounted{a, b} {
			readers.Go(func() error {
				for ctx.Err() == nil {
					if got, err := os.ReadFile(mount.Path("latest")); err != nil || string(got) != text {
						return errors.Join(fmt.Errorf("read %q", got), err)
					}
				}
				return nil
			})
		}
		for range testenv.Number(t, "CRFS_REPLACEMENTS", 150) {
			check(t, replace())
		}
		stop()
		check(t, readers.Wait())
	})
}

func TestWhenWritesReachTheSource(t *testing.T) {
	for _, source := range []posixSource{posixDir, posixDirWriteback} {
		t.Run(source.name, func(t *testing.T) {
			mount := source.mount(t)
			beneath := func(name string) string { return filepath.Join(mount.Args[1], name) }
			putAt(t, openAt(t, mount.Path("sync"), os.O_WRONLY|os.O_CREATE|unix.O_DSYNC), 0, "at once")
			expectFile(t, beneath("sync"), []byte("at once"))

			file := createAt(t, mount.Path("mapped"))
			check(t, file.Truncate(6))
			memory := mapped(t, file, 6, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			copy(memory, "msync!")
			check(t, unix.Msync(memory, unix.MS_SYNC))
			expectFile(t, beneath("mapped"), []byte("msync!"))
		})
	}
}

func TestWritebackKeepsTheInodeOfItsOwnWrites(t *testing.T) {
	mount := posixShmWriteback.mount(t)
	file := createAt(t, mount.Path("f"))
	for i := range 50 {
		// Through a second inode the path would not show these dirty pages.
		putAt(t, file, int64(i), "x")
		expectEqual(t, "size", lstatOf(t, file.Name()).Size, int64(i+1))
		check(t, []func() error{
			file.Sync,
			func() error { return file.Truncate(int64(i + 1)) },
			func() error { return unix.Fallocate(int(file.Fd()), 0, 0, int64(i+1)) },
			func() error { return file.Chmod(0o600) },
		}[i%4]())
	}
}

// The kernel sends no time after a write within one tick of the last, and
// another user's times are refused. Neither is a change made elsewhere.
func TestWritebackReaderFollowsWritersOnItsMount(t *testing.T) {
	testenv.Root(t)
	mount := posixShmWriteback.mount(t, "--allow-other")
	follow := func(t *testing.T, as func(calls func())) {
		path := filepath.Join(freshDir(t, mount.Dir), "log")
		check(t, errors.Join(os.WriteFile(path, nil, 0o644), os.Chmod(path, 0o666)))
		reader := openAt(t, path, os.O_RDONLY)
		for i := range 5 {
			line := fmt.Sprintf("%3d\n", i)
			as(func() {
				writer, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
				for _, half := range []string{line[:2], line[2:]} {
					_, writeErr := writer.WriteString(half)
					err = errors.Join(err, writeErr, writer.Sync())
				}
				expectSuccess(t, "append", errors.Join(err, writer.Close()))
			})
			got := make([]byte, len(line))
			if _, err := reader.Read(got); string(got) != line {
				t.Fatalf("line %d reads as %q, %v", i, got, err)
			}
			rig.Eventually(t, "the writer is released", func() bool { return statsOf(t, mount.Dir)["open_files"].Value <= 1 })
		}
	}
	t.Run("owner", func(t *testing.T) { follow(t, func(calls func()) { calls() }) })
	t.Run("another user", func(t *testing.T) { follow(t, func(calls func()) { asUser(t, 1001, nil, calls) }) })
}

func TestReadOnlyMountRefusesChanges(t *testing.T) {
	args := viaDir(t)
	check(t, os.WriteFile(filepath.Join(args[1], "f"), []byte("data"), 0o644))
	mount := rig.Mount(t, append(args, "--read-only")...)
	expectFile(t, mount.Path("f"), []byte("data"))
	expectErrno(t, "open for writing", openAndClose(mount.Path("f"), os.O_WRONLY), unix.EROFS)
	expectErrno(t, "unlink", os.Remove(mount.Path("f")), unix.EROFS)
}

func TestKernelIsMadeToForgetOldFiles(t *testing.T) {
	const files = 34000
	args := viaDir(t)
	for i := range files {
		check(t, unix.Mknod(filepath.Join(args[1], fmt.Sprint(i)), unix.S_IFREG|0o644, 0))
	}
	mount := rig.Mount(t, args...)
	held := openAt(t, mount.Path("0"), os.O_RDONLY)
	for i := 1; i < files; i++ {
		lstatOf(t, mount.Path(fmt.Sprint(i)))
	}
	rig.Eventually(t, "the kernel has forgotten", func() bool {
		lstatOf(t, mount.Path(fmt.Sprint(files-1))) // only a lookup starts a batch, and those above may have outrun one
		return statsOf(t, mount.Dir)["fuse_known_inodes"].Value < 33000
	})
	path, err := os.Readlink(fmt.Sprintf("/proc/self/fd/%d", held.Fd()))
	check(t, err)
	expectEqual(t, "the path of an open file", path, held.Name())
	lstatOf(t, mount.Path("1"))
}

func TestOpenSeesWhatAMappingLeft(t *testing.T) {
	const size = 6 << 20
	onTwoMounts(t, func(t *testing.T, a, b *rig.Mounted) {
		for i, ending := range []string{"os._exit(0)", "ctypes.CDLL(None).munmap(ctypes.c_void_p(at), ctypes.c_size_t(size)); ready(); time.sleep(600)"} {
			for round := range 4 {
				name, script := fmt.Sprint(i, "-", round), fmt.Sprint("size = ", size, "; at = mapped(args[0], size); ctypes.memset(at, 7, size); ")
				if i == 0 {
					python(t, script+"ready(); "+ending, a.Path(name)).Wait()
				} else {
					python(t, script+ending, a.Path(name))
				}
				expectEqual(t, name, textAt(t, openAt(t, b.Path(name), os.O_RDONLY), size-4, 4), "\a\a\a\a")
			}
		}
	})
}

func TestTimesDoNotMoveWhenAWriteArrives(t *testing.T) {
	args := viaScheme("shm")(t)
	a, b := rig.Mount(t, args...), rig.Mount(t, args...)
	for _, size := range []int{4, 20 << 20} {
		name := fmt.Sprint(size)
		file := createAt(t, a.Path(name))
		created := fstatOf(t, file)
		putAt(t, file, 0, strings.Repeat("x", size))
		written := fstatOf(t, file)
		check(t, file.Close())
		if written.Mtim.Nano() <= created.Mtim.Nano() {
			t.Errorf("a write moved the time from %v to %v", created.Mtim, written.Mtim)
		}
		for _, mount := range []*rig.Mounted{a, b} {
			later := lstatOf(t, mount.Path(name))
			expectEqual(t, "mtime", later.Mtim, written.Mtim)
			expectEqual(t, "ctime", later.Ctim, written.Ctim)
		}
	}
}

func TestMappingsOnTwoNodesAreWarnedOf(t *testing.T) {
	args := viaScheme("shm")(t)
	mounts := []*rig.Mounted{rig.Mount(t, args...), rig.Mount(t, args...)}
	putFile(t, mounts[0].Path("shared"), make([]byte, 4096))
	var turns []func()
	for i, mount := range mounts {
		file := openAt(t, mount.Path("shared"), os.O_RDWR)
		memory := mapped(t, file, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		turns = append(turns, func() {
			check(t, unix.Flock(int(file.Fd()), unix.LOCK_EX))
			memory[i]++
			check(t, unix.Flock(int(file.Fd()), unix.LOCK_UN))
		})
	}
	warned := func() bool { return strings.Contains(mounts[0].Log(), "not coherent") }
	turns[0]()
	turns[0]()
	expectEqual(t, "a warning with one writer", warned(), false)
	turns[1]()
	turns[0]()
	expectEqual(t, "a warning with two", warned(), true)
	expectEqual(t, "what they wrote under the lock", textAt(t, openAt(t, mounts[1].Path("shared"), os.O_RDONLY), 0, 2), "\x03\x01")
}
