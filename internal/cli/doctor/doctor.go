// Package doctor examines a node for what crfs needs or can use.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/cli/preload"
	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/rpc/fabric"
	"github.com/crfs/crfs/internal/rpc/fabric/verbs"
	"github.com/crfs/crfs/internal/rpc/link"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
)

// Verdict is how much a finding matters.
type Verdict string

// The verdicts.
const (
	OK   Verdict = "ok"
	Warn Verdict = "warn" // crfs works, but slower or with less
	Fail Verdict = "fail"
)

// Finding is the result of one check. All but an OK one have a remedy.
type Finding struct {
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	Remedy  string  `json:"remedy,omitempty"`
}

// Node checks the node itself.
func Node() []Finding {
	return []Finding{fuse(), kernel(kernelRelease()), allowOther(), library(), rdma(), memlock(), dax()}
}

func fuse() Finding {
	if err := unix.Access("/dev/fuse", unix.R_OK|unix.W_OK); err != nil {
		return Finding{"fuse", Fail, "/dev/fuse: " + err.Error(), "run 'modprobe fuse' and 'chmod 666 /dev/fuse'; give a container the device"}
	}
	if _, err := exec.LookPath("fusermount3"); err != nil && os.Geteuid() != 0 {
		return Finding{"fuse", Fail, "an ordinary user needs fusermount3, which is not on PATH", "install the fuse3 package"}
	}
	return Finding{"fuse", OK, "this user can mount", ""}
}

func allowOther() Finding {
	config, _ := os.ReadFile("/etc/fuse.conf") // no file allows nothing
	if os.Geteuid() != 0 && !regexp.MustCompile(`(?m)^\s*user_allow_other\b`).Match(config) {
		return Finding{"allow-other", Warn, "this user's mounts cannot be shared with others", "add user_allow_other to /etc/fuse.conf, or mount as root"}
	}
	return Finding{"allow-other", OK, "this user's mounts can be shared with others", ""}
}

func library() Finding {
	path, err := preload.Find()
	if err == nil {
		err = preload.Check(path)
	}
	if err != nil {
		return Finding{"library", Warn, err.Error(), "install the libcrfs.so that was built with this crfs, for 'crfs run' to use"}
	}
	return Finding{"library", OK, path + " loads, and speaks this program's protocol", ""}
}

func rdma() Finding {
	devices, err := verbs.Devices()
	if err != nil {
		return Finding{"rdma", Warn, err.Error(), "correct what is named, or use tcp:// or shm://"}
	}
	var names []string
	finding := Finding{Check: "rdma", Verdict: Warn, Remedy: "load an InfiniBand or RoCE adapter's driver and rdma_ucm, and install ibverbs-providers; or use tcp://"}
	for _, device := range devices {
		switch {
		case device.Unusable != "":
			device.Name += " (" + device.Unusable + ", which crfs cannot use)"
		case device.Software:
			device.Name += " (in software, no faster than TCP)"
		case !device.Windows:
			device.Name += " (without memory windows, so each transfer registers its memory)"
			fallthrough
		default:
			finding.Verdict, finding.Remedy = OK, ""
		}
		names = append(names, device.Name)
	}
	finding.Detail = cmp.Or(strings.Join(names, ", "), "no device")
	return finding
}

func memlock() Finding {
	limit := fabric.LockableBytes()
	switch {
	case limit == math.MaxInt64:
		return Finding{"memlock", OK, "no limit", ""}
	case limit < fabric.MinLockableBytes:
		return Finding{"memlock", Warn, fmt.Sprintf("%v is too little to use RDMA at all", size.Bytes(limit)), fabric.MemlockRemedy}
	case limit < 4*client.DefaultPoolBytes:
		return Finding{"memlock", Warn, fmt.Sprintf("%v is too little to keep RDMA buffers registered", size.Bytes(limit)), fabric.MemlockRemedy}
	}
	return Finding{"memlock", OK, size.Bytes(limit).String(), ""}
}

func dax() Finding {
	devices, _ := filepath.Glob("/dev/dax*.*") // the patterns are valid
	disks, _ := filepath.Glob("/sys/block/pmem*/queue/dax")
	for _, flag := range disks {
		if text, err := os.ReadFile(flag); err == nil && strings.TrimSpace(string(text)) == "1" {
			devices = append(devices, "/dev/"+strings.Split(flag, "/")[3]+" (fsdax)")
		}
	}
	if devices == nil {
		return Finding{"dax", Warn, "no persistent memory, which only a server would use",
			"keep the store on a disk, or run 'ndctl create-namespace --mode devdax' where there are NVDIMMs"}
	}
	return Finding{"dax", OK, strings.Join(devices, ", "), ""}
}

// Server connects to url as a mount would.
func Server(ctx context.Context, url link.URL, key []byte, certificates oncrpc.TLS) Finding {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	c, err := client.Dial(ctx, []string{url.String()}, client.Options{Key: key, TLS: certificates, Timeout: 5 * time.Second, Logger: slog.New(slog.DiscardHandler)})
	var stats client.Stats
	if err == nil {
		stats = c.Stats()
		err = c.Close()
	}
	switch {
	case err != nil:
		return Finding{"server", Fail, err.Error(), "check that crfsd has a --listen for " + url.String() + " and an --allow for this node"}
	case len(stats.Lacks) > 0:
		return Finding{"server", Warn, fmt.Sprintf("%s answers, but lacks %s", url, strings.Join(stats.Lacks, ", ")), "serve the data with crfsd to have these"}
	}
	return Finding{"server", OK, fmt.Sprintf("%s answers, and its data survives %s", url, stats.Survives), ""}
}
