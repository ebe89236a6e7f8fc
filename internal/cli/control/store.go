package control

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Store returns the addresses at which the server of a store may take commands,
// as if it were a mount. There is one for each user that it can be trusted to
// run as, and the first is this process's own.
func Store(path string) ([]Mount, error) {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return nil, fmt.Errorf("cannot find %s: %w; check the path", path, err)
	}
	device := fmt.Sprintf("store-%d-%d", stat.Dev, stat.Ino)
	var addresses []Mount
	for _, owner := range []uint32{uint32(os.Geteuid()), stat.Uid, 0} {
		if address := (Mount{Dir: path, device: device, owner: owner}); !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	return addresses, nil
}
