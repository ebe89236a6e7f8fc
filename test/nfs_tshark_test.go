package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/mount/nfsclient"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
	"github.com/crfs/crfs/internal/vfs"
)

// crfs's client and server share their message layouts, so a mistake would
// cancel out. Wireshark's decoders are a second opinion.
func TestTsharkDecodesTheTCPTraffic(t *testing.T) {
	testenv.Root(t)
	server := rig.Serve(t, rig.ServerOptions{})
	url, err := link.Parse(server.URL("tcp"))
	check(t, err)
	capture := startCapture(t, url)

	mount := rig.Mount(t, "--server", url.String())
	check(t, os.WriteFile(mount.Path("by-crfs"), testenv.Bytes(1, 300_001), 0o644))
	mount.Unmount()
	top := callAsNFSClient(t, url)
	callTheRest(capture, top)
	// One bad call, to show that tshark would object.
	capture.mark(truncatedXID, nfs3.Procedure(nfs3.ProcLookup), []byte{0, 0, 0, 64})
	capture.stop()

	if got := capture.fields("_ws.malformed || _ws.expert.group == Malformed", "rpc.xid"); !slices.Equal(got, []string{fmt.Sprintf("0x%08x", truncatedXID)}) {
		t.Errorf("malformed packets have the XIDs %q; want only the bad call's", got)
	}
	for program, count := range map[string]int{"nfs": nfs3.ProcCount, "mount": nfs3.MountProcCount} {
		if got := capture.fields("rpc.msgtyp == 1 && rpc.state_accept == 0 && "+program, "rpc.procedure"); len(got) != count {
			t.Errorf("replies from %s decoded for the procedures %v; want all %d", program, got, count)
		}
	}
	decoded := capture.fields("nfs || mount", "nfs.name", "nfs.symlink.to", "nfs.readlink.data", "nfs.readdir.entry3.name",
		"nfs.readdirplus.entry.name", "nfs.fattr3.size", "nfs.specdata2", "nfs.fsinfo.wtmax", "nfs.pathconf.name_max", "mount.export.group", "mount.dump.hostname")
	for _, want := range []string{"renamed", "the/target", "by-crfs", "1200003", "70000", "1048576", "255", "localhost", "127.0.0.1"} {
		if !slices.Contains(decoded, want) {
			t.Errorf("tshark did not find %q among %q", want, decoded)
		}
	}
}

const firstXID, ordinaryXID, truncatedXID = 0x1000, 0x2000, 0x3000

// packetCapture records the traffic of one loopback port.
type packetCapture struct {
	t       *testing.T
	port    int
	file    string
	dumpcap *rig.Process
	conn    oncrpc.Conn
	calls   uint32
}

func startCapture(t *testing.T, url link.URL) *packetCapture {
	c := &packetCapture{t: t, port: url.Port, file: filepath.Join(testenv.Dir(t), "capture.pcapng")}
	c.dumpcap = rig.Launch{}.Start(t, testenv.Program(t, "dumpcap", "tshark"), "-q", "-i", "lo", "-B", "32", "-f", fmt.Sprint("tcp port ", c.port), "-w", c.file)
	rig.Eventually(t, "dumpcap captures", func() bool { return strings.Contains(c.dumpcap.Log(), "File: ") })
	var err error
	c.conn, err = link.Dial(t.Context(), url, link.DialOptions{})
	check(t, err)
	t.Cleanup(func() { check(t, c.conn.Close()) })
	c.mark(firstXID, nfs3.Procedure(nfs3.ProcNull), nil)
	return c
}

// mark makes a call, and waits until the file holds it.
func (c *packetCapture) mark(xid uint32, procedure oncrpc.Procedure, args []byte) {
	call := &oncrpc.Call{Procedure: procedure, XID: xid, Args: args}
	_, _ = c.conn.Do(c.t.Context(), call) // it may be refused
	rig.Eventually(c.t, "the call is captured", func() bool {
		captured, _ := os.ReadFile(c.file)
		return strings.Contains(string(captured), string(oncrpc.AppendCall(nil, call)))
	})
}

func (c *packetCapture) call(procedure oncrpc.Procedure, args xdr.Message) {
	c.calls++
	_, err := c.conn.Do(c.t.Context(), &oncrpc.Call{Procedure: procedure, XID: ordinaryXID + c.calls, Auth: oncrpc.Auth{Sys: true}, Args: xdr.Append(nil, args)})
	check(c.t, err)
}

func (c *packetCapture) stop() { c.dumpcap.Stop() }

