package fabric

import (
	"fmt"
	"math"
	"sync"

	"golang.org/x/sys/unix"
)

// MemlockRemedy says how to let a process pin more memory.
const MemlockRemedy = "raise the locked-memory limit with 'ulimit -l unlimited', " +
	"a memlock line in /etc/security/limits.conf, or LimitMEMLOCK=infinity in the systemd unit"

// LockableBytes returns how much memory this process may pin, which is
// math.MaxInt64 if there is no limit.
func LockableBytes() int64 {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || mayLockAnything() {
		return math.MaxInt64
	}
	return int64(min(limit.Cur, math.MaxInt64))
}

// MinLockableBytes is room for a connection's messages and a whole chunk.
const MinLockableBytes = 8 << 20

// CheckLockable refuses a connection that could be set up, but would then fail
// every large transfer. Its client can still try another URL.
func CheckLockable() error {
	if limit := LockableBytes(); limit < MinLockableBytes {
		return fmt.Errorf("%w: it needs %d KiB of locked memory, and has %d; %s", ErrUnavailable, MinLockableBytes>>10, limit>>10, MemlockRemedy)
	}
	return nil
}

// inFirstUserNamespace tells whether this process's capabilities count towards
// the limit. Those of a container's root do not.
var inFirstUserNamespace = sync.OnceValue(func() bool {
	const firstInode = 0xEFFFFFFD // PROC_USER_INIT_INO
	var stat unix.Stat_t
	return unix.Stat("/proc/self/ns/user", &stat) != nil || stat.Ino == firstInode
})

func mayLockAnything() bool {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	return inFirstUserNamespace() && unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}
