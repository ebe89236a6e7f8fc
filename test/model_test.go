package e2e

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/libc"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// operation acts beneath root, and describes what it saw.
type operation func(root string) (string, error)

var modelPaths = rapid.SampledFrom([]string{"a", "b", "c", "d", "d/a", "d/b", "d/d", "d/d/a"})

// modelSizes favours the edges of pages and of checksummed runs.
var modelSizes = rapid.Custom(func(t *rapid.T) int {
	return max(0, rapid.SampledFrom([]int{0, 4096, 65536, 200_000}).Draw(t, "near")+rapid.IntRange(-3, 100).Draw(t, "off"))
})

// drawOperation draws a change of names or attributes, or a whole open.
func drawOperation(t *rapid.T) operation {
	path, other := modelPaths.Draw(t, "path"), modelPaths.Draw(t, "other")
	only := func(change func(path, other string) error) operation {
		return func(root string) (string, error) { return "", change(root+"/"+path, root+"/"+other) }
	}
	switch rapid.SampledFrom(strings.Fields("open open open open mkdir rename rename link symlink unlink rmdir truncate chmod xattr")).Draw(t, "operation") {
	case "mkdir":
		return only(func(path, _ string) error { return unix.Mkdir(path, 0o755) })
	case "rename":
		flags := rapid.SampledFrom([]uint{0, unix.RENAME_NOREPLACE, unix.RENAME_EXCHANGE}).Draw(t, "flags")
		return only(func(from, to string) error { return unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags) })
	case "link":
		return only(unix.Link)
	case "symlink":
		return only(func(path, _ string) error { return unix.Symlink(other, path) })
	case "unlink":
		return only(func(path, _ string) error { return unix.Unlink(path) })
	case "rmdir":
		return only(func(path, _ string) error { return unix.Rmdir(path) })
	case "truncate":
		size := modelSizes.Draw(t, "size")
		return only(func(path, _ string) error { return unix.Truncate(path, int64(size)) })
	case "chmod":
		mode := rapid.SampledFrom([]uint32{0o700, 0o751}).Draw(t, "mode")
		return only(func(path, _ string) error { return unix.Chmod(path, mode) })
	case "xattr":
		flags := rapid.SampledFrom([]int{0, unix.XATTR_CREATE, unix.XATTR_REPLACE}).Draw(t, "flags")
		return only(func(path, _ string) error { return unix.Setxattr(path, "user.x", []byte(other), flags) })
	}
	flags := unix.O_RDWR | unix.O_CLOEXEC | rapid.SampledFrom([]int{unix.O_CREAT, 0, unix.O_CREAT | unix.O_EXCL, unix.O_TRUNC, unix.O_CREAT | unix.O_APPEND}).Draw(t, "flags")
	steps := rapid.SliceOfN(rapid.Custom(drawFileStep), 0, 6).Draw(t, "steps")
	return func(root string) (string, error) {
		fd, err := unix.Open(root+"/"+path, flags, 0o644)
		if err != nil {
			return "", err
		}
		var seen []string
		for _, step := range steps {
			seen = append(seen, step.apply(fd, root+"/"+path))
		}
		return strings.Join(seen, "; "), unix.Close(fd)
	}
}

// fileStep is one call on an open file.
type fileStep struct {
	Call           string
	Offset, Length int
}

func drawFileStep(t *rapid.T) fileStep {
	call := rapid.SampledFrom(strings.Fields("write write write write read read truncate punch allocate fsync unlink")).Draw(t, "call")
	return fileStep{call, modelSizes.Draw(t, "offset"), modelSizes.Draw(t, "length")}
}

