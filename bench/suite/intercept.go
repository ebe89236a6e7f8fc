package main

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/crfs/crfs/bench"
	"github.com/crfs/crfs/fusefs"
	"github.com/crfs/crfs/internal/cli/mounter"
)

const (
	// A file's first writes go through FUSE, before the library looks at it.
	leastInterceptedShare = 0.5
	// The library cannot intercept a stdio stream, and enlarges its buffer instead.
	leastStreamRequestBytes = 128 << 10
)

// way is a target, and how a program is run on it.
type way struct {
	bench.Target
	preloaded bool // under "crfs run"
	counted   bool // the target is a crfs mount, whose counters show what the library did
}

// bothWays returns a target under "crfs run", by another name, and without it.
func bothWays(target bench.Target, preloadedName string) []way {
	under := way{Target: target, preloaded: true, counted: target.Name != bareTmpfs}
	under.Name = preloadedName
	return []way{under, {Target: target}}
}

func (s *suite) commandLine(w way, argv ...string) []string {
	if w.preloaded {
		return append([]string{s.program("crfs"), "run"}, argv...)
	}
	return argv
}

// checkLibrary requires that a program has the library just when it should. No
// counter could show that on tmpfs.
func (s *suite) checkLibrary(w way) error {
	maps, err := s.output("", s.commandLine(w, "cat", "/proc/self/maps")...)
	if loaded := strings.Contains(maps, "/libcrfs.so"); err == nil && loaded != w.preloaded {
		return fmt.Errorf("libcrfs.so is loaded: %v, want %v", loaded, w.preloaded)
	}
	return err
}

func (s *suite) fuseStats(dir string) (fusefs.Stats, error) {
	text, err := s.output("", s.program("crfs"), "stats", "--json", "--interval=1ms", dir)
	var stats mounter.Stats
	if err == nil {
		err = json.Unmarshal([]byte(text), &stats)
	}
	return stats.FUSE, err
}

// checked runs write, and fails unless the library took the part that it should.
func (s *suite) checked(w way, stream bool, write func() (bench.Result, error)) ([]bench.Result, error) {
	if err := s.checkLibrary(w); err != nil {
		return nil, err
	}
	if !w.counted {
		result, err := write()
		return []bench.Result{result}, err
	}
	before, err := s.fuseStats(w.Dir)
	if err != nil {
		return nil, err
	}
	result, err := write()
	if err != nil {
		return nil, err
	}
	after, err := s.fuseStats(w.Dir)
	if err != nil {
		return nil, err
	}
	share, err := interceptedShare(before, after, stream)
	return []bench.Result{result, {Workload: "intercepted", Value: 100 * share, Unit: "%"}}, err
}

func interceptedShare(before, after fusefs.Stats, stream bool) (float64, error) {
	intercepted, requested := after.InterceptedBytes-before.InterceptedBytes, after.RequestedBytes-before.RequestedBytes
	share := float64(intercepted) / float64(max(intercepted+requested, 1))
	requestBytes := requested / max(after.Writes-before.Writes, 1)
	if share >= leastInterceptedShare || stream && requestBytes >= leastStreamRequestBytes {
		return share, nil
	}
	return share, fmt.Errorf("the library took %.0f%% of the bytes, and left FUSE requests of %d bytes", 100*share, requestBytes)
}
