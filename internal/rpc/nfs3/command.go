package nfs3

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
)

// Target is where a stock client finds an export.
type Target struct {
	RDMA bool
	Host string // a name or an address, without brackets
	Port int
	// MOUNT is always reached over TCP. An empty MountHost means Host.
	MountHost string
	MountPort int
	Export    string // its name; empty for the default one
}

// MountCommand returns the shell command that makes Linux mount the target on
// dir. Its options spare the client rpcbind and statd, so locks hold only
// within one node.
func (t Target) MountCommand(dir string) string {
	proto, host, mountProto := "tcp", t.Host, "tcp"
	if t.RDMA {
		proto = "rdma"
	}
	if isIPv6(t.Host) {
		proto, host, mountProto = proto+"6", "["+t.Host+"]", "tcp6"
	}
	mountHost := ""
	if t.MountHost != "" && t.MountHost != t.Host {
		mountHost, mountProto = ",mounthost="+t.MountHost, "tcp"
		if isIPv6(t.MountHost) {
			mountProto = "tcp6"
		}
	}
	options := fmt.Sprintf("vers=3,proto=%s,port=%d,mountproto=%s%s,mountport=%d,mountvers=3,nolock,noacl",
		proto, t.Port, mountProto, mountHost, t.MountPort)
	return fmt.Sprintf("mount -t nfs -o %s %s %s", ShellWord(options), ShellWord(host+":/"+t.Export), ShellWord(dir))
}

func isIPv6(host string) bool {
	addr, err := netip.ParseAddr(host)
	return err == nil && addr.Is6()
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// ShellWord quotes a word for a shell, if it needs that.
func ShellWord(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
