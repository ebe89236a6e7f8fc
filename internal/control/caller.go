package control

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/crfs/crfs/internal/vfs"
)

// Caller is who made a call, and from where.
type Caller struct {
	vfs.Cred
	// Entry is the directory through which the call came, or nil if it came by
	// socket. It may be all of the filesystem that the caller can see.
	Entry *vfs.Handle

	writable bool // Entry is on a mount that allows changes
}

// Origin is what the kernel says of a request on a mount. It numbers users and
// processes as the mount's process does.
type Origin struct {
	UID, GID, PID uint32
	Entry         vfs.Handle
}

// cred adds the groups, which FUSE leaves out. A process that cannot be seen
// has none: no kernel check stands behind a command, so they must not be guessed.
func (o Origin) cred() vfs.Cred {
	who := vfs.Cred{UID: o.UID, GID: o.GID}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", o.PID))
	const fsuid = 3
	if uids := idsIn(string(status), "Uid"); err == nil && len(uids) > fsuid && uids[fsuid] == o.UID {
		who.Groups = idsIn(string(status), "Groups")
	}
	return who
}

func idsIn(status, key string) (ids []uint32) {
	_, rest, _ := strings.Cut(status, "\n"+key+":")
	line, _, _ := strings.Cut(rest, "\n")
	for field := range strings.FieldsSeq(line) {
		if id, err := strconv.ParseUint(field, 10, 32); err == nil {
			ids = append(ids, uint32(id))
		}
	}
	return ids
}
