//go:build guest

package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/mount/nfsclient"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/internal/vfs/vfstest"
	"github.com/crfs/crfs/persist"
)

const (
	crowdedDir   = "crowded"
	crowdedNames = 10_000
)

var nfsTransports = []string{"rdma", "tcp"}

func nfsHost(t *testing.T) string {
	host := os.Getenv("RDMA_ADDR")
	testenv.Require(t, host != "", "run through scripts/test-vm")
	return host
}

func TestGuestKernelClientOnCrfsd(t *testing.T) {
	host := nfsHost(t)
	server := rig.Serve(t, rig.ServerOptions{Store: crowdedStore(t), Size: "none", Listen: []string{
		fmt.Sprintf("rdma://%s:%d", host, rig.FreePort(t)), fmt.Sprintf("tcp://%s:%d", host, rig.FreePort(t)),
	}})
	var dirs []string
	for _, transport := range nfsTransports {
		printed := regexp.MustCompile(`mount -t nfs -o (\S+proto=` + transport + `,port\S+) (\S+) /mnt`).FindStringSubmatch(server.Log())
		if printed == nil {
			t.Fatalf("crfsd printed no mount command for %s", transport)
		}
		dirs = append(dirs, kernelMount(t, printed[1], printed[2], transport))
		t.Run(transport, func(t *testing.T) { exerciseNFS(t, dirs[len(dirs)-1], transport) })
	}
	t.Run("restart", func(t *testing.T) {
		rideThrough(t, dirs, server.Pause, server.Restart)
	})
	t.Run("both kinds of client", func(t *testing.T) {
		expectOneView(t, append(dirs, rig.Mount(t, "--server", server.URL("rdma")).Dir))
	})

	cluster := rig.NewCluster(t)
	cluster.Enrol(server)
	server.Restart()
	data := cluster.Add(rig.ServerOptions{Size: "32M", Listen: overRDMA(t)})
	t.Run("as a name server", func(t *testing.T) {
		exerciseUnaligned(t, filepath.Join(dirs[0], "relayed"))
		expectOneView(t, dirs)
		expectAtLeast(t, "what the data server holds", cluster.StatusOf(data).StoredBytes, 5<<19)
	})
}

func TestGuestCrfsOnKernelServer(t *testing.T) {
	host, export := nfsHost(t), startKernelServer(t)
	check(t, os.Mkdir(filepath.Join(export, crowdedDir), 0o755))
	for i := range crowdedNames {
		check(t, unix.Mknod(filepath.Join(export, crowdedDir, crowdedName(i)), unix.S_IFREG|0o644, 0))
	}
	// One finds its ports through the portmapper, and the other is told.
	urls := map[string]string{"tcp": "tcp://" + host + export, "rdma": "rdma://" + host + ":20049" + export + "?mountport=20048"}
	var dirs []string
	for _, transport := range nfsTransports {
		mount := rig.Mount(t, "--server", urls[transport])
		dirs = append(dirs, mount.Dir)
		t.Run(transport, func(t *testing.T) {
			exerciseNFS(t, mount.Dir, transport)
			if !strings.Contains(mount.Log(), "locks across nodes") {
				t.Error("the mount did not say what the server lacks")
			}
			expectFewWrites(t, mount)
		})
	}
	t.Run("restart", func(t *testing.T) {
		rideThrough(t, dirs, func() { check(t, os.WriteFile("/proc/fs/nfsd/threads", []byte("0"), 0)) }, func() { kernelServer(t, "restart") })
	})
	t.Run("both kinds of client", func(t *testing.T) {
		expectOneView(t, append(dirs, kernelMount(t, "vers=3,proto=tcp,port=2049,nolock", host+":"+export, "tcp")))
	})
	t.Run("contract", func(t *testing.T) {
		url, err := link.Parse(urls["rdma"])
		check(t, err)
		fs, err := nfsclient.Dial(t.Context(), []link.URL{url}, link.Options{})
		check(t, err)
		defer func() { check(t, fs.Close()) }()
		vfstest.Run(t, vfstest.Source{New: func(*testing.T) vfs.FS { return fs }, Lacks: vfstest.Xattrs | vfstest.Locks |
			vfstest.Allocate | vfstest.Holes | vfstest.RenameNoReplace | vfstest.RenameExchange | vfstest.OpenRights | vfstest.TruncateClearsSetID})
		t.Run("removed, but open on the server", func(t *testing.T) { expectStaleOnceRemoved(t, fs, export) })
	})
}

