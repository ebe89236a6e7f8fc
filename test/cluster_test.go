package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// serveCluster starts a name server, and a data server of each size.
func serveCluster(t *testing.T, name rig.ServerOptions, sizes ...string) *rig.Cluster {
	cluster := rig.ServeCluster(t, name)
	for _, size := range sizes {
		cluster.Add(rig.ServerOptions{Size: size})
	}
	return cluster
}

// movedDirectly returns the bytes that a mount has "written" to data servers or "read" from them.
func movedDirectly(t testing.TB, mount *rig.Mounted, how string) int {
	t.Helper()
	return int(statsOf(t, mount.Dir)["remote_data_servers_"+how+"_bytes_total"].Value)
}

func expectAtLeast(t testing.TB, what string, got, want int) {
	t.Helper()
	if got < want {
		t.Errorf("%s: got %d, want at least %d", what, got, want)
	}
}

// expectSpread asks for no even shares, since a server that stalls is rightly passed over.
func expectSpread(t testing.TB, cluster *rig.Cluster) {
	t.Helper()
	for _, data := range cluster.Data {
		expectAtLeast(t, "the objects on a data server", cluster.StatusOf(data).Objects, 1)
	}
}

func totalBytes(t testing.TB, dir string) int {
	var fs unix.Statfs_t
	check(t, unix.Statfs(dir, &fs))
	return int(fs.Blocks) * int(fs.Bsize)
}

// awaitEmpty waits until every server says that all its space is free.
func awaitEmpty(t *testing.T, cluster *rig.Cluster) {
	t.Helper()
	for _, server := range cluster.Name().All() {
		rig.Eventually(t, fmt.Sprint(server.Process, " has all its space free"), func() bool {
			status := server.Status()
			return len(status) > 0 && status[0].State == "active" && status[0].FreeBytes == status[0].TotalBytes
		})
	}
}

func TestDataGoesToDataServersExactlyIfTheSuiteRunsOnClusters(t *testing.T) {
	c, want := newTwoNodes(t, rig.ServerOptions{Size: "64M"}, "--chunk-size=256K"), testenv.Bytes(1, 8<<20)
	putFile(t, c.a.Path("f"), want)
	expectFile(t, c.b.Path("f"), want)
	expectEqual(t, "it was written to data servers", movedDirectly(t, c.a, "written") >= len(want)-vfs.SmallFileBytes, rig.Clustered())
	expectEqual(t, "it was read from them", movedDirectly(t, c.b, "read") >= len(want)/2, rig.Clustered())
	if rig.Clustered() {
		expectSpread(t, c.server.Cluster)
	}
}

func TestASharedStridedFileSpreadsOverACluster(t *testing.T) {
	t.Parallel()
	cluster := serveCluster(t, rig.ServerOptions{Size: "16M"}, "64M", "64M")
	mount := func() *rig.Mounted { return rig.Mount(t, "--server", cluster.Name().URL("tcp"), "--chunk-size=256K") }
	c := twoNodes{cluster.Name(), mount(), mount()}
	empty := freeBytes(t, c.a.Dir)
	expectEqual(t, "the size that df shows", totalBytes(t, c.a.Dir), cluster.StatusOf(cluster.Data[0]).TotalBytes+cluster.StatusOf(cluster.Data[1]).TotalBytes)
	expectEqual(t, "the free space that df shows", empty, totalBytes(t, c.a.Dir))

	sizeBytes := c.interleaveRecords(t)
	expectSpread(t, cluster)
	for _, node := range []*rig.Mounted{c.a, c.b} {
		expectAtLeast(t, "what a mount wrote straight to them", movedDirectly(t, node, "written"), sizeBytes/2-vfs.SmallFileBytes)
		expectAtLeast(t, "what it read straight from them", movedDirectly(t, node, "read"), sizeBytes/2)
	}
	rig.Eventually(t, "df counts the file once", func() bool {
		used := empty - freeBytes(t, c.b.Dir)
		return used > sizeBytes*9/10 && used < sizeBytes*11/10
	})
	check(t, os.Remove(c.a.Path("shared")))
	awaitEmpty(t, cluster)
	rig.Eventually(t, "df shows all the space again", func() bool { return freeBytes(t, c.b.Dir) == empty })
}

