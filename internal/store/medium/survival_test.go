package medium

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
)

// The tree stands in for sysfs, laid out as the kernel's drivers do it.
func TestMemoryInDisguiseIsRecognised(t *testing.T) {
	const (
		nfit   = "/sys/devices/LNXSYSTM:00/LNXSYBUS:00/ACPI0012:00/ndbus0"
		e820   = "/sys/devices/platform/e820_pmem/ndbus1"
		virtio = "/sys/devices/pci0000:00/0000:00:04.0/virtio1/ndbus2"
		block  = "/sys/devices/virtual/block"
	)
	h := host(t.TempDir())
	write := func(path, text string) {
		check(t, errors.Join(os.MkdirAll(filepath.Dir(string(h)+path), 0o755), os.WriteFile(string(h)+path, []byte(text+"\n"), 0o644)))
	}
	for path, text := range map[string]string{
		"/proc/cmdline": "quiet memmap=4G!12G", nfit + "/provider": "ACPI.NFIT", e820 + "/provider": "e820", virtio + "/provider": "virtio-pmem",
		nfit + "/region0/devtype": "nd_pmem", nfit + "/region3/devtype": "nd_volatile",
		block + "/zram0/size": "8", block + "/md0/md0p1/partition": "1", block + "/loop0/loop/backing_file": testenv.TmpfsDir(t),
	} {
		write(path, text)
	}
	check(t, errors.Join(os.Mkdir(string(h)+block+"/md0/slaves", 0o755), os.Symlink("../../zram0", string(h)+block+"/md0/slaves/zram0")))
	expect := func(device, got, want string) {
		t.Helper()
		if !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%s is volatile because %q, want %q", device, got, want)
		}
	}
	for device, want := range map[string]string{
		nfit + "/region0/dax0.0/dax0.0": "", nfit + "/region3/dax3.0/dax3.0": "volatile", e820 + "/region1/dax1.0/dax1.0": "memmap=",
		virtio + "/region2/dax2.0/dax2.0": "virtio-pmem", "/sys/devices/platform/hmem.0/dax4.0": "not an NVDIMM",
	} {
		expect(device, h.volatileDAX(device), want)
	}
	const emulated = e820 + "/region1/namespace1.0/block/pmem1"
	for device, want := range map[string]string{
		nfit + "/region0/pfn0.1/block/pmem0": "", emulated: "memmap=", virtio + "/region2/namespace2.0/block/pmem2": "",
		block + "/ram0": "RAM disk", block + "/md0/md0p1": "RAM disk", block + "/loop0": "in memory", block + "/dm-0": "",
	} {
		expect(device, h.volatileBlock(device), want)
	}
	write("/proc/cmdline", "quiet memmap=64K$0x18690000")
	expect("an early NVDIMM", h.volatileBlock(emulated), "")
}

func TestASparseFileIsUnreserved(t *testing.T) {
	path := filepath.Join(testenv.Dir(t), "store")
	check(t, errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, testBytes)))
	if info := open(t, path, Options{}).Info(); !info.Unreserved {
		t.Errorf("got %+v", info)
	}
}

// A filter on one thread stands in for Lustre without -o flock, which answers ENOSYS.
func TestAFilesystemWithoutLocksIsRefused(t *testing.T) {
	runtime.LockOSThread() // for good, so the thread ends with the test
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_FLOCK, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	check(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program))); errno != 0 {
		t.Fatal(errno)
	}
	dir := testenv.Dir(t)
	_, err := Open(dir+"/store", Options{SizeBytes: testBytes})
	if left, _ := os.ReadDir(dir); err == nil || !strings.Contains(err.Error(), "-o flock") || len(left) != 0 {
		t.Errorf("got %v, and %v is left", err, left)
	}
}
