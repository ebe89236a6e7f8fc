//go:build guest

package medium

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// exerciseDevice leaves the device as it was, for the tests that follow.
func exerciseDevice(t *testing.T, path string) Info {
	saved, d := make([]byte, testBytes), open(t, path, Options{})
	check(t, errors.Join(d.ReadAt(saved, 0), d.Close()))
	info := exercise(t, path)
	d = open(t, path, Options{})
	check(t, errors.Join(d.WriteAt(saved, 0), d.Fence(), d.Close()))
	return info
}

func TestGuestDevDAX(t *testing.T) {
	info := exerciseDevice(t, "/dev/dax0.0")
	if info.Kind != DevDAX || info.Survives != survivesPowerLoss || !info.Persistent || !info.Registrable || info.SizeBytes < 1<<30 {
		t.Errorf("got %+v", info)
	}
	_, err := Open("/dev/dax9.9", Options{SizeBytes: testBytes})
	if _, statErr := os.Stat("/dev/dax9.9"); err == nil || !strings.Contains(err.Error(), "no device") || statErr == nil {
		t.Errorf("a mistyped device gave %v", err)
	}
	if _, err := Open("/dev/null", Options{}); err == nil || !strings.Contains(err.Error(), "cannot hold a store") {
		t.Errorf("another character device gave %v", err)
	}
}

func TestGuestBlockDevice(t *testing.T) {
	info := exerciseDevice(t, "/dev/pmem1")
	if info.Kind != Block || info.Survives != survivesPowerLoss || info.Align != sectorBytes || info.SizeBytes < 1<<30 {
		t.Errorf("got %+v", info)
	}
}

func TestGuestFSDAX(t *testing.T) {
	dir := testenv.Dir(t)
	rig.Must(t, "mkfs.ext4", "-q", "-F", "-b", "4096", "-E", "nodiscard", "/dev/pmem1", "64M")
	for option, want := range map[string]Kind{"dax=always": FSDAX, "dax=never": File} {
		rig.Must(t, "mount", "-o", option, "/dev/pmem1", dir)
		info := exercise(t, filepath.Join(dir, option))
		if info.Kind != want || info.Survives != survivesPowerLoss || info.Persistent != (want == FSDAX) || info.Registrable {
			t.Errorf("with %s: %+v", option, info)
		}
		if _, err := Open("/dev/pmem1", Options{}); !errors.Is(err, ErrInUse) {
			t.Errorf("a mounted device gave %v", err)
		}
		rig.Must(t, "umount", dir)
	}
}

func TestGuestRAMDisksDoNotSurvivePowerLoss(t *testing.T) {
	dir := testenv.Dir(t)
	rig.Must(t, "sh", "-ec", `modprobe brd rd_nr=1 rd_size=16384; modprobe zram; echo 16M >/sys/block/zram0/disksize
		mkfs.ext4 -q /dev/ram0; mount /dev/ram0 "$0"`, dir)
	defer rig.Must(t, "sh", "-ec", `umount "$0"; modprobe -r brd`, dir) // another test needs a blank one
	for _, path := range []string{"/dev/zram0", dir + "/store"} {
		d := open(t, path, Options{SizeBytes: testBytes})
		if got := d.Info().Survives; got != survivesCrash+" (the device is a RAM disk)" {
			t.Errorf("%s survives %s", path, got)
		}
		check(t, d.Close())
	}
}

// udev takes a shared flock to probe a device, and gives up if it cannot.
func TestGuestABlockDeviceIsSharedWithUdev(t *testing.T) {
	const path = "/dev/pmem1"
	udev, err := os.Open(path)
	check(t, err)
	defer func() { check(t, udev.Close()) }()
	check(t, unix.Flock(int(udev.Fd()), unix.LOCK_SH|unix.LOCK_NB))
	d := open(t, path, Options{})
	check(t, errors.Join(unix.Flock(int(udev.Fd()), unix.LOCK_UN), unix.Flock(int(udev.Fd()), unix.LOCK_SH|unix.LOCK_NB), d.Close()))

	d = open(t, path, Options{ReadOnly: true})
	if _, err := Open(path, Options{}); !errors.Is(err, ErrInUse) {
		t.Errorf("a writer beside a reader gave %v", err)
	}
	check(t, errors.Join(d.Close(), unix.Flock(int(udev.Fd()), unix.LOCK_EX|unix.LOCK_NB)))
	if _, err := Open(path, Options{ReadOnly: true}); !errors.Is(err, ErrInUse) {
		t.Errorf("a reader beside a writer of the first release gave %v", err)
	}
}

func TestGuestAStoreIsRewrittenOnAFullBtrfs(t *testing.T) {
	const storeBytes = 8 << 20
	dir := testenv.Dir(t)
	rig.Must(t, "sh", "-ec", `modprobe -a btrfs loop; truncate -s 32M "$0/image"; mkfs.btrfs -q --mixed "$0/image"; mount -o loop "$0/image" "$0"`, dir)
	defer rig.Must(t, "umount", dir)
	check(t, os.WriteFile(dir+"/copied", make([]byte, sectorBytes), 0o600))
	copied, d := open(t, dir+"/copied", Options{}), open(t, dir+"/store", Options{SizeBytes: storeBytes})
	defer func() { check(t, errors.Join(copied.Close(), d.Close())) }()
	if !copied.Info().Unreserved || d.Info().Unreserved {
		t.Errorf("a file that is copied on write gave %+v, and a new store %+v", copied.Info(), d.Info())
	}
	data := testenv.Bytes(1, storeBytes)
	check(t, errors.Join(d.WriteAt(data, 0), d.Fence()))
	if err := os.WriteFile(dir+"/filler", make([]byte, 32<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("filling the filesystem gave %v", err)
	}
	check(t, errors.Join(d.WriteAt(data, 0), d.Fence()))
}
