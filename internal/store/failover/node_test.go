package failover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	etcd "go.etcd.io/etcd/client/v3"

	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/store/mirror"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// register is a store of one value. A call with arguments replaces it, and
// every call returns it.
type register struct{ medium.Medium }

var registerAt = medium.Range{Offset: medium.LabelBytes, Length: 8}

func (r register) get() ([]byte, error) {
	value := make([]byte, registerAt.Length)
	return value, r.ReadAt(value, registerAt.Offset)
}

func (r register) set(value []byte) error {
	return errors.Join(r.WriteAt(value, registerAt.Offset), r.Fence())
}

func (register) Blank(m medium.Medium) (bool, error) {
	value, err := register{m}.get()
	return bytes.Equal(value, make([]byte, len(value))), err
}

func (register) Format(m medium.Medium) error { return register{m}.set([]byte("new")) }

func (r register) Roots(medium.Medium) ([]medium.Range, error) { return r.InUse(), nil }

// LastRecord takes a longer value for a later one.
func (register) LastRecord(m medium.Medium) (uint64, error) {
	value, err := register{m}.get()
	return uint64(len(bytes.TrimRight(value, " \x00"))), err
}

func (register) Serve(m medium.Medium) (Server, error) {
	value, err := register{m}.get()
	if err != nil || bytes.HasPrefix(value, []byte("damaged")) {
		return nil, errors.Join(err, errors.New("damaged"))
	}
	return register{m}, register{m}.set(value)
}

func (register) InUse() []medium.Range                       { return []medium.Range{registerAt} }
func (register) Scrub(context.Context)                       {}
func (register) Close() error                                { return nil }
func (r register) Admit(oncrpc.Peer) (oncrpc.Handler, error) { return registerCalls{r}, nil }

type registerCalls struct{ register register }

func (registerCalls) PayloadAt(oncrpc.Procedure, []byte) (int, bool) { return 0, false }
func (registerCalls) Close()                                         {}

func (c registerCalls) Serve(req *oncrpc.Request) {
	if len(req.Args) > 0 && c.register.set(req.Args) != nil {
		_ = req.Reply([]byte("failure!"), nil)
	} else if value, err := c.register.get(); err == nil {
		_ = req.Reply(value, nil)
	}
}

// longLease outlasts a stall of the machine. A server that stops gives its lease
// up, so no test waits for one to run out.
const longLease = 15 * time.Second

// member is one server of a pair, on a medium that outlives it.
type member struct {
	*Node
	t      *testing.T
	url    link.URL
	config Config
	disk   *sim.Medium
	ended  chan error
	stop   func()
}

func newPair(t *testing.T, endpoints ...string) (a, b *member) {
	newMember := func(name string, sizeBytes int64) *member {
		return &member{
			t: t, disk: sim.New(sim.Disk, sizeBytes), url: link.URL{Scheme: link.TCP, Host: "127.0.0.1", Port: rig.FreePort(t)},
			config: Config{Etcd: endpoints, Timeout: 3 * time.Second, Logger: slog.New(slog.NewTextHandler(t.Output(), nil)).With("server", name)},
		}
	}
	a, b = newMember("a", 1<<20), newMember("b", 2<<20) // the smaller makes the store
	a.config.Peer, b.config.Peer = b.url, a.url
	a.start()
	a.awaitStatus("waits to hear")
	b.start()
	a.awaitStatus(string(mirror.InStep))
	a.set("first")
	return a, b
}

func (m *member) start() {
	node, err := New(m.disk, register{}, m.config)
	check(m.t, err)
	node.leaseTime = longLease
	// An etcd that another test is starting holds the last listener until its exec.
	var listener *link.Listener
	rig.Eventually(m.t, "the port is free", func() bool {
		if listener, err = link.Listen(m.url, node, link.ListenOptions{Logger: m.config.Logger}); err != nil {
			m.t.Log(err)
		}
		return err == nil
	})
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- node.Run(ctx); close(ended) }()
	m.Node, m.ended, m.stop = node, ended, func() {
		cancel()
		check(m.t, errors.Join(<-ended, listener.Close()))
	}
	m.t.Cleanup(m.stop)
}

func (m *member) awaitStatus(want string) {
	m.t.Helper()
	rig.Eventually(m.t, "the status has "+want, func() bool { return strings.Contains(m.Status(), want) })
}

