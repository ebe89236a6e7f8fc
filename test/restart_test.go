package e2e

import (
	"fmt"
	"io"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func twoMounts(t *testing.T) (a, b *rig.Mounted) {
	url := rig.Serve(t, rig.ServerOptions{}).URL("tcp")
	return rig.Mount(t, "--server", url), rig.Mount(t, "--server", url)
}

func expectMapping(t *testing.T, path string, want []byte) {
	t.Helper()
	if !slices.Equal(mapped(t, openAt(t, path, os.O_RDONLY), len(want), unix.PROT_READ, unix.MAP_SHARED), want) {
		t.Errorf("a mapping of %s holds other bytes", path)
	}
}

func TestReadersShareOneFetchUntilTheFileChanges(t *testing.T) {
	a, b := twoMounts(t)
	data := testenv.Bytes(1, 8<<20+100)
	putFile(t, a.Path("f"), data)
	for range 4 {
		expectFile(t, b.Path("f"), data)
		expectMapping(t, b.Path("f"), data)
	}
	if fetched := statsOf(t, b.Dir)["remote_sent_read_bytes_total"].Value; fetched > 1.5*float64(len(data)) {
		t.Errorf("%.0f bytes were fetched for a file of %d", fetched, len(data))
	}

	for i, writer := range []*rig.Mounted{a, b, a} {
		file := openAt(t, writer.Path("f"), os.O_WRONLY)
		putAt(t, file, 4<<20, fmt.Sprint(i))
		check(t, file.Close())
		copy(data[4<<20:], fmt.Sprint(i))
		expectFile(t, b.Path("f"), data)
		expectMapping(t, b.Path("f"), data)
	}
}

func TestACachedReaderFollowsItsFile(t *testing.T) {
	a, b := twoMounts(t)
	const size = 2<<20 + 100
	putFile(t, a.Path("f"), testenv.Bytes(1, size))
	reader := openAt(t, b.Path("f"), os.O_RDONLY)
	_, err := io.Copy(io.Discard, reader)
	check(t, err)
	for _, writer := range []*rig.Mounted{a, b, a, b} {
		file := openAt(t, writer.Path("f"), os.O_WRONLY|os.O_APPEND)
		_, err := file.WriteString("more")
		check(t, err)
		check(t, file.Close())
		tail, err := io.ReadAll(reader)
		check(t, err)
		expectEqual(t, "the new end", string(tail), "more")
	}
	putAt(t, openAt(t, b.Path("f"), os.O_WRONLY), 10, "here")
	expectEqual(t, "a write on the same mount", textAt(t, reader, 10, 4), "here")

	writer := openAt(t, a.Path("f"), os.O_WRONLY)
	putAt(t, writer, 10, "away")
	check(t, writer.Sync())
	check(t, unix.Flock(int(reader.Fd()), unix.LOCK_SH))
	expectEqual(t, "another node's write, under a lock", textAt(t, reader, 10, 4), "away")
}

func TestAListingSparesLookupsAndNeverOpensAReplacedFile(t *testing.T) {
	const files = 600
	a, b := twoMounts(t)
	for i := range files {
		putFile(t, a.Path("d", fmt.Sprint(i)), []byte("old"))
	}
	// A stall of a second lets a listing expire, so one good try will do.
	rig.Eventually(t, "ls -l makes few lookups", func() bool {
		before := statsOf(t, b.Dir)["fuse_lookup_requests_total"].Value
		rig.Launch{Dir: b.Path("d")}.Must(t, "ls", "-l")
		return statsOf(t, b.Dir)["fuse_lookup_requests_total"].Value-before < files/10
	})

	for _, name := range []string{"opened", "truncated", "linked"} {
		putFile(t, a.Path("d", name), []byte("old"))
	}
	expectEqual(t, "names", len(namesIn(t, b.Path("d"))), files+3)
	for _, name := range []string{"opened", "truncated", "linked"} {
		check(t, os.Rename(a.Path("d", name), a.Path(name)))
		putFile(t, a.Path("d", name), []byte("newer"))
	}
	check(t, os.Remove(a.Path("d/0")))
	expectFile(t, b.Path("d/opened"), []byte("newer"))
	check(t, os.Truncate(b.Path("d/truncated"), 1))
	expectFile(t, a.Path("d/truncated"), []byte("n"))
	expectFile(t, a.Path("truncated"), []byte("old"))
	check(t, os.Link(b.Path("d/linked"), b.Path("link")))
	expectFile(t, a.Path("link"), []byte("newer"))
	expectErrno(t, "a name that has gone", openAndClose(b.Path("d/0"), os.O_RDONLY), unix.ENOENT)
	rig.Must(t, "rm", "-r", b.Path("d"))
	b.Unmount()
}
