// Package pmem moves bytes out of the processor's caches and into persistent
// memory.
//
// Every function ends with its own SFENCE, in the same assembly routine as its
// stores. The Go scheduler never moves a goroutine in the middle of one, and the
// kernel drains a processor's stores when it moves a thread.
package pmem

import (
	"os"
	"path/filepath"
	"strings"
)

// LineBytes is the size of a cache line.
const LineBytes = 64

// CachesPersist reports whether the platform flushes the caches by itself when
// the power fails (eADR), for all its persistent memory.
func CachesPersist() bool { return cachesPersist("/sys/bus/nd/devices") }

func cachesPersist(devices string) bool {
	regions, _ := filepath.Glob(filepath.Join(devices, "region*")) // the pattern is valid
	for _, region := range regions {
		domain, err := os.ReadFile(filepath.Join(region, "persistence_domain"))
		if err != nil || strings.TrimSpace(string(domain)) != "cpu_cache" {
			return false
		}
	}
	return len(regions) > 0
}
