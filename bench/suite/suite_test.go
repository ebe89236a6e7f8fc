package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/bench"
	"github.com/crfs/crfs/fusefs"
	"github.com/crfs/crfs/internal/testenv"
)

func TestAFailingStageLosesNoOther(t *testing.T) {
	out, cleaned, broken := testenv.Dir(t), false, errors.New("broken")
	measures := func(name string) stage {
		return stage{name, func(s *suite) error { s.record(bareTmpfs, name+" figure", "ms", 1); return nil }}
	}
	fails := stage{"second", func(s *suite) error {
		s.cleanups = append(s.cleanups, func() error { cleaned = true; return nil })
		return broken
	}}
	if err := new(suite).runStages([]stage{measures("first"), fails, measures("third")}, out); !errors.Is(err, broken) || !cleaned {
		t.Errorf("got %v, and cleaned up: %v", err, cleaned)
	}
	text, err := os.ReadFile(filepath.Join(out, "results.txt"))
	for _, want := range []string{"first figure", "second FAILED", "third figure"} {
		if !strings.Contains(string(text), want) {
			t.Errorf("no %q in %q, %v", want, text, err)
		}
	}
}

func TestTheBetterPeerHasTheHigherRateOrTheShorterTime(t *testing.T) {
	s := &suite{peers: []bench.Target{{Name: "low"}, {Name: "high"}}}
	for _, workload := range []string{"read", lsInside} {
		s.record("low", workload, "", 1)
		s.record(crfsTCP, workload, "", 2)
		s.record("high", workload, "", 4)
	}
	if goals := s.goals(); len(goals) != 2 || goals[0].Ratio != 0.5 || goals[1].Ratio != 2 || goals[0].Met || goals[1].Met {
		t.Errorf("%+v", goals)
	}
}

func TestARunThatTheLibraryMissedFails(t *testing.T) {
	before := fusefs.Stats{InterceptedBytes: 1 << 30}
	for name, c := range map[string]struct {
		intercepted, requests uint64
		stream, passes        bool
	}{
		"intercepted":              {intercepted: 1 << 30, requests: 256, passes: true},
		"missed":                   {requests: 1},
		"a stream's larger buffer": {requests: 2, stream: true, passes: true},
		"a stream's own buffer":    {requests: 128, stream: true},
	} {
		after := fusefs.Stats{InterceptedBytes: before.InterceptedBytes + c.intercepted, RequestedBytes: 1 << 20, Writes: c.requests}
		if _, err := interceptedShare(before, after, c.stream); (err == nil) != c.passes {
			t.Errorf("%s: %v", name, err)
		}
	}
}
