package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// netHost is a network namespace, which lasts as long as the test.
type netHost struct {
	rig.Launch
	pid     string
	address string
}

func newNetHost(t *testing.T) netHost {
	holder := rig.Launch{}.Start(t, testenv.Program(t, "unshare", "util-linux"), "--net", "sh", "-c", "echo apart; exec sleep infinity")
	rig.Eventually(t, "the namespace exists", func() bool { return holder.Log() != "" })
	testenv.Require(t, strings.HasPrefix(holder.Log(), "apart"), "allow network namespaces")
	pid := strconv.Itoa(holder.PID())
	return netHost{Launch: rig.Launch{Prefix: []string{"nsenter", "--target", pid, "--net"}}, pid: pid}
}

func (h netHost) script(t *testing.T, text string, command ...string) {
	t.Helper()
	h.Stdin = text + "\n"
	h.Must(t, command[0], command[1:]...)
}

// pairServer is one crfsd of a pair, and where it runs.
type pairServer struct {
	*rig.Server
	host netHost
}

// lastSaid returns which of the messages the server logged last.
func (s pairServer) lastSaid(messages ...string) string {
	log := s.Log()
	return slices.MaxFunc(append([]string{"\x00"}, messages...), func(a, b string) int {
		return strings.LastIndex(log, a) - strings.LastIndex(log, b)
	})
}

func (s pairServer) isPrimary() bool {
	const serving = "serving as the primary"
	return s.Running() && s.lastSaid(serving, "no longer the primary") == serving
}

func (s pairServer) hasCurrentMirror() bool {
	const current = "the mirror is current"
	return s.isPrimary() && s.lastSaid(current, "lost the mirror", "the mirror is stale", "no longer the primary") == current
}

func (s pairServer) awaitLog(t *testing.T, message string) {
	t.Helper()
	rig.Eventually(t, "a server logs: "+message, func() bool { return strings.Contains(s.Log(), message) })
}

// awaitNews is awaitLog, but ignores what came before the pair was last in step.
func (s pairServer) awaitNews(t *testing.T, message string) {
	t.Helper()
	rig.Eventually(t, "a server logs: "+message, func() bool { return s.lastSaid("the mirror is current", message) == message })
}

// promote waits for a mirror to notice that its primary has died.
func (s pairServer) promote(t *testing.T, operator rig.Launch, args ...string) {
	t.Helper()
	var result rig.Result
	rig.Eventually(t, "the mirror misses its primary", func() bool {
		result = operator.Run(t, "crfsd", append([]string{"promote", "--store", s.Store}, args...)...)
		return !strings.Contains(result.Stderr, "still connected")
	})
	if result.Code != 0 {
		t.Fatalf("promote: %+v", result)
	}
}

// settled waits for two servers to be in step.
func settled(t *testing.T, a, b pairServer) (primary, mirror pairServer) {
	t.Helper()
	rig.Eventually(t, "the pair is in step", func() bool {
		if primary, mirror = a, b; b.hasCurrentMirror() {
			primary, mirror = b, a
		}
		return primary.hasCurrentMirror() && !mirror.isPrimary()
	})
	return primary, mirror
}

// site is two servers, etcd and two clients, each on a host of its own, joined by
// a switch that leads nowhere else. A last host has the data servers, if there are any.
type site struct {
	t               *testing.T
	hosts           []netHost
	etcd            netHost
	primary, mirror pairServer // as they last settled
	clients         [2]netHost
	mounts          [2]*rig.Mounted
}

func newSite(t *testing.T, serverArgs ...string) *site {
	testenv.Root(t)
	testenv.Program(t, "nft", "nftables")
	c, hub := &site{t: t}, newNetHost(t)
	ip := []string{testenv.Program(t, "ip", "iproute2"), "-batch", "-"}
	hub.script(t, "link add switch up type bridge", ip...)
	for i := range 6 {
		host := newNetHost(t)
		host.address = fmt.Sprintf("192.0.2.%d", i+1)
		hub.script(t, fmt.Sprintf("link add port%d up master switch type veth peer name eth0 netns %s", i, host.pid), ip...)
		host.script(t, "link set lo up\naddr add "+host.address+"/24 dev eth0\nlink set eth0 up", ip...)
		c.hosts = append(c.hosts, host)
	}
	c.etcd, c.clients = c.hosts[2], [2]netHost(c.hosts[3:5])

	endpoint := "http://" + c.etcd.address + ":2379"
	c.etcd.Start(t, testenv.Program(t, "etcd", "etcd-server"), "--data-dir", testenv.TmpfsDir(t), "--logger", "zap", "--log-level", "error",
		"--listen-client-urls", endpoint, "--advertise-client-urls", endpoint)
	urls := []string{"tcp://" + c.hosts[0].address + ":2049", "tcp://" + c.hosts[1].address + ":2049"}
	side := func(i int) rig.ServerOptions {
		args := []string{"--mirror", urls[1-i], "--etcd", endpoint, "--allow", "192.0.2.0/24", "--lease", "5m"}
		return rig.ServerOptions{Launch: c.hosts[i].Launch, Size: "128M", Listen: urls[i : i+1], Args: append(args, serverArgs...)}
	}
	data := func(port string) rig.ServerOptions {
		return rig.ServerOptions{Launch: c.hosts[5].Launch, Size: "64M", Listen: []string{"tcp://" + c.hosts[5].address + port}}
	}
	a, b := rig.ServePair(t, side(0), side(1), data(":2050"), data(":2051"))
	c.primary, c.mirror = pairServer{a, c.hosts[0]}, pairServer{b, c.hosts[1]}
	c.settle()
	for i, client := range c.clients {
		c.mounts[i] = client.Mount(t, "--server", strings.Join(urls, ","))
	}
	return c
}

func (c *site) settle() {
	c.t.Helper()
	c.primary, c.mirror = settled(c.t, c.primary, c.mirror)
}

// cut silently drops all packets between a host and some others. The host stops
// hearing them all at once: in a gap, a primary could tell etcd of its lost mirror.
func (c *site) cut(host netHost, others ...netHost) {
	c.t.Helper()
	var addresses []string
	for _, other := range others {
		addresses = append(addresses, other.address)
	}
	host.dropFrom(c.t, addresses...)
	for _, other := range others {
		other.dropFrom(c.t, host.address)
	}
}

func (h netHost) dropFrom(t *testing.T, addresses ...string) {
	t.Helper()
	rules := "add table ip cut\nadd chain ip cut in { type filter hook input priority 0; }"
	for _, address := range addresses {
		rules += "\nadd rule ip cut in ip saddr " + address + " drop"
	}
	h.script(t, rules, "nft", "--file", "-")
}

func (c *site) heal() {
	c.t.Helper()
	for _, host := range c.hosts {
		host.script(c.t, "add table ip cut\ndelete table ip cut", "nft", "--file", "-")
	}
}
