package e2e

import (
	"regexp"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// pageHosts makes the hosts of docs/cluster.md, on a switch that leads nowhere
// else. They share /etc, so the key is already copied. "crfsd serve" replaces
// the host's server, and goes to the background once that is ready.
const pageHosts = `
	ip link add switch up type bridge
	rm -rf /etc/crfs; mkdir /etc/crfs ckpt
	number=0
	for name in ckpt1 data1 data2 node1; do
		number=$((number + 1))
		mkdir $name
		ip netns add $name
		ip link add $name up master switch type veth peer name eth0 netns $name
		printf 'link set lo up\naddr add 10.0.0.%d/24 dev eth0\nlink set eth0 up\n' $number | ip -netns $name -batch -
		echo "10.0.0.$number $name" >>/etc/hosts
	done
	on_host() { nsenter --net=/run/netns/$host unshare --uts sh -c 'hostname "$0"; exec "$@"' $host "$@"; }
	crfs() { on_host "$CRFS" "$@"; }
	crfsd() {
		[ $1 = serve ] || { on_host "$CRFSD" "$@"; return; }
		if [ -e $host/pid ]; then
			kill $(cat $host/pid)
			while kill -0 $(cat $host/pid); do sleep 0.05; done
		fi
		rm -f $host/log
		on_host sh -c 'echo $$ >"$0"; exec "$@"' $host/pid "$CRFSD" "$@" 2>$host/log &
		until grep -s msg=serving $host/log; do sleep 0.05; kill -0 $! || { cat $host/log >&2; exit 1; }; done
		[ $host = ckpt1 ] || until grep "is up.*$host" ckpt1/log; do sleep 0.05; done
	}
`

func TestTheClusterPageWorksAsWritten(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "ip", "iproute2")
	rig.MountPoint(t) // for its check of FUSE
	page := readPage(t, "cluster.md")
	// Only the stores' sizes and the two paths outside /etc differ from the page.
	script := regexp.MustCompile(`(?m)^# On (\w+).*`).ReplaceAllString(page.script(), "host=$1")
	script = strings.NewReplacer(" /nvme/", " $host/", " /ckpt", " ckpt", "=/ckpt", "=ckpt", "--size 3T", "--size 128M").Replace(script)
	output := sandboxed(t, pageHosts+script+"host=node1; crfs umount ckpt", "CRFS="+rig.Binary(t, "crfs"), "CRFSD="+rig.Binary(t, "crfsd"))

	figures := regexp.MustCompile(`[\d.]+ ([KMGT]i)?B|/nvme/|^store +\w+/`)
	objects := regexp.MustCompile(`^(\d+) +\d+ `)
	page.expectOutput(t, output, func(line string) string {
		line = objects.ReplaceAllString(figures.ReplaceAllString(line, ""), "$1 ")
		return strings.Join(strings.Fields(strings.TrimPrefix(line, "store")), " ")
	})
}