// expectStaleOnceRemoved holds a file open in the export, as the kernel server's
// own cache may for a moment. The server then still answers for its handle.
func expectStaleOnceRemoved(t *testing.T, fs vfs.FS, export string) {
	var who vfs.Cred
	held := openFile(t, filepath.Join(export, "held"), createFlags)
	defer func() { check(t, held.Close()) }()
	entry, err := fs.Lookup(who, fs.Root(), "held")
	check(t, err)
	check(t, fs.Unlink(who, fs.Root(), "held"))

	_, getErr := fs.GetAttr(who, entry.Handle)
	_, setErr := fs.SetAttr(who, entry.Handle, vfs.Change{Fields: vfs.SetMtimeNow})
	_, _, openErr := fs.Open(who, entry.Handle, vfs.Read)
	_, linkErr := fs.Link(who, entry.Handle, fs.Root(), "back")
	for call, err := range map[string]error{"getattr": getErr, "setattr": setErr, "open": openErr, "link": linkErr} {
		if !errors.Is(err, unix.ESTALE) {
			t.Errorf("%s: got %v, want ESTALE", call, err)
		}
	}
}

func TestGuestCrfsdRegistersWithRpcbind(t *testing.T) {
	host, port := nfsHost(t), rig.FreePort(t)
	rpcbind := rig.Launch{}.Start(t, "rpcbind", "-f")
	registered := func() rig.Result { return rig.Run(t, "rpcinfo", "-p", host) }
	rig.Eventually(t, "rpcbind answers", func() bool { return registered().Code == 0 })
	server := rig.Serve(t, rig.ServerOptions{Listen: []string{fmt.Sprintf("tcp://%s:%d", host, port)}, Rpcbind: true})
	t.Run("clients name no port", func(t *testing.T) {
		if exports := rig.Must(t, "showmount", "-e", host); !strings.Contains(exports, "/ localhost") {
			t.Errorf("showmount printed %q", exports)
		}
		expectOneView(t, []string{kernelMount(t, "vers=3,nolock", host+":/", "tcp"), rig.Mount(t, "--server", "tcp://"+host).Dir})
	})
	server.Stop()
	if list := registered().Stdout; strings.Contains(list, fmt.Sprint(port)) {
		t.Errorf("after crfsd has stopped, rpcbind lists:\n%s", list)
	}
	rpcbind.Kill()
}

func kernelServer(t *testing.T, args ...string) {
	t.Helper()
	rig.Must(t, "../scripts/kernel-nfs", args...)
}

// startKernelServer exports an empty tmpfs, and returns its path.
func startKernelServer(t *testing.T) string {
	export := testenv.Dir(t)
	check(t, unix.Mount("export", export, "tmpfs", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(export, unix.MNT_DETACH)) })
	kernelServer(t, "start", export)
	t.Cleanup(func() { kernelServer(t, "stop") })
	return export
}

// kernelMount mounts with the kernel's client, and requires that it uses transport.
func kernelMount(t *testing.T, options, source, transport string) string {
	dir := testenv.Dir(t)
	rig.Must(t, "mount", "-t", "nfs", "-o", options, source, dir)
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_FORCE|unix.MNT_DETACH)) })
	stats, err := os.ReadFile("/proc/self/mountstats")
	check(t, err)
	if used := regexp.MustCompile(`(?s)mounted on ` + dir + ` .*?xprt:\s+(\w+)`).FindSubmatch(stats); used == nil || string(used[1]) != transport {
		t.Fatalf("%s is not mounted over %s:\n%s", dir, transport, stats)
	}
	return dir
}