func (m *member) call(value string) (string, error) {
	conn, err := link.Dial(m.t.Context(), m.url, link.DialOptions{})
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	call := &oncrpc.Call{Procedure: oncrpc.Procedure{Program: 1}}
	if value != "" {
		call.Args = fmt.Appendf(nil, "%-8s", value)
	}
	reply, err := conn.Do(m.t.Context(), call)
	return strings.TrimSpace(string(reply.Results)), err
}

func (m *member) set(value string) { m.t.Helper(); m.expect(value, value) }

func (m *member) expect(args, want string) {
	m.t.Helper()
	rig.Eventually(m.t, "it serves", m.Serving)
	if got, err := m.call(args); err != nil || got != want {
		m.t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func (m *member) requireStandby() {
	m.t.Helper()
	if got, err := m.call(""); !errors.Is(err, oncrpc.ErrDisconnected) {
		m.t.Fatalf("a standby answered %q, %v", got, err)
	}
}

func requireRefusal(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want a refusal with %q", err, want)
	}
}

func TestAnOperatorPromotesAndTheOldPrimaryReturnsAsTheMirror(t *testing.T) {
	t.Parallel()
	a, b := newPair(t)
	b.requireStandby()
	requireRefusal(t, b.Promote(t.Context(), false), "still connected")
	requireRefusal(t, a.Promote(t.Context(), false), "already")
	requireRefusal(t, b.Detach(t.Context()), "not the primary")
	a.stop()
	rig.Eventually(t, "the mirror is promoted", func() bool { return b.Promote(t.Context(), false) == nil })
	b.expect("", "first")
	b.set("second")

	a.start()
	b.awaitStatus(string(mirror.InStep))
	a.requireStandby()
	b.stop()
	a.stop()
	check(t, Promote(a.disk, false))
	a.start()
	a.expect("", "second")
}

func TestADeposedPrimaryTellsItsClientsNothing(t *testing.T) {
	t.Parallel()
	a, b := newPair(t)
	check(t, b.Promote(t.Context(), true))
	if got, err := a.call("second"); !errors.Is(err, oncrpc.ErrDisconnected) {
		t.Fatalf("the old primary answered %q, %v", got, err)
	}
	b.awaitStatus(string(mirror.InStep))
	b.expect("", "first")
}

func TestWritesMadeAloneAreNeverOverwrittenUnasked(t *testing.T) {
	t.Parallel()
	a, b := newPair(t)
	b.stop()
	a.awaitStatus(string(mirror.Waiting))
	check(t, a.Detach(t.Context()))
	a.set("alone")
	a.stop()

	check(t, Promote(b.disk, false)) // the operator is wrong about the detach
	b.start()
	a.start()
	a.awaitStatus("ran degraded")
	b.set("other")
	a.requireStandby()
	a.stop()
	if value, err := (register{a.disk}).get(); err != nil || !bytes.HasPrefix(value, []byte("alone")) {
		t.Fatalf("the first copy holds %q, %v", value, err)
	}
	requireRefusal(t, Promote(a.disk, false), "--force")
	check(t, Demote(a.disk))
	a.start()
	b.awaitStatus(string(mirror.InStep))
}

func TestAPrimaryRestartsWithoutItsMirrorOnlyOnceDetached(t *testing.T) {
	t.Parallel()
	a, b := newPair(t)
	b.stop()
	a.stop()
	a.start()
	a.awaitStatus(string(mirror.Waiting))
	a.requireStandby()
	a.stop()
	requireRefusal(t, Detach(b.disk), "no mirror to detach")
	check(t, Detach(a.disk))
	a.start()
	a.expect("", "first")
}

func TestAPrimaryThatIsBehindItsMirrorOpensItsStoreAgain(t *testing.T) {
	t.Parallel()
	a, b := newPair(t)
	a.stop()
	check(t, register{a.disk}.set([]byte("fir")))
	a.start()
	a.expect("", "first")
	a.awaitStatus(string(mirror.InStep))
	b.requireStandby()
}

func startEtcd(t *testing.T) string {
	endpoint := startEtcdIn(t, testenv.TmpfsDir(t), "http")
	awaitEtcd(t, endpoint)
	return endpoint
}

func awaitEtcd(t *testing.T, endpoints ...string) {
	t.Helper()
	rig.Eventually(t, "etcd answers", func() bool {
		registry, err := connectEtcd(endpoints, DefaultTimeout)
		if err == nil {
			defer registry.close()
			_, err = registry.read(t.Context(), mirror.NewID())
		}
		return err == nil
	})
}

func startEtcdIn(t *testing.T, dir, scheme string) string {
	client, peer := fmt.Sprintf("%s://127.0.0.1:%d", scheme, rig.FreePort(t)), fmt.Sprintf("http://127.0.0.1:%d", rig.FreePort(t))
	rig.Launch{}.Start(t, testenv.Program(t, "etcd", "etcd-server"), "--data-dir", dir, "--logger", "zap", "--log-level", "error",
		fmt.Sprint("--auto-tls=", scheme == "https"), "--listen-client-urls", client, "--advertise-client-urls", client,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	return client
}

func TestEtcdPromotesAStaleMirrorOnlyByForce(t *testing.T) {
	t.Parallel()
	a, b := newPair(t, startEtcd(t))
	held := a.term.Load().lease
	until := held.until.Load()
	b.stop()
	requireRefusal(t, Promote(b.disk, false), "only etcd knows")
	a.set("alone")
	rig.Eventually(t, "the lease is renewed", func() bool { return held.until.Load() > until })
	a.stop()
	b.start()
	b.awaitStatus("etcd has this copy as stale")
	requireRefusal(t, b.Promote(t.Context(), false), "stale")
	b.requireStandby()

	a.start()
	a.expect("", "alone")
	a.awaitStatus(string(mirror.InStep))
	requireRefusal(t, b.Promote(t.Context(), true), "holds the lease")
	a.stop()
	b.expect("", "alone")
	b.set("newer")
	b.stop()

	a.start()
	a.awaitStatus("etcd has this copy as stale")
	check(t, a.Promote(t.Context(), true))
	a.expect("", "alone")
}

func TestAPrimaryThatWakesPastItsLeaseAnswersNoRead(t *testing.T) {
	t.Parallel()
	a, _ := newPair(t, startEtcd(t))
	conn, err := link.Dial(t.Context(), a.url, link.DialOptions{})
	check(t, err)
	defer func() { _ = conn.Close() }()
	read := &oncrpc.Call{Procedure: oncrpc.Procedure{Program: 1}}
	_, err = conn.Do(t.Context(), read)
	check(t, err)
	a.term.Load().lease.until.Store(0) // as after a pause, before any timer has fired
	if _, err := conn.Do(t.Context(), read); !errors.Is(err, oncrpc.ErrDisconnected) {
		t.Fatalf("got %v", err)
	}
}

func TestAMirrorThatCannotOpenItsStoreLeavesThePrimaryPromotable(t *testing.T) {
	t.Parallel()
	a, b := newPair(t, startEtcd(t))
	check(t, register{b.disk}.set([]byte("damaged")))
	a.stop()
	requireRefusal(t, <-b.ended, "damaged")
	b.stop()
	a.start()
	a.expect("", "first")
}

func TestAPairOutlivesTheLossOfEtcdsData(t *testing.T) {
	t.Parallel()
	endpoint := startEtcd(t)
	a, b := newPair(t, endpoint)
	a.stop()
	b.set("second")
	b.stop()
	registry, err := connectEtcd([]string{endpoint}, longLease)
	check(t, err)
	defer registry.close()
	_, err = registry.client.Delete(t.Context(), "/crfs/", etcd.WithPrefix())
	check(t, err)

	a.start()
	a.awaitStatus("no record of this pair")
	b.start()
	b.awaitStatus(string(mirror.InStep))
	b.expect("", "second")
}

func TestAnOldRecordInEtcdDoesNotMakeAStaleMirrorCurrent(t *testing.T) {
	t.Parallel()
	endpoint := startEtcd(t)
	a, b := newPair(t, endpoint)
	registry, err := connectEtcd([]string{endpoint}, longLease)
	check(t, err)
	defer registry.close()
	pair := a.copy.Label().Pair
	backup, err := registry.read(t.Context(), pair)
	check(t, err)
	b.stop()
	// It waits for the mirror only so long, and then detaches it unasked.
	rig.Eventually(t, "it misses the mirror", func() bool { return a.Status() != string(mirror.InStep) })
	check(t, a.Detach(t.Context()))
	a.stop()
	_, err = registry.client.Put(t.Context(), recordKey(pair), backup.String())
	check(t, err)

	a.start()
	rig.Eventually(t, "it leads", func() bool { return a.term.Load() != nil })
	if a.Stats().Losses > 0 || !a.copy.Label().Degraded() {
		t.Fatal("the primary took the stale mirror for current")
	}
}

func TestEtcdOverTLS(t *testing.T) {
	dir := testenv.TmpfsDir(t)
	endpoints, certificate := []string{startEtcdIn(t, dir, "https")}, dir+"/fixtures/client/cert.pem"
	t.Setenv("ETCDCTL_CACERT", dir+"/missing")
	_, err := connectEtcd(endpoints, DefaultTimeout)
	requireRefusal(t, err, "ETCDCTL_CACERT")
	t.Setenv("ETCDCTL_CACERT", certificate)
	awaitEtcd(t, endpoints...)
}

func TestEtcdWithAPassword(t *testing.T) {
	endpoint := startEtcd(t)
	admin, err := connectEtcd([]string{endpoint}, DefaultTimeout)
	check(t, err)
	defer admin.close()
	ctx, auth := t.Context(), admin.client
	ok := func(_ any, err error) { t.Helper(); check(t, err) }
	for _, name := range []string{"root", "crfs"} {
		ok(auth.UserAdd(ctx, name, "pass:word"))
		ok(auth.RoleAdd(ctx, name))
		ok(auth.UserGrantRole(ctx, name, name))
	}
	ok(auth.RoleGrantPermission(ctx, "crfs", "/crfs/", etcd.GetPrefixRangeEnd("/crfs/"), etcd.PermissionType(etcd.PermReadWrite)))
	ok(auth.AuthEnable(ctx))
	for _, c := range [][4]string{
		{"", "", endpoint, "user name is empty"}, {"crfs", "", endpoint, "both a user and a password"}, {"crfs:guess", "", endpoint, "authentication failed"},
		{"crfs", "pass:word", fmt.Sprint("http://127.0.0.1:", rig.FreePort(t)), "does not answer"},
	} {
		t.Setenv("ETCDCTL_USER", c[0])
		t.Setenv("ETCDCTL_PASSWORD", c[1])
		registry, err := connectEtcd(c[2:3], DefaultTimeout)
		if err == nil {
			_, err = registry.read(ctx, mirror.NewID())
			registry.close()
		}
		requireRefusal(t, err, c[3])
	}
	a, b := newPair(t, endpoint)
	held := a.term.Load().lease
	until := held.until.Load()
	a.set("admitted")
	rig.Eventually(t, "the lease is renewed", func() bool { return held.until.Load() > until })
	a.stop()
	b.expect("", "admitted")
}

func TestAStandbyTurnsStrangersAway(t *testing.T) {
	node, err := New(sim.New(sim.Disk, 1<<20), register{}, Config{
		Peer: link.URL{Scheme: link.TCP, Host: "192.0.2.2", Port: 2049}, Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.128/25")},
	})
	check(t, err)
	node.peerAddrs.Store(&[]netip.Addr{netip.MustParseAddr("192.0.2.2")})
	for from, want := range map[string]bool{"192.0.2.1": true, "192.0.2.2": true, "192.0.2.3": false, "192.0.2.200": true} {
		peer := oncrpc.Peer{Transport: link.TCP, Addr: netip.MustParseAddrPort(from + ":999"), Local: netip.MustParseAddrPort("192.0.2.1:2049")}
		if _, err := node.Admit(peer); (err == nil) != want {
			t.Errorf("from %s: %v", from, err)
		}
	}
}

func TestConfigMistakes(t *testing.T) {
	peer := link.URL{Scheme: link.TCP, Host: "b", Port: 2049}
	check(t, Config{Peer: peer, Etcd: []string{"e:2379", "https://[::1]:2379/"}}.Check())
	for want, config := range map[string]Config{
		"every export":     {Peer: link.URL{Scheme: link.TCP, Host: "b", Port: 2049, Export: "x"}},
		"host and port":    {Peer: link.URL{Scheme: link.TCP, Port: 2049}},
		"at least 2s":      {Peer: peer, Timeout: time.Second},
		"whole number":     {Peer: peer, Timeout: 2500 * time.Millisecond},
		`"e" is not an`:    {Peer: peer, Etcd: []string{"e"}},
		`"tcp://e:1" is n`: {Peer: peer, Etcd: []string{"tcp://e:1"}},
	} {
		requireRefusal(t, config.Check(), want)
	}
}
