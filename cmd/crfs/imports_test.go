package main

import (
	"os/exec"
	"strings"
	"testing"
)

// Only a mirrored pair needs etcd, and its client adds megabytes to every node's
// crfs. The linter sees only direct imports, so it cannot hold this.
func TestCrfsLinksNeitherEtcdNorGRPC(t *testing.T) {
	listed, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	if err != nil {
		t.Fatal(err)
	}
	for path := range strings.FieldsSeq(string(listed)) {
		if strings.HasPrefix(path, "go.etcd.io/") || strings.HasPrefix(path, "google.golang.org/grpc") {
			t.Errorf("crfs links %s", path)
		}
	}
}