func crowdedName(i int) string { return fmt.Sprintf("rank-%05d%s", i, strings.Repeat("x", i%7)) }

// crowdedStore makes its big directory without a server, which in an emulated
// machine is many times quicker.
func crowdedStore(t *testing.T) string {
	path := filepath.Join(testenv.TmpfsDir(t), "store")
	m, err := medium.Open(path, medium.Options{SizeBytes: 128 << 20})
	check(t, err)
	check(t, persist.Format(m, persist.FormatOptions{}))
	store, err := persist.Open(m, persist.Options{})
	check(t, err)
	export, err := store.Export("")
	check(t, err)
	export = export.In(persist.Request{Unstable: true})
	dir, err := export.Make(vfs.Cred{}, export.Root(), crowdedDir, vfs.Spec{Mode: unix.S_IFDIR | 0o755})
	check(t, err)
	for i := range crowdedNames {
		_, err := export.Make(vfs.Cred{}, dir.Handle, crowdedName(i), vfs.Spec{Mode: unix.S_IFREG | 0o644})
		check(t, err)
	}
	check(t, errors.Join(store.Sync(), store.Close(), m.Close()))
	return path
}

func exerciseNFS(t *testing.T, top, name string) {
	dir := filepath.Join(top, name)
	check(t, os.Mkdir(dir, 0o755))
	t.Run("fio", func(t *testing.T) {
		rig.Launch{Dir: dir}.Must(t, "fio", "--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--thread", "--end_fsync=1", "--fallocate=none",
			fmt.Sprintf("--size=%dm", testenv.Number(t, "CRFS_NFS_MIB", 4)),
			"--name=large", "--rw=write", "--bs=1m", "--name=scattered", "--rw=randwrite", "--bsrange=4k-256k", "--direct=1")
	})
	t.Run("unaligned", func(t *testing.T) { exerciseUnaligned(t, filepath.Join(dir, "unaligned")) })
	t.Run("symlinks", func(t *testing.T) {
		// Around the sizes at which a path leaves the SEND, in the call and in the reply.
		for _, length := range []int{1, 1001, 3999, 4095} {
			path, target := filepath.Join(dir, fmt.Sprint("link", length)), strings.Repeat("t", length)
			check(t, os.Symlink(target, path))
			check(t, os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0))
			if got, err := os.Readlink(path); got != target {
				t.Errorf("a target of %d bytes came back with %d: %v", length, len(got), err)
			}
		}
	})
	t.Run("listing", func(t *testing.T) {
		entries, err := os.ReadDir(filepath.Join(top, crowdedDir))
		if err != nil || len(entries) != crowdedNames {
			t.Fatalf("listed %d names: %v", len(entries), err)
		}
		for i, entry := range entries {
			if entry.Name() != crowdedName(i) {
				t.Fatalf("name %d is %q", i, entry.Name())
			}
		}
	})
}

// exerciseUnaligned uses O_DIRECT, so that its odd sizes reach the wire as they are.
func exerciseUnaligned(t *testing.T, path string) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL|unix.O_DIRECT, 0o644)
	check(t, err)
	random, model := testenv.Rand(t), testenv.Bytes(0, 1<<20+4099)
	_, err = file.Write(model)
	check(t, err)
	for i, length := range []int{1, 2, 3, 5, 1023, 3777, 3999, 4097, 47_008, 65_537, 262_143, 1<<20 + 1} {
		offset := random.IntN(len(model) - length)
		copy(model[offset:], testenv.Bytes(uint64(i+1), length))
		_, err := file.WriteAt(model[offset:offset+length], int64(offset))
		check(t, errors.Join(err, file.Sync()))

		offset = random.IntN(len(model) - length)
		got := make([]byte, length+1)[1:]
		if _, err := file.ReadAt(got, int64(offset)); err != nil || !bytes.Equal(got, model[offset:offset+length]) {
			t.Errorf("%d bytes at %d differ: %v", length, offset, err)
		}
	}
	check(t, file.Close())
	expectFile(t, path, model)
}

