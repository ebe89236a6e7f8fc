package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/crfs/crfs/bench"
	"github.com/crfs/crfs/internal/cli/cmdline"
)

// stage holds the targets that are compared, so that they can take turns.
type stage struct {
	name string
	run  func(*suite) error
}

var stages = []stage{
	{"memory", (*suite).writeInMemory},
	{"overhead", (*suite).overhead},
	{"write", (*suite).writeOnDisk},
	{"shared", (*suite).sharedRestart},
	{"restart", func(s *suite) error { return s.onDisk("read", "mmap") }},
	{"listing", (*suite).listing},
	{"stall", (*suite).stalls},
	{"api", (*suite).goAPI},
	{"files", func(s *suite) error { return s.onDisk("fsync", "storm") }},
	{"scale", (*suite).scale},
	{"mirror", (*suite).mirrored},
	{"tls", (*suite).encrypted},
	{"cluster", (*suite).scaleOut},
	{"drain", (*suite).drainOut},
	{"copies", (*suite).copies},
	{"local", (*suite).localCopies},
	{"apart", (*suite).oneDataServer},
	{"names", (*suite).nameServerLimits},
}

func stageNames() string {
	var names []string
	for _, st := range stages {
		names = append(names, st.name)
	}
	return strings.Join(names, ",")
}

func chooseStages(list string) (chosen []stage, err error) {
	for name := range strings.SplitSeq(list, ",") {
		i := slices.IndexFunc(stages, func(st stage) bool { return st.name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no stage %q; choose from %s", name, stageNames())
		}
		chosen = append(chosen, stages[i])
	}
	return chosen, nil
}

type suite struct {
	ctx              context.Context
	bin, disk, tmpfs string
	python           string
	rounds           int
	peers            []bench.Target
	cleanups         []func() error
	drainMount       string // if servers behind links are to mount the drain
	bridged          bool
	links            int // made so far
	report
}

// runStages goes on after a failure, and saves the report after each stage, so
// that not even a stage that hangs loses the results before it.
func (s *suite) runStages(chosen []stage, out string) (failures error) {
	for _, st := range chosen {
		start := time.Now()
		err := s.scoped(func() error { return st.run(s) })
		outcome := stageOutcome{Name: st.name, Seconds: time.Since(start).Seconds()}
		if err != nil {
			outcome.Error, failures = err.Error(), errors.Join(failures, fmt.Errorf("stage %s: %w", st.name, err))
		}
		fmt.Fprintln(os.Stderr, outcome)
		s.Stages, s.Goals = append(s.Stages, outcome), s.goals()
		failures = errors.Join(failures, s.save(out))
	}
	return failures
}

// shrunk scales a size down as --shrink asks, but not below least.
func (s *suite) shrunk(size, least int64) int64 { return max(size/s.Shrink, least) }

// takeTurns records the medians of the trials.
func (s *suite) takeTurns(rounds int, trials ...bench.Trial) error {
	defer cmdline.Progress("")
	results, err := bench.TakeTurns(s.ctx, bench.Options{Rounds: rounds, Progress: cmdline.Progress}, trials...)
	s.Results = append(s.Results, results...)
	return err
}

// record notes the median of what had no rival to take turns with.
func (s *suite) record(target, workload, unit string, rounds ...float64) {
	sorted := slices.Sorted(slices.Values(rounds))
	median := (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
	s.Results = append(s.Results, bench.Result{Target: target, Workload: workload, Value: median, Unit: unit, Rounds: rounds})
}

func milliseconds(took time.Duration) bench.Result {
	return bench.Result{Value: took.Seconds() * 1000, Unit: "ms"}
}
