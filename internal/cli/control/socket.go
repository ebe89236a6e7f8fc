package control

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/sys/peercred"
)

func socketPrefix(mount Mount) string { return "@crfs/" + mount.device + "/" }

// listen takes an abstract name made of the mount's device number, the time, and
// a random end that no one can take first. The kernel reuses a device number at
// once, while the process of its last mount may live on; the time tells them apart.
func listen(mount Mount) (*net.UnixListener, error) {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &now); err != nil {
		return nil, err
	}
	return net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("%s%016x/%s", socketPrefix(mount), now.Nano(), rand.Text())})
}

// dialSocket connects to the newest socket that the mount's owner has made for it.
func dialSocket(mount Mount) (io.ReadWriteCloser, error) {
	const looks = 3 // the kernel's list can skip a socket while others close
	for range looks {
		names, err := socketsOf(mount)
		if err != nil {
			return nil, err
		}
		for _, name := range slices.Backward(names) {
			conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: name}) // it never waits
			if err != nil {
				continue
			}
			if who, err := peercred.Of(conn); err == nil && who.UID == mount.owner {
				return conn, nil
			}
			_ = conn.Close() // an impostor
		}
	}
	return nil, noProcess(mount)
}

func socketsOf(mount Mount) ([]string, error) {
	table, err := os.ReadFile("/proc/net/unix")
	prefix := socketPrefix(mount)
	names := slices.DeleteFunc(strings.Fields(string(table)), func(field string) bool { return !strings.HasPrefix(field, prefix) })
	slices.Sort(names)
	return names, err
}

// inUserNamespace reports whether this process may number users otherwise than the host.
func inUserNamespace() bool {
	ranges, err := os.ReadFile("/proc/self/uid_map")
	if errors.Is(err, os.ErrNotExist) {
		return false // the kernel has no such namespaces
	}
	return !slices.Equal(strings.Fields(string(ranges)), []string{"0", "0", "4294967295"})
}