// fields returns the distinct values of some fields in the packets that match filter.
func (c *packetCapture) fields(filter string, names ...string) []string {
	args := []string{"-n", "-r", c.file, "-d", fmt.Sprintf("tcp.port==%d,rpc", c.port), "-Y", filter, "-T", "fields",
		"-o", "rpc.dissect_unknown_programs:TRUE", "-o", "tcp.reassemble_out_of_order:TRUE"}
	for _, name := range names {
		args = append(args, "-e", name)
	}
	values := strings.Fields(strings.ReplaceAll(rig.Must(c.t, testenv.Program(c.t, "tshark", "tshark"), args...), ",", " "))
	slices.Sort(values)
	return slices.Compact(values)
}

// callAsNFSClient makes every call that crfs makes to a foreign server.
func callAsNFSClient(t *testing.T, url link.URL) (top vfs.Handle) {
	fs, err := nfsclient.Dial(t.Context(), []link.URL{url}, link.Options{})
	check(t, err)
	var root vfs.Cred
	ok := func(_ any, err error) { t.Helper(); check(t, err) }
	top = fs.Root()
	file, entry, err := fs.Create(root, top, "file", 0o644, vfs.Write)
	check(t, err)
	ok(file.Write(vfs.NewBatch(testenv.Bytes(2, 1_200_001), 2)))
	check(t, file.Close(vfs.Complete))
	file, _, err = fs.Open(root, entry.Handle, vfs.Read)
	check(t, err)
	ok(file.Read(make([]byte, 70_001), 1))
	check(t, file.Close(vfs.Complete))
	symlink, err := fs.Make(root, top, "symlink", vfs.Spec{Mode: syscall.S_IFLNK, Target: "the/target"})
	check(t, err)
	ok(fs.ReadLink(root, symlink.Handle))
	ok(fs.Make(root, top, "dir", vfs.Spec{Mode: syscall.S_IFDIR | 0o755}))
	ok(fs.Make(root, top, "device", vfs.Spec{Mode: syscall.S_IFCHR, Major: 259, Minor: 70000}))
	ok(fs.Link(root, entry.Handle, top, "twin"))
	ok(fs.GetAttr(root, top))
	ok(fs.ReadDir(root, top, 0, 100))
	ok(fs.StatFS(root))
	check(t, fs.Rename(root, top, "twin", top, "renamed", vfs.Replace))
	check(t, fs.Unlink(root, top, "renamed"))
	check(t, fs.Rmdir(root, top, "dir"))
	check(t, fs.Close())
	return top
}

// callTheRest makes the other calls, and one to each procedure that fails.
func callTheRest(c *packetCapture, top vfs.Handle) {
	c.call(nfs3.Procedure(nfs3.ProcReadDir), &nfs3.ReadDirArgs{Dir: top, MaxBytes: 4096})
	c.call(nfs3.Procedure(nfs3.ProcPathConf), &nfs3.HandleArgs{Handle: top})
	c.call(nfs3.MountProcedure(nfs3.MountProcMount), &nfs3.PathArgs{Path: "/missing"})
	c.call(nfs3.MountProcedure(nfs3.MountProcMount), &nfs3.PathArgs{Path: "/"})
	for _, number := range []uint32{nfs3.MountProcNull, nfs3.MountProcDump, nfs3.MountProcExport, nfs3.MountProcUnmountAll} {
		c.call(nfs3.MountProcedure(number), &xdr.Void{})
	}
	const stale = vfs.Handle("not a handle")
	h, w, span := &nfs3.HandleArgs{Handle: stale}, nfs3.Where{Dir: stale, Name: "x"}, nfs3.RangeArgs{Handle: stale}
	for i, args := range []xdr.Message{
		h, &nfs3.SetAttrArgs{Handle: stale, Guarded: true}, &w, &nfs3.AccessArgs{Handle: stale}, h, &span, &nfs3.WriteArgs{RangeArgs: span},
		&nfs3.CreateArgs{Where: w}, &nfs3.MkdirArgs{Where: w}, &nfs3.SymlinkArgs{Where: w}, &nfs3.MknodArgs{Where: w, Type: syscall.S_IFIFO},
		&w, &w, &nfs3.RenameArgs{From: w, To: w}, &nfs3.LinkArgs{Handle: stale, To: w},
		&nfs3.ReadDirArgs{Dir: stale}, &nfs3.ReadDirArgs{Plus: true, Dir: stale}, h, h, h, &span,
	} {
		c.call(nfs3.Procedure(uint32(i+1)), args)
	}
}
