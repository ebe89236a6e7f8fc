package vfs

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// ProcessCred returns who this process is. With an error it lacks the groups.
func ProcessCred() (Cred, error) {
	who := Cred{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
	groups, err := os.Getgroups()
	if err != nil {
		return who, fmt.Errorf("find this process's groups: %w", err)
	}
	for _, gid := range groups {
		who.Groups = append(who.Groups, uint32(gid))
	}
	return who, nil
}

// ProcessUmask reads the mask from /proc, as umask(2) cannot without changing it.
func ProcessUmask() (uint32, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "\nUmask:\t")
	digits, _, _ := strings.Cut(rest, "\n")
	mask, err := strconv.ParseUint(digits, 8, 9)
	if err != nil {
		return 0, fmt.Errorf("read the umask from /proc/self/status: %w", err)
	}
	return uint32(mask), nil
}

// Origin is what the kernel says of a request on a mount. It numbers users as
// the mount's process does.
type Origin struct {
	UID   uint32
	Entry Handle
	Cred  func() Cred // costly, and good only while the request lasts
}