func expectFewWrites(t *testing.T, mount *rig.Mounted) {
	const pieces, pieceBytes = 256, 1000
	writes := func() float64 { return statsOf(t, mount.Dir)["nfs_writes_total"].Value }
	before := writes()
	file, err := os.Create(mount.Path("gathered"))
	check(t, err)
	for range pieces {
		_, err := file.Write(make([]byte, pieceBytes))
		check(t, err)
	}
	check(t, file.Close())
	if sent := writes() - before; sent < 1 || sent > pieces/8 {
		t.Errorf("%d small writes became %v WRITEs", pieces, sent)
	}
}

// pacedWriter is an application that writes a file as it is fed. It is a process
// of its own because every exec by this one would flush a file held here, and so
// wait for the very server that it is about to start.
type pacedWriter struct {
	*rig.Process
	t    *testing.T
	pipe *os.File
}

const pacedPipeBytes = 4 << 20

func startPacedWriter(t *testing.T, path string) *pacedWriter {
	fifo := filepath.Join(testenv.Dir(t), "fifo")
	check(t, unix.Mkfifo(fifo, 0o600))
	pipe, err := os.OpenFile(fifo, os.O_RDWR, 0)
	check(t, err)
	_, err = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, pacedPipeBytes)
	check(t, err)
	script := `dd if="$0" of="$1.tmp" bs=256k conv=fsync status=none && mv "$1.tmp" "$1"`
	return &pacedWriter{rig.Launch{}.Start(t, "sh", "-c", script, fifo, path), t, pipe}
}

// feed returns once the writer has taken data.
func (w *pacedWriter) feed(data []byte) {
	_, err := w.pipe.Write(data)
	check(w.t, err)
	rig.Eventually(w.t, "the writer takes its input", func() bool {
		waiting, err := unix.IoctlGetInt(int(w.pipe.Fd()), unix.TIOCINQ)
		check(w.t, err)
		return waiting == 0
	})
}

// feedLast does not wait.
func (w *pacedWriter) feedLast(data []byte) {
	_, err := w.pipe.Write(data)
	check(w.t, errors.Join(err, w.pipe.Close()))
}

func (w *pacedWriter) expectSuccess() {
	if result := w.Wait(); result.Code != 0 {
		w.t.Fatalf("the application failed: %s", result.Stderr)
	}
}

// rideThrough has a checkpoint under way in each directory while the server is
// halted and restarted, and reads each back through the next directory.
func rideThrough(t *testing.T, dirs []string, halt, restart func()) {
	const half = 3 << 19
	name := func(i int) string { return fmt.Sprint("ridden", i) }
	data := func(i int) []byte { return testenv.Bytes(uint64(i), 2*half) }
	var writers []*pacedWriter
	for i, dir := range dirs {
		writers = append(writers, startPacedWriter(t, filepath.Join(dir, name(i))))
		writers[i].feed(data(i)[:half])
	}
	halt()
	for i, writer := range writers {
		writer.feedLast(data(i)[half:])
	}
	time.Sleep(time.Second) // their calls get under way
	for _, writer := range writers {
		if !writer.Running() {
			t.Fatal("a checkpoint ended while the server was away")
		}
	}
	restart()
	for i, writer := range writers {
		writer.expectSuccess()
		expectFile(t, filepath.Join(dirs[(i+1)%len(dirs)], name(i)), data(i))
	}
}

// expectOneView writes a file through each directory and reads it through all.
func expectOneView(t *testing.T, dirs []string) {
	for i, writer := range dirs {
		name, data := fmt.Sprint("shared", i), testenv.Bytes(uint64(i), 1<<20+12_345)
		check(t, os.WriteFile(filepath.Join(writer, name), data, 0o644))
		for _, reader := range dirs {
			expectFile(t, filepath.Join(reader, name), data)
		}
	}
}
