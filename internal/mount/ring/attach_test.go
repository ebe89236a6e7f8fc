package ring

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func memfd(t *testing.T, size int64, seals int) int32 {
	fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(fd) }) // nothing is kept
	err = unix.Ftruncate(fd, size)
	if _, sealErr := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); errors.Join(err, sealErr) != nil {
		t.Fatal(err, sealErr)
	}
	return int32(fd)
}

func TestAttachTakesOnlyTheCallersSealedMemory(t *testing.T) {
	pid, uid, good := uint32(os.Getpid()), uint32(os.Geteuid()), memfd(t, sizeBytes, unix.F_SEAL_SHRINK)
	file, err := os.Create(t.TempDir() + "/file")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }() // it is empty
	for name, c := range map[string]struct {
		uid  uint32
		fd   int32
		want error
	}{
		"can shrink":     {uid, memfd(t, sizeBytes, 0), syscall.EBADF},
		"too short":      {uid, memfd(t, sizeBytes-1, unix.F_SEAL_SHRINK), syscall.EBADF},
		"read-only":      {uid, memfd(t, sizeBytes, unix.F_SEAL_SHRINK|unix.F_SEAL_WRITE), syscall.EPERM},
		"another user's": {uid + 1, good, syscall.EBADF},
		"a file":         {uid, int32(file.Fd()), syscall.EBADF},
		"not open":       {uid, 1 << 30, syscall.ENOENT},
	} {
		if _, err := Attach(pid, c.uid, c.fd); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
	r, err := Attach(pid, uid, good)
	if err != nil {
		t.Fatal(err)
	}
	if _, accepted := produce(r, 0, 0, nil); accepted || r.word(tokenAt).Load() != r.Token {
		t.Error("a new ring must be revoked, and show its token")
	}
	if err := r.Close(); err != nil {
		t.Error(err)
	}
}
