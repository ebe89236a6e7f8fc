package medium

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"
)

// What durable bytes outlive.
const (
	survivesPowerLoss = "power loss"
	survivesCrash     = "a crash of the daemon only"
)

// host is the directory that holds sys and proc. It tells which devices are
// memory in disguise.
type host string

const thisHost host = "/"

func (h host) read(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(string(h), filepath.Join(path...))) // most devices lack most attributes
	return strings.TrimSpace(string(text))
}

// device returns the path of a "block" or "char" device, beneath its parents.
func (h host) device(class string, number uint64) string {
	return h.resolve(fmt.Sprintf("sys/dev/%s/%d:%d", class, unix.Major(number), unix.Minor(number)))
}

func (h host) resolve(path string) string {
	resolved, _ := filepath.EvalSymlinks(filepath.Join(string(h), path)) // NFS and the like have no device
	return strings.TrimPrefix(resolved, string(h))
}

var (
	ramDisk      = regexp.MustCompile(`/virtual/block/(z?ram|nullb)\d+`)
	nvdimmRegion = regexp.MustCompile(`^(.*/ndbus\d+)/region\d+`)
	memmapAsPmem = regexp.MustCompile(`(^|\s)memmap=\S*!`)
)

// survives turns the reason why a medium is volatile, if there is one, into Info.Survives.
func survives(volatile string) string {
	if volatile == "" {
		return survivesPowerLoss
	}
	return survivesCrash + " (" + volatile + ")"
}

// volatileFile says why a synced file or block device is lost with the power, or "".
func (h host) volatileFile(path string) string {
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	switch {
	case unix.Stat(path, &stat) != nil:
		return ""
	case stat.Mode&unix.S_IFMT == unix.S_IFBLK:
		return h.volatileBlock(h.device("block", stat.Rdev))
	case unix.Statfs(path, &filesystem) == nil && isMemory(filesystem.Type):
		return "the device is a file in memory"
	}
	return h.volatileBlock(h.device("block", stat.Dev))
}

// volatileBlock looks through partitions, loop devices, RAID and the device mapper.
func (h host) volatileBlock(device string) string {
	switch {
	case device == "":
		return ""
	case ramDisk.MatchString(device):
		return "the device is a RAM disk"
	case h.read(device, "partition") != "":
		return h.volatileBlock(filepath.Dir(device))
	}
	if backing := h.read(device, "loop/backing_file"); backing != "" {
		return h.volatileFile(backing)
	}
	members, _ := os.ReadDir(filepath.Join(string(h), device, "slaves")) // a disk has none
	for _, member := range members {
		if why := h.volatileBlock(h.resolve(filepath.Join(device, "slaves", member.Name()))); why != "" {
			return why
		}
	}
	return h.volatileRegion(device)
}

// volatileDAX says why what is stored through a devdax mapping is lost with the power, or "".
func (h host) volatileDAX(device string) string {
	switch parents := nvdimmRegion.FindStringSubmatch(device); {
	case parents == nil: // ordinary memory that the firmware set aside
		return "the device is not an NVDIMM"
	case h.read(parents[1], "provider") == "virtio-pmem":
		return "virtio-pmem reaches the host's disk only by fsync, which devdax lacks"
	}
	return h.volatileRegion(device)
}

// volatileRegion recognises the DRAM that the NVDIMM driver presents as its own.
func (h host) volatileRegion(device string) string {
	switch parents := nvdimmRegion.FindStringSubmatch(device); {
	case parents == nil:
	case h.read(parents[0], "devtype") == "nd_volatile":
		return "the firmware calls this memory volatile"
	// Without the option, it is the firmware that reports an early NVDIMM this way.
	case h.read(parents[1], "provider") == "e820" && memmapAsPmem.MatchString(h.read("proc/cmdline")):
		return "the device is DRAM that memmap= set aside"
	}
	return ""
}
