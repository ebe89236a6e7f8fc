package remote_test

import (
	"bytes"
	"errors"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/mount/remote"
	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/transfer"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/inproc"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/server"
)

var (
	superuser = vfs.Cred{}
	key       = []byte("sixteen bytes, and more")
)

func serve(t *testing.T, exports ...server.Export) *inproc.Host {
	return inproc.Start(t, inproc.Options{SizeBytes: 32 << 20, Config: server.Config{Exports: exports}})
}

func exportURL(door *inproc.Door, name string) link.URL {
	u := door.URL
	u.Export = name
	return u
}

// says fails the test unless err is one line that holds all the phrases.
func says(t *testing.T, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v, want one line with %q", err, phrase)
		}
	}
}

func TestWhichHostsAreAdmitted(t *testing.T) {
	host := serve(t, server.Export{}, server.Export{Name: "lab", Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/25")}})
	door := host.Door(link.TCP)
	for _, c := range []struct {
		from, export string
		admitted     bool
	}{
		{"127.0.0.2", "", true}, {"::1", "", true}, {"198.51.100.1", "", true},
		{"192.0.2.7", "", false}, {"192.0.2.7", "lab", true}, {"::ffff:192.0.2.7", "lab", true},
		{"192.0.2.200", "lab", false}, {"192.0.2.200", "absent", false}, {"2001:db8::1", "lab", false},
	} {
		from := netip.MustParseAddr(c.from)
		door.Disguise(func(peer *oncrpc.Peer) {
			peer.Addr, peer.Local = netip.AddrPortFrom(from, 999), netip.MustParseAddrPort("198.51.100.1:2049")
		})
		if _, err := tryDial(t, remote.Options{}, exportURL(door, c.export)); !c.admitted {
			says(t, err, "does not admit "+c.from, "--allow")
		} else if err != nil {
			t.Errorf("%s to %q: %v", c.from, c.export, err)
		}
	}
}

// ownerOfNewFile returns the user and group that a caller turns out to act as.
func ownerOfNewFile(t *testing.T, fs vfs.FS, who vfs.Cred) [2]uint32 {
	t.Helper()
	entry, err := fs.Make(who, fs.Root(), "new", vfs.Spec{Mode: syscall.S_IFREG | 0o600})
	check(t, errors.Join(err, fs.Unlink(who, fs.Root(), "new")))
	return [2]uint32{entry.Attr.UID, entry.Attr.GID}
}

// groupFile makes a file that only a group may read.
func groupFile(t *testing.T, host *inproc.Host, name string, gid uint32) vfs.Handle {
	t.Helper()
	tree, err := host.Store.Export("")
	check(t, err)
	entry, err := tree.Make(vfs.Cred{GID: gid}, tree.Root(), name, vfs.Spec{Mode: syscall.S_IFREG | 0o640})
	check(t, err)
	return entry.Handle
}

func TestRootIsSquashedOnTheNetwork(t *testing.T) {
	host := serve(t, server.Export{}, server.Export{Name: "trusting", NoRootSquash: true})
	tcp := host.Door(link.TCP)
	squashed := dial(t, tcp, remote.Options{})
	trusted, err := tryDial(t, remote.Options{}, exportURL(tcp, "trusting"))
	check(t, err)
	for fs, want := range map[*remote.FS][2]uint32{squashed: {65534, 65534}, trusted: {0, 0}, dial(t, doorOf(host, link.SHM), remote.Options{}): {0, 0}} {
		if got := ownerOfNewFile(t, fs, superuser); got != want {
			t.Errorf("on %s root acts as %v, want %v", fs.Stats().Link.URL, got, want)
		}
	}
	private := groupFile(t, host, "private", 0)
	for _, who := range []vfs.Cred{superuser, {UID: 5, GID: 0}, {UID: 5, GID: 5, Groups: []uint32{0}}} {
		refused(t, "opening root's file", third(squashed.Open(who, private, vfs.Read)), syscall.EACCES)
	}
}

func TestOnShmAProcessActsOnlyAsItself(t *testing.T) {
	host := serve(t, server.Export{NoRootSquash: true})
	door := host.Door(link.SHM)
	door.Disguise(func(peer *oncrpc.Peer) {
		peer.Process = &oncrpc.Auth{Sys: true, UID: 1000, GID: 1000, Groups: []uint32{20}}
	})
	fs := dial(t, door, remote.Options{})
	for _, c := range []struct {
		claim vfs.Cred
		want  [2]uint32
	}{{superuser, [2]uint32{1000, 1000}}, {vfs.Cred{UID: 1000, GID: 20}, [2]uint32{1000, 20}}, {vfs.Cred{UID: 1000, GID: 30}, [2]uint32{1000, 1000}}} {
		if got := ownerOfNewFile(t, fs, c.claim); got != c.want {
			t.Errorf("claiming %+v it acts as %v, want %v", c.claim, got, c.want)
		}
	}
	refused(t, "acting as another user", second(fs.GetAttr(vfs.Cred{UID: 1001}, fs.Root())), syscall.EACCES)
	claim := vfs.Cred{UID: 1000, GID: 1000, Groups: []uint32{20, 30}}
	check(t, third(fs.Open(claim, groupFile(t, host, "ours", 20), vfs.Read)))
	refused(t, "claiming a group", third(fs.Open(claim, groupFile(t, host, "theirs", 30), vfs.Read)), syscall.EACCES)
}

func TestAllGroupsTravel(t *testing.T) {
	onEach(t, func(t *testing.T, scheme string) {
		host := serve(t)
		fs, who := dial(t, doorOf(host, scheme), remote.Options{}), alice
		for gid := range uint32(crfsproto.MaxGroups) {
			who.Groups = append(who.Groups, 100_000+gid)
		}
		check(t, third(fs.Open(who, groupFile(t, host, "f", who.Groups[len(who.Groups)-1]), vfs.Read)))
	})
}

func TestAReadOnlyExportRefusesEveryChange(t *testing.T) {
	host := serve(t)
	door := doorOf(host, link.SHM)
	fs := dial(t, door, remote.Options{Placement: transfer.Direct})
	early, h := create(t, fs, "f", []byte("data"))
	host.Stop()
	host.Options.Config.Exports = []server.Export{{ReadOnly: true}}
	host.Boot()
	root := fs.Root()
	for what, err := range map[string]error{
		"write": write(early, []byte("x"), 0), "truncate": second(early.Truncate(0)), "allocate": second(early.Allocate(0, 0, 9)),
		"open":   third(fs.Open(alice, h, vfs.Write)),
		"create": third(fs.Create(alice, root, "g", 0o644, vfs.Read)),
		"make":   second(fs.Make(alice, root, "g", vfs.Spec{Mode: syscall.S_IFDIR})),
		"link":   second(fs.Link(alice, h, root, "g")), "rename": fs.Rename(alice, root, "f", root, "g", vfs.Replace),
		"unlink": fs.Unlink(alice, root, "f"), "rmdir": fs.Rmdir(alice, root, "f"),
		"chmod":    second(fs.SetAttr(alice, h, vfs.Change{Fields: vfs.SetMode})),
		"setxattr": fs.SetXattr(alice, h, "user.x", nil, 0), "removexattr": fs.RemoveXattr(alice, h, "user.x"),
	} {
		refused(t, what, err, syscall.EROFS)
	}
	holds(t, open(t, fs, h, vfs.Read), []byte("data"))
	if !fs.Describe().ReadOnly {
		t.Error("the export does not say that it is read-only")
	}
}

func TestExportsKeepTheirOwnFilesAndQuotas(t *testing.T) {
	host := serve(t, server.Export{Name: "big"}, server.Export{Name: "small", QuotaBytes: 1 << 20})
	door := doorOf(host, link.SHM)
	says(t, second(tryDial(t, remote.Options{}, exportURL(door, "absent"))), `no export named "absent"`)
	big := dial(t, door, remote.Options{})
	small, err := tryDial(t, remote.Options{}, exportURL(door, "small"))
	check(t, err)
	data := testenv.Bytes(1, 2<<20)
	_, foreign := create(t, big, "f", data)
	own, _ := create(t, small, "f", nil)
	refused(t, "a write past the quota", write(own, data, 0), syscall.EDQUOT)
	for what, err := range map[string]error{
		"getattr": second(small.GetAttr(superuser, foreign)),
		"open":    third(small.Open(superuser, foreign, vfs.Read)),
		"lookup":  second(small.Lookup(superuser, big.Root(), "f")),
		"link":    second(small.Link(superuser, foreign, small.Root(), "g")),
		"rename":  small.Rename(superuser, big.Root(), "f", small.Root(), "g", vfs.Replace),
	} {
		if !errors.Is(err, syscall.ESTALE) && !errors.Is(err, syscall.EXDEV) {
			t.Errorf("%s with another export's handle gave %v", what, err)
		}
	}
}

// replyEditor lets a test see and change the results of a call.
type replyEditor struct {
	oncrpc.Exchange
	edit func(results []byte)
}

func (e replyEditor) Reply(results, payload []byte) error {
	e.edit(results)
	return e.Exchange.Reply(results, payload)
}

func TestASharedKeyIsProvedByBothEnds(t *testing.T) {
	host := serve(t, server.Export{Key: key}, server.Export{Name: "open"})
	door := host.Door(link.TCP)
	watch := func(message []byte) {
		if bytes.Contains(message, key) {
			t.Error("the key was sent")
		}
	}
	door.Intercept(func(req *oncrpc.Request, serve, _ func()) {
		watch(req.Args)
		req.Exchange = replyEditor{req.Exchange, watch}
		serve()
	})
	create(t, dial(t, door, remote.Options{Key: key}), "f", []byte("data"))
	says(t, second(tryDial(t, remote.Options{}, door.URL)), "needs its shared key")
	says(t, second(tryDial(t, remote.Options{Key: []byte("some other key of that length")}, door.URL)), "the key is not that of")
	says(t, second(tryDial(t, remote.Options{Key: key}, exportURL(door, "open"))), "cannot prove itself")
	if sessions := host.Server.Stats().Sessions; sessions != 1 {
		t.Errorf("%d sessions, want 1", sessions)
	}

	onNext(door, crfsproto.ProcAttach, func(req *oncrpc.Request, serve, _ func()) {
		req.Exchange = replyEditor{req.Exchange, func(results []byte) { results[4] ^= 1 }}
		serve()
	})
	says(t, second(tryDial(t, remote.Options{Key: key}, door.URL)), "could not prove")
}

// refusing returns the door of a server that turns every call away.
func refusing(t *testing.T, host *inproc.Host, code oncrpc.RefusalCode) link.URL {
	door := host.Door(link.TCP)
	door.Intercept(func(req *oncrpc.Request, _, _ func()) {
		// The client may hang up on a probe that it sent while it waited.
		if err := req.Refuse(oncrpc.Refusal{Code: code, Low: 2, High: 3}); err != nil && !errors.Is(err, oncrpc.ErrDisconnected) {
			t.Error(err)
		}
	})
	return door.URL
}

func TestDialTellsServersApart(t *testing.T) {
	host := serve(t)
	plain, standby := refusing(t, host, oncrpc.ProgramUnavailable), refusing(t, host, oncrpc.SystemError)
	refused(t, "a plain NFS server", second(tryDial(t, remote.Options{}, plain)), remote.ErrNoProgram)
	for phrase, err := range map[string]error{
		"cannot prove the key": second(tryDial(t, remote.Options{Key: key}, plain)),
		"standby":              second(tryDial(t, remote.Options{}, standby)),
		"same release":         second(tryDial(t, remote.Options{}, refusing(t, host, oncrpc.VersionMismatch))),
		"rdma:// or shm://":    second(tryDial(t, remote.Options{Placement: transfer.Direct}, host.Door(link.TCP).URL)),
		"unknown placement":    second(tryDial(t, remote.Options{Placement: "fast"}, plain)),
		"unknown flush mode":   second(tryDial(t, remote.Options{Flush: "never"}, plain)),
	} {
		if says(t, err, phrase); errors.Is(err, remote.ErrNoProgram) {
			t.Errorf("%v would fall back to NFS", err)
		}
	}
	check(t, second(tryDial(t, remote.Options{}, standby, host.Door(link.TCP).URL)))
}

func TestDialWaitsOutAFailoverAndNothingElse(t *testing.T) {
	host := serve(t)
	dead, standby := link.URL{Scheme: link.SHM, Socket: testenv.Dir(t) + "/gone"}, refusing(t, host, oncrpc.SystemError)
	var hellos atomic.Int32
	promoted := host.Door(link.TCP)
	promoted.Intercept(func(req *oncrpc.Request, serve, _ func()) {
		if hellos.Add(1) > 3 {
			serve()
		} else if err := req.Refuse(oncrpc.Refusal{Code: oncrpc.SystemError}); err != nil && !errors.Is(err, oncrpc.ErrDisconnected) {
			t.Error(err)
		}
	})
	check(t, second(tryDial(t, remote.Options{}, dead, promoted.URL)))

	const gaveUp = "no server became the primary within 50ms"
	impatient := remote.Options{Link: link.Options{Timeout: 50 * time.Millisecond}}
	says(t, second(tryDial(t, impatient, dead, standby)), gaveUp)
	for name, urls := range map[string][]link.URL{
		"no server":              {dead, dead},
		"a lone standby":         {standby},
		"a primary that refuses": {standby, exportURL(promoted, "missing")},
	} {
		if _, err := tryDial(t, impatient, urls...); err == nil || strings.Contains(err.Error(), gaveUp) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestAnotherStoreIsNoSubstitute(t *testing.T) {
	door, stranger := serve(t).Door(link.TCP), serve(t)
	strangersDoor := stranger.Door(link.TCP)
	fs, err := tryDial(t, remote.Options{}, door.URL, strangersDoor.URL)
	check(t, err)
	file, _ := create(t, fs, "f", nil)
	met := onNext(strangersDoor, crfsproto.ProcHello, func(_ *oncrpc.Request, serve, _ func()) { serve() })
	door.Shut()
	testenv.Await(t, "the other server was tried", met)
	door.Open()
	check(t, write(file, []byte("x"), 0))
	if sessions := stranger.Server.Stats().Sessions; sessions != 0 {
		t.Errorf("the other server has %d sessions", sessions)
	}
}

func TestLimits(t *testing.T) {
	const limit, share = 8, 2
	host := inproc.Start(t, inproc.Options{Config: server.Config{
		Limits: server.Limits{Sessions: 5, Opens: limit, Locks: limit},
		Mirror: func() string { return "current" },
	}})
	door := host.Door(link.TCP)
	last := dial(t, door, remote.Options{})
	first, h := create(t, last, "f", nil)
	check(t, first.Close(vfs.Complete))
	var file vfs.File
	for range limit / share {
		fs := dial(t, door, remote.Options{})
		for owner := range uint64(share) {
			file = open(t, fs, h, vfs.Read)
			check(t, setLock(file, vfs.Lock{Type: vfs.Shared, Owner: owner}))
		}
		refused(t, "one more open in a session", third(fs.Open(alice, h, vfs.Read)), syscall.EMFILE)
		refused(t, "one more lock", setLock(file, vfs.Lock{Type: vfs.Shared, Owner: share}), syscall.ENOLCK)
	}
	refused(t, "one more open at the server", third(last.Open(alice, h, vfs.Read)), syscall.ENFILE)
	says(t, second(tryDial(t, remote.Options{}, door.URL)), "limit of 5 sessions")

	status, err := last.Status(t.Context())
	if err != nil || status.Sessions != 5 || status.Opens != limit || status.Locks != limit || status.Mirror != "current" || status.FreeBytes == 0 {
		t.Errorf("the status is %+v (%v)", status, err)
	}
	check(t, file.Close(vfs.Complete))
	open(t, last, h, vfs.Read)
}
