package daemon

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/store/medium"
	"github.com/crfs/crfs/persist"
)

const (
	minMemory = 128 << 20
	// otherMemory is for all but buffers and metadata: connections, sessions, and the program itself.
	otherMemory = 64 << 20
	// usualMetadata is about ten million files, which even a small store may have.
	usualMetadata, minMetadata = 4 << 30, 16 << 20
	usualBuffers, minBuffers   = 128 << 20, 8 << 20
)

// memoryFor returns what a server needs. The garbage collector gets half as much as the metadata.
func memoryFor(buffers, metadata size.Bytes) size.Bytes {
	return buffers + otherMemory + metadata + metadata/2
}

// share gives the buffers and the metadata their parts of Memory, unless they are set.
func (l Limits) share() Limits {
	l.Buffers = cmp.Or(l.Buffers, min(max(l.Memory/8, minBuffers), usualBuffers))
	l.Metadata = cmp.Or(l.Metadata, max(minMetadata, (l.Memory-memoryFor(l.Buffers, 0))/3*2))
	return l
}

func (l Limits) checkMemory() error {
	shared := l.share()
	switch needed := memoryFor(shared.Buffers, shared.Metadata); {
	case l.Memory == 0:
	case l.Memory < minMemory:
		return fmt.Errorf("a server needs a --memory of at least %v", size.Bytes(minMemory))
	case needed > l.Memory || needed < 0:
		return fmt.Errorf("%v of buffers and %v of metadata do not fit a --memory of %v; raise it, or leave them out", shared.Buffers, shared.Metadata, l.Memory)
	}
	return nil
}

// settledLimits fills in the limits on memory, for a store on a host.
func (c Config) settledLimits(store medium.Info, hostBytes int64) Limits {
	l := c.Limits
	if l.Memory != 0 {
		return l.share()
	}
	if store.Kind == medium.Tmpfs {
		hostBytes -= store.SizeBytes
	}
	l.Memory = max(size.Bytes(hostBytes/4*3), 2*minMemory)
	if c.ClusterKeyFile == "" || c.isDataServer() { // a name server's capacity is yet to join it
		// This covers data that is never folded too, in runs of full length.
		metadata := max(usualMetadata, 16*size.Bytes(persist.MetadataFor(store.SizeBytes)))
		l.Memory = min(l.Memory, memoryFor(cmp.Or(l.Buffers, usualBuffers), metadata))
	}
	l = l.share()
	l.Memory = max(l.Memory, memoryFor(l.Buffers, l.Metadata))
	return l
}

// hostMemory returns what this host has, or this process's cgroup if that is less.
func hostMemory() (int64, error) {
	hostBytes, err := memlimit.FromSystem()
	if err != nil {
		return 0, fmt.Errorf("measure this host's memory: %w", err)
	}
	if groupBytes, err := memlimit.FromCgroup(); err == nil { // or no cgroup limits it
		hostBytes = min(hostBytes, groupBytes)
	}
	return int64(hostBytes), nil
}

// expectedMedium tells the size of the store, and whether it is in memory, without opening it.
func (c Config) expectedMedium() medium.Info {
	info := medium.Info{SizeBytes: int64(c.Size)}
	if file, err := os.OpenFile(c.Store, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
		if end, _ := file.Seek(0, io.SeekEnd); end > 0 { // devdax does not say
			info.SizeBytes = end
		}
		_ = file.Close() // nothing was written
	}
	var fs unix.Statfs_t
	stat, err := os.Stat(c.Store)
	if (err != nil || stat.Mode().IsRegular()) && unix.Statfs(filepath.Dir(c.Store), &fs) == nil && fs.Type == unix.TMPFS_MAGIC {
		info.Kind = medium.Tmpfs
	}
	return info
}

// limitHeap has the garbage collector keep to settled limits.
func limitHeap(l Limits) {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(l.Memory - l.Buffers - otherMemory/2)) // neither buffers nor code are in the heap
	}
}

func (d *Daemon) logMemory(l Limits) {
	if hostBytes, err := hostMemory(); err == nil && l.Memory > size.Bytes(hostBytes) {
		d.log.Warn("the server may use more memory than its host or cgroup has", "memory", l.Memory.String(), "has", size.Bytes(hostBytes).String())
	}
	d.log.Info("limited memory", "memory", l.Memory.String(), "buffers", l.Buffers.String(), "metadata", l.Metadata.String())
}
