package daemon

import (
	"fmt"
	"testing"

	"github.com/crfs/crfs/internal/store/medium"
)

func TestMemoryFollowsFromTheStoreAndTheHost(t *testing.T) {
	const gib = 1 << 30
	disk := func(sizeBytes int64) medium.Info { return medium.Info{Kind: medium.File, SizeBytes: sizeBytes} }
	for name, c := range map[string]struct {
		config    Config
		store     medium.Info
		hostBytes int64
		want      string // memory, buffers and metadata
	}{
		"a small store":      {Config{}, disk(gib), 256 * gib, "6.2 GiB 128 MiB 4 GiB"},
		"a large store":      {Config{}, disk(32 << 40), 256 * gib, "48.2 GiB 128 MiB 32 GiB"},
		"a small host":       {Config{}, disk(32 << 40), 4 * gib, "3 GiB 128 MiB 1.9 GiB"},
		"a store in memory":  {Config{}, medium.Info{Kind: medium.Tmpfs, SizeBytes: 12 * gib}, 16 * gib, "3 GiB 128 MiB 1.9 GiB"},
		"a name server":      {Config{ClusterKeyFile: "key"}, disk(gib), 256 * gib, "192 GiB 128 MiB 127.9 GiB"},
		"the one setting":    {Config{Limits: Limits{Memory: 256 << 20}}, disk(gib), 256 * gib, "256 MiB 32 MiB 106.7 MiB"},
		"the older settings": {Config{Limits: Limits{Buffers: gib, Metadata: 8 * gib}}, disk(gib), 4 * gib, "13.1 GiB 1 GiB 8 GiB"},
	} {
		l := c.config.settledLimits(c.store, c.hostBytes)
		if got := fmt.Sprintf("%v %v %v", l.Memory, l.Buffers, l.Metadata); got != c.want || l.checkMemory() != nil {
			t.Errorf("%s: got %s, want %s (%v)", name, got, c.want, l.checkMemory())
		}
	}
	for _, l := range []Limits{{Memory: 1 << 20}, {Memory: gib, Buffers: gib}, {Memory: gib, Metadata: gib}} {
		if l.checkMemory() == nil {
			t.Errorf("%+v was accepted", l)
		}
	}
}
