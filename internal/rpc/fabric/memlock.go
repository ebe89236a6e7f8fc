package fabric

import (
	"math"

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

func mayLockAnything() bool {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	return unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}
