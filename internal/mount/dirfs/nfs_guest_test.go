//go:build guest

package dirfs

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// twoNodes mounts one export twice with the kernel's client. The two share no
// cache, and would trust their own for an hour.
func twoNodes(t *testing.T) (here, there string) {
	port := rig.FreePort(t)
	rig.Serve(t, rig.ServerOptions{Size: "32M", Listen: []string{fmt.Sprintf("tcp://127.0.0.1:%d", port)}})
	options := fmt.Sprintf("vers=3,proto=tcp,port=%d,mountproto=tcp,mountport=%[1]d,nolock,soft,nosharecache,actimeo=3600", port)
	here, there = testenv.Dir(t), testenv.Dir(t)
	for _, dir := range []string{here, there} {
		rig.Must(t, "mount", "-t", "nfs", "-o", options, "127.0.0.1:/", dir)
		t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_FORCE|unix.MNT_DETACH)) })
	}
	return here, there
}

func TestGuestAnOpenSeesWhatAnotherNodeClosed(t *testing.T) {
	here, there := twoNodes(t)
	fs := open(t, here)
	expect := func(h vfs.Handle, want string) {
		t.Helper()
		file, attr, err := fs.Open(me, h, vfs.Read)
		check(t, err)
		buffer := make([]byte, 100)
		count, err := file.Read(buffer, 0)
		check(t, err)
		if check(t, file.Close(vfs.Complete)); string(buffer[:count]) != want || attr.Size != int64(count) {
			t.Fatalf("read %q of %d bytes, want %q", buffer[:count], attr.Size, want)
		}
	}
	if _, err := fs.Lookup(me, fs.Root(), "file"); vfs.Errno(err) != unix.ENOENT {
		t.Fatal(err)
	}
	check(t, os.WriteFile(there+"/file", []byte("first"), 0o644))
	h := lookup(t, fs, "file")
	expect(h, "first")
	check(t, os.WriteFile(there+"/file", []byte("again"), 0o644))
	expect(h, "again")
	check(t, os.WriteFile(there+"/next", []byte("replaced"), 0o644))
	check(t, os.Rename(there+"/next", there+"/file"))
	if _, err := fs.GetAttr(me, h); vfs.Errno(err) != unix.ESTALE {
		t.Errorf("the replaced file gives %v", err)
	}
	expect(lookup(t, fs, "file"), "replaced")

	// A file that was only known by handle leaves no hidden name behind.
	check(t, fs.Unlink(me, fs.Root(), "file"))
	if page, err := fs.ReadDir(me, fs.Root(), 0, 10); err != nil || len(page.Entries) > 0 {
		t.Errorf("the directory holds %+v, %v", page.Entries, err)
	}
}
