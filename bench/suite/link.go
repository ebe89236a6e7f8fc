package main

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
)

// The suite, its mounts and the drain are on a bridge, with no limit.
const (
	bridge        = "crfs-bench"
	bridgeAddress = "198.18.0.1" // the range is reserved for benchmarks
	bridgeNetwork = "198.18.0.0/16"
)

// link joins a network namespace to the bridge, at one rate each way. The kernel
// limits all that a program there sends and receives, headers included, so two
// cores can stand for servers that their network holds back. The zero value is
// the suite's own loopback.
type link struct {
	name      string // of the namespace, and of the bridge's end
	address   string
	ownMounts bool // a program gets a mount namespace of its own
	mountsOf  int  // or shares that of this process
}

// network runs lines of ip and tc, whose words hold no spaces.
func (s *suite) network(format string, args ...any) error {
	for line := range strings.Lines(strings.TrimSpace(fmt.Sprintf(format, args...))) {
		if _, err := s.output("", strings.Fields(line)...); err != nil {
			return err
		}
	}
	return nil
}

// openBridge makes the bridge, unless the scope has it already.
func (s *suite) openBridge() error {
	if s.bridged {
		return nil
	}
	if err := s.network("ip link add name %s type bridge", bridge); err != nil {
		return err
	}
	s.bridged = true
	s.cleanups = append(s.cleanups, func() error { s.bridged = false; return s.network("ip link delete %s", bridge) })
	// With no address of its own, a bridge's would change as links come and go.
	return s.network("ip address add %[2]s/16 dev %[1]s\nip link set %[1]s address 02:00:00:00:00:01 up", bridge, bridgeAddress)
}

// openLink makes one that lasts until the end of the scope. A rate of 0 gives loopback.
func (s *suite) openLink(megabits int) (link, error) {
	if megabits == 0 {
		return link{}, nil
	}
	if err := s.openBridge(); err != nil {
		return link{}, err
	}
	s.links++
	l := link{name: fmt.Sprint("crfs-link", s.links), address: fmt.Sprintf("198.18.%d.%d", 1+s.links/256, s.links%256)}
	if err := s.network("ip netns add %s", l.name); err != nil {
		return l, err
	}
	s.cleanups = append(s.cleanups, func() error { return s.network("ip netns delete %s", l.name) })
	return l, s.network(`
		ip link add name %[1]s mtu 9000 master %[2]s up type veth peer name eth0 mtu 9000 netns %[1]s
		ip -n %[1]s address add %[3]s/16 dev eth0
		ip -n %[1]s link set eth0 up
		tc qdisc add dev %[1]s root %[4]s
		tc -n %[1]s qdisc add dev eth0 root %[4]s`,
		l.name, bridge, l.address, fmt.Sprintf("tbf rate %dmbit burst 256k latency 200ms", megabits))
}

// command returns the command line that runs a program behind the link.
func (l link) command(argv ...string) []string {
	if l.name == "" {
		return argv
	}
	enter := []string{"nsenter", "--net=/run/netns/" + l.name}
	if l.ownMounts {
		enter = append(enter, "unshare", "--mount")
	} else if l.mountsOf != 0 {
		enter = append(enter, fmt.Sprintf("--mount=/proc/%d/ns/mnt", l.mountsOf))
	}
	return append(enter, argv...)
}

// traffic is the bytes that some links have carried, as their servers see it.
type traffic struct{ sent, received int64 }

func trafficOf(links ...link) (total traffic, err error) {
	devices, err := os.ReadFile("/proc/net/dev")
	if err != nil {
		return total, err
	}
	for _, l := range links {
		match := regexp.MustCompile(`\b` + l.name + `: *(\d+)(?: +\d+){7} +(\d+)`).FindSubmatch(devices)
		if match == nil {
			return total, fmt.Errorf("/proc/net/dev has no %s", l.name)
		}
		sent, _ := strconv.ParseInt(string(match[1]), 10, 64) // they are digits
		received, _ := strconv.ParseInt(string(match[2]), 10, 64)
		total = traffic{total.sent + sent, total.received + received}
	}
	return total, nil
}

// carried returns the traffic on some links while work runs.
func carried(links []link, work func() error) (traffic, error) {
	before, err := trafficOf(links...)
	if err == nil {
		err = work()
	}
	if err != nil {
		return traffic{}, err
	}
	after, err := trafficOf(links...)
	return traffic{after.sent - before.sent, after.received - before.received}, err
}
