package portmap

import (
	"net/netip"
	"testing"
)

func FuzzUniversalAddress(f *testing.F) {
	f.Add("127.0.0.1.8.1")
	f.Add("::1.255.255")
	f.Fuzz(func(t *testing.T, address string) {
		port := portOf(address)
		if again := portOf(universal(netip.AddrPortFrom(netip.IPv6Loopback(), uint16(port)))); again != port {
			t.Errorf("%q gave the port %d, which comes back as %d", address, port, again)
		}
	})
}
