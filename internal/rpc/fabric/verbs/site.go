package verbs

import (
	"cmp"
	"fmt"
	"os"
	"strconv"

	"github.com/crfs/crfs/internal/rpc/fabric"
)

// settings suit crfs to a site's adapters and switches. They come from the
// environment, so that they reach every connection of every program alike.
type settings struct {
	typeOfService            int // negative for the kernel's default
	windows, relaxedOrdering bool
}

func readSettings() (s settings, err error) {
	s.typeOfService = -1
	if text := os.Getenv("CRFS_RDMA_TOS"); text != "" {
		value, parseErr := strconv.ParseUint(text, 10, 8)
		if s.typeOfService = int(value); parseErr != nil {
			return s, fmt.Errorf("%w: CRFS_RDMA_TOS is %q; give a number from 0 to 255", fabric.ErrUnavailable, text)
		}
	}
	var orderingErr error
	s.windows, err = readSwitch("CRFS_RDMA_WINDOWS")
	s.relaxedOrdering, orderingErr = readSwitch("CRFS_RDMA_RELAXED_ORDERING")
	return s, cmp.Or(err, orderingErr)
}

func readSwitch(variable string) (on bool, err error) {
	text := os.Getenv(variable)
	if text != "" && text != "on" && text != "off" {
		return false, fmt.Errorf("%w: %s is %q; give on or off", fabric.ErrUnavailable, variable, text)
	}
	return text != "off", nil
}
