package failover

import (
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/store/mirror"
)

// FuzzName covers the one part of etcd's record that encoding/json does not parse.
func FuzzName(f *testing.F) {
	f.Add(nameOf(mirror.ID{1, 0xab}))
	f.Fuzz(func(t *testing.T, name string) {
		if node, err := parseName(name); err == nil && !node.IsZero() && !strings.EqualFold(nameOf(node), name) {
			t.Errorf("%q was taken for %s", name, node)
		}
	})
}