func (s fileStep) apply(fd int, path string) string {
	var n int
	var err error
	data := testenv.Bytes(uint64(s.Offset+s.Length), s.Length)
	switch s.Call {
	case "write":
		n, err = libc.Pwrite(fd, data, int64(s.Offset))
	case "read":
		n, err = unix.Pread(fd, data, int64(s.Offset))
	case "truncate":
		err = unix.Ftruncate(fd, int64(s.Offset))
	case "punch":
		err = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(s.Offset), int64(s.Length))
	case "allocate":
		err = unix.Fallocate(fd, 0, int64(s.Offset), int64(s.Length))
	case "fsync":
		err = unix.Fsync(fd)
	case "unlink":
		err = unix.Unlink(path)
	}
	var stat unix.Stat_t
	statErr := unix.Fstat(fd, &stat)
	return fmt.Sprintf("%s: %d bytes %08x %v, then size %d %v", s.Call, n, vfs.Sum(data[:max(n, 0)]), err, stat.Size, statErr)
}

// describeTree is the operation that looks at everything.
func describeTree(root string) (string, error) {
	text := &strings.Builder{}
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err = errors.Join(err, unix.Lstat(path, &stat)); err != nil || path == root {
			return err
		}
		value := make([]byte, 16)
		n, xattrErr := unix.Lgetxattr(path, "user.x", value)
		fmt.Fprintf(text, "\n%s %o links=%d %q %v", path[len(root):], stat.Mode, stat.Nlink, value[:max(n, 0)], xattrErr)
		switch entry.Type() {
		case 0:
			value, err = os.ReadFile(path)
			fmt.Fprintf(text, " size=%d read=%d %08x", stat.Size, len(value), vfs.Sum(value))
		case fs.ModeSymlink:
			var target string
			target, err = os.Readlink(path)
			fmt.Fprint(text, " -> ", target)
		}
		return err
	})
	return text.String(), err
}

// Each operation runs on either mount, and ends with its file closed, so the
// two together must behave as one ordinary directory.
func TestTwoMountsBehaveAsOneDirectory(t *testing.T) {
	check(t, flag.Set("rapid.seed", strconv.Itoa(testenv.Number(t, "CRFS_SEED", 1))))
	usual := func(t *testing.T) *rig.Server { return rig.Serve(t, rig.ServerOptions{}) }
	cluster := func(t *testing.T) *rig.Server { return serveCluster(t, rig.ServerOptions{}, "128M", "128M").Name() }
	for _, setup := range []struct {
		name, mode string
		runs       int
		serve      func(*testing.T) *rig.Server
	}{{"writeback=false", "--writeback=false", 25, usual}, {"writeback", "--writeback", 25, usual}, {"cluster", "--writeback=false", 8, cluster}} {
		t.Run(setup.name, func(t *testing.T) {
			check(t, flag.Set("rapid.checks", strconv.Itoa(testenv.Number(t, "CRFS_MODEL_RUNS", setup.runs))))
			c, model, runs := mountTwice(t, setup.serve(t), setup.mode, "--chunk-size=128K"), testenv.Dir(t), 0
			rapid.Check(t, func(t *rapid.T) {
				runs++
				name := strconv.Itoa(runs)
				if err := errors.Join(os.MkdirAll(model+"/"+name+"/d", 0o755), os.MkdirAll(c.a.Path(name, "d"), 0o755)); err != nil {
					t.Fatal(err)
				}
				compare := func(t *rapid.T, op operation) {
					node := []*rig.Mounted{c.a, c.b}[rapid.IntRange(0, 1).Draw(t, "node")]
					want, wantErr := op(model + "/" + name)
					got, err := op(node.Path(name))
					if got != want || vfs.Errno(err) != vfs.Errno(wantErr) || errors.Is(err, syscall.EIO) {
						t.Fatalf("crfs gave %v: %s\nan ordinary directory gave %v: %s", err, got, wantErr, want)
					}
				}
				t.Repeat(map[string]func(*rapid.T){
					"change": func(t *rapid.T) { compare(t, drawOperation(t)) },
					"":       func(t *rapid.T) { compare(t, describeTree) },
				})
			})
			expectRingsIfUnderRun(t, c.a, c.b)
			expectEqual(t, "data servers were used", movedDirectly(t, c.a, "written")+movedDirectly(t, c.b, "written") > 0, c.server.Cluster != nil)
		})
	}
}
