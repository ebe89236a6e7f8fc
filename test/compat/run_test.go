//go:build compat

package compat

import (
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestRunOnAReleasedMount(t *testing.T) {
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		program, run := rig.Compile(t, "scenarios.c"), rig.UnderRun(t, "-O2", "-DEXAMINE_AT=1")
		for _, scenario := range []string{"every-call", "dup2", "mappings", "appends", "streams"} {
			mount := release.Mount(t, "--dir", testenv.TmpfsDir(t))
			run.Dir = mount.Dir
			expectEqual(t, scenario, run.Run(t, program, scenario), rig.Result{})
			stats := today.Must(t, "crfs", "stats", "--json", "--interval=1ms", mount.Dir)
			hasRings := strings.Contains(release.Must(t, "crfs", "stats", "--json", "--interval=1ms", mount.Dir), "intercepted_bytes_total")
			if !hasRings && (!strings.Contains(stats, `"intercepted_bytes_total": 0,`) || strings.Contains(stats, `"write_requests_total": 0,`)) {
				t.Errorf("%s did not go through FUSE:\n%s", scenario, stats)
			}
			mount.Unmount()
		}
	})
}
