package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Trial is one workload on one target, for TakeTurns to repeat.
type Trial struct {
	Target, Workload string
	// Run measures once; round 0 only warms up. TakeTurns names the results,
	// and takes any Workload that they have as a suffix.
	Run func(round int) ([]Result, error)
}

// TakeTurns runs each trial in each round, and returns the medians. Of the
// options it uses only Rounds and Progress.
func TakeTurns(ctx context.Context, options Options, trials ...Trial) ([]Result, error) {
	var samples []Result
	for round := range options.Rounds + 1 {
		for _, trial := range trials {
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			if options.Progress != nil {
				options.Progress(fmt.Sprintf("%s on %s, round %d of %d", trial.Workload, trial.Target, round, options.Rounds))
			}
			results, err := trial.Run(round)
			if err != nil {
				return nil, fmt.Errorf("%s on %s: %w", trial.Workload, trial.Target, err)
			}
			if round == 0 {
				continue
			}
			for _, r := range results {
				r.Target, r.Workload = trial.Target, strings.TrimSpace(trial.Workload+" "+r.Workload)
				samples = append(samples, r)
			}
		}
	}
	return summarize(samples), nil
}

// summarize reduces the rounds of each measure to their medians.
func summarize(samples []Result) []Result {
	var medians []Result
	for len(samples) > 0 {
		summary := samples[0]
		same := func(r Result) bool { return r.Target == summary.Target && r.Workload == summary.Workload }
		var stalls, durables, cpus []float64
		for _, r := range samples {
			if same(r) {
				summary.Rounds = append(summary.Rounds, r.Value)
				stalls, durables, cpus = append(stalls, r.StallSeconds), append(durables, r.DurableSeconds), append(cpus, r.CPUSecondsPerGiB)
			}
		}
		summary.Value = median(summary.Rounds)
		summary.StallSeconds, summary.DurableSeconds, summary.CPUSecondsPerGiB = median(stalls), median(durables), median(cpus)
		medians, samples = append(medians, summary), slices.DeleteFunc(samples, same)
	}
	slices.SortStableFunc(medians, func(a, b Result) int { return cmp.Compare(a.Workload, b.Workload) })
	return medians
}

func median[T float64 | time.Duration](values []T) T {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