func TestAClusterGrowsAndShrinksUnderARunningWriter(t *testing.T) {
	t.Parallel()
	const pieceBytes = 192 << 10
	cluster := serveCluster(t, rig.ServerOptions{Size: "16M"}, "256M")
	c, first := mountTwice(t, cluster.Name()), cluster.Data[0]
	file, before := openFile(t, c.a.Path("f"), createFlags), totalBytes(t, c.a.Dir)
	var want []byte
	write := func() {
		want = append(want, testenv.Bytes(uint64(len(want)), pieceBytes)...)
		writeAt(t, file, want[len(want)-pieceBytes:], len(want)-pieceBytes)
		check(t, file.Sync())
	}
	write()

	second := cluster.Add(rig.ServerOptions{Domain: "rack-2"})
	rig.Eventually(t, "the new server gets a share", func() bool { write(); return cluster.StatusOf(second).StoredBytes > 0 })
	expectEqual(t, "the size that df shows", totalBytes(t, c.a.Dir), 2*before)
	expectEqual(t, "its failure domain", cluster.StatusOf(second).Domain, "rack-2")

	cluster.Retire(first)
	write()
	expectEqual(t, "the size that df shows at last", totalBytes(t, c.a.Dir), before)
	check(t, file.Close())
	c.expect(t, "f", want)
	expectEqual(t, "the mount's reconnections", statsOf(t, c.a.Dir)["remote_link_reconnects_total"].Value, 0)
}

// fillUp appends to a file until that fails with errno, and returns how many bytes were durable by then.
func fillUp(t *testing.T, path string, errno syscall.Errno) (durable int) {
	t.Helper()
	const pieceBytes = 1 << 20
	for want := []byte{}; ; durable += pieceBytes {
		want = append(want, testenv.Bytes(uint64(durable), pieceBytes)...)
		if err := appendDurably(t, path, want[durable:]); errors.Is(err, errno) {
			check(t, os.Truncate(path, int64(durable)))
			expectFile(t, path, want[:durable])
			return durable
		} else if err != nil || durable > 1<<30 {
			t.Fatalf("after %d bytes: got %v, want %v", durable, err, errno)
		}
	}
}

func TestWritersGoOnUntilTheLastDataServerIsFull(t *testing.T) {
	t.Parallel()
	cluster := serveCluster(t, rig.ServerOptions{Size: "16M"}, "16M")
	mount := rig.Mount(t, "--server", cluster.Name().URL("tcp"), "--chunk-size=256K")
	for round := range 2 { // in the second, one server is full from the start
		free := freeBytes(t, mount.Dir)
		expectAtLeast(t, "what fitted", fillUp(t, mount.Path(fmt.Sprint(round)), syscall.ENOSPC), free-2<<20)
		cluster.Add(rig.ServerOptions{Size: "32M"})
	}
}

func TestAQuotaCountsDataOnEveryServer(t *testing.T) {
	t.Parallel()
	const quotaBytes = 12 << 20
	cluster := serveCluster(t, rig.ServerOptions{Size: "16M", Args: []string{"--quota", fmt.Sprint(quotaBytes)}}, "32M", "32M")
	mount := rig.Mount(t, "--server", cluster.Name().URL("shm"), "--chunk-size=256K")
	expectEqual(t, "the size that df shows", totalBytes(t, mount.Dir), quotaBytes)
	for range 2 {
		if fitted := fillUp(t, mount.Path("f"), syscall.EDQUOT); fitted > quotaBytes || fitted < quotaBytes-1<<20 {
			t.Errorf("%d bytes fitted in a quota of %d", fitted, quotaBytes)
		}
		check(t, os.Remove(mount.Path("f")))
		awaitEmpty(t, cluster) // of the refused chunks too
	}
}

// Every job here is a process, so that none of this one's files waits for a server.
func TestAnAbsentDataServerHoldsUpOnlyTheReadersOfItsData(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]struct{ begin, end func(*rig.Server) }{
		"stopped": {(*rig.Server).Pause, func(s *rig.Server) { s.Signal(syscall.SIGCONT) }},
		"killed":  {(*rig.Server).Kill, (*rig.Server).Restart},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const readers = 12
			cluster, source := serveCluster(t, rig.ServerOptions{Size: "16M"}, "64M", "64M"), testenv.TmpfsDir(t)+"/source"
			mount, absent := rig.Mount(t, "--server", cluster.Name().URL("tcp"), "--pool-size=4M", "--chunk-size=256K"), cluster.Data[0]
			putFile(t, source, testenv.Bytes(1, 8<<20))
			save := func(step string) {
				rig.Must(t, "sh", "-ec", `mkdir -p "$1"; dd if="$0" of="$1/f" bs=1M conv=fsync; dd if="$1/f" bs=1M iflag=direct | cmp "$0"`, source, mount.Path("job", step))
				commitDir(t, mount.Path("job", step))
			}
			save("1")
			away := fmt.Sprintf("server %d is away", cluster.StatusOf(absent).ID)

			fault.begin(absent)
			var waiting []*rig.Process
			for i := range readers { // those that go through the page cache share their requests
				flag := []string{"iflag=direct", "iflag=fullblock"}[i%2]
				waiting = append(waiting, rig.Launch{}.Start(t, "sh", "-c", `dd if="$1" bs=1M status=none $2 | cmp "$0"`, source, mount.Path("job/1/f"), flag))
			}
			save("2")
			expectLatest(t, mount.Path("job/2"), mount.Path("job"))
			rig.Eventually(t, "crfs stats says which server they wait for", func() bool {
				stats := statsOf(t, mount.Dir)
				return strings.Contains(stats["problem"].Text, away) && stats["fuse_waiting_requests"].Value > readers/2
			})
			for _, reader := range waiting[1:] {
				reader.Kill()
				expectEqual(t, "a killed reader's status", reader.Wait().Code, -1)
			}
			save("3")
			expectEqual(t, "the last reader waits", waiting[0].Running(), true)

			fault.end(absent)
			expectEqual(t, "the last reader's end", waiting[0].Wait(), rig.Result{})
			rig.Eventually(t, "all is well again", func() bool {
				stats := statsOf(t, mount.Dir)
				return stats["problem"].Text == "" && stats["fuse_unfinished_requests"].Value == 0
			})
			rig.Must(t, "rm", "-r", mount.Path("job"))
			mount.Unmount() // which ends its right to publish what it gave up on
			awaitEmpty(t, cluster)
		})
	}
}

// Read-ahead keeps maps, and gathers small parts.
func TestStridedReadersOfAClusterSeeTheRightBytes(t *testing.T) {
	t.Parallel()
	cluster, random := serveCluster(t, rig.ServerOptions{Size: "16M"}, "64M", "64M"), testenv.Rand(t)
	c := mountTwice(t, cluster.Name(), "--chunk-size=256K")
	for round := range 12 {
		ranks, recordBytes := 2+random.IntN(4), 1+random.IntN(100<<10)
		want := testenv.Bytes(uint64(round), 3<<20+random.IntN(1<<20))
		each := func(rank int, use func(offset int, record []byte)) {
			for offset := rank * recordBytes; offset < len(want); offset += ranks * recordBytes {
				use(offset, want[offset:min(offset+recordBytes, len(want))])
			}
		}
		file := openFile(t, c.a.Path("shared"), os.O_RDWR|os.O_CREATE|os.O_TRUNC)
		for rank := range ranks {
			each(rank, func(offset int, record []byte) { writeAt(t, file, record, offset) })
		}
		check(t, file.Sync())
		for rank := range ranks {
			reader := []*os.File{file, openFile(t, c.b.Path("shared"), os.O_RDWR)}[rank%2]
			each(rank, func(offset int, record []byte) {
				if ahead := offset + 3*ranks*recordBytes; random.IntN(8) == 0 && ahead < len(want) {
					want[ahead]++
					writeAt(t, reader, want[ahead:][:1], ahead)
				}
				got := make([]byte, len(record))
				if _, err := reader.ReadAt(got, int64(offset)); err != nil || !bytes.Equal(got, record) {
					t.Fatalf("the %d bytes at %d, of %d ranks, are wrong: %v", len(record), offset, ranks, err)
				}
			})
			check(t, reader.Sync())
		}
	}
}
