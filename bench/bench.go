// Package bench measures filesystems with the writes and reads of checkpoints.
//
// A run takes turns between its targets, round after round, so that all of them
// meet the same machine. The first round only warms up. Every byte written is
// read back and compared, outside the timing, and a job takes as long as its
// slowest writer.
package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"runtime"
)

// Options describes a run.
type Options struct {
	// Workloads are any of large, blcr, small, strided and ranges, which
	// write; read and mmap, which restart from a cold cache; fsync; and storm.
	Workloads []string
	Writers   int
	SizeBytes int64 // what all the writers of one job move together
	Rounds    int
	// Progress, if set, is told of each job before it starts.
	Progress func(job string)
}

// Result is the median of one measure of one target.
type Result struct {
	Target   string    `json:"target"`
	Workload string    `json:"workload"`
	Value    float64   `json:"value"`
	Unit     string    `json:"unit"`
	Rounds   []float64 `json:"rounds"`
	// StallSeconds ends when the last write returns, and DurableSeconds when
	// the last fsync and close do.
	StallSeconds   float64 `json:"stall_seconds,omitempty"`
	DurableSeconds float64 `json:"durable_seconds,omitempty"`
	// CPUSecondsPerGiB counts the whole machine: servers and kernel too.
	CPUSecondsPerGiB float64 `json:"cpu_seconds_per_gib,omitempty"`
}

// job is one workload on one target, in a directory of its own.
type job struct {
	Options
	target Target
	dir    string
	data   content
}

var workloads = map[string]func(job) ([]Result, error){
	"large":   fixedWrites(1 << 20).run,
	"blcr":    pattern{writes: processImage}.run,
	"small":   fixedWrites(4 << 10).run,
	"strided": pattern{writes: interleavedRecords, shared: true}.run,
	"ranges":  pattern{writes: ownRange, shared: true, preallocated: true}.run,
	"read":    restart(job.readFile).run,
	"mmap":    restart(job.mapFile).run,
	"fsync":   fsyncLatency,
	"storm":   storm,
}

// Check reports the first mistake in o.
func (o Options) Check() error {
	for _, name := range o.Workloads {
		if workloads[name] == nil {
			return fmt.Errorf("there is no workload %q; choose from large, blcr, small, strided, ranges, read, mmap, fsync and storm", name)
		}
	}
	if o.Writers < 1 || o.Rounds < 1 || o.SizeBytes < int64(o.Writers)<<20 {
		return errors.New("a benchmark needs at least one writer, one round, and 1 MiB for each writer")
	}
	return nil
}

// Run measures every workload on every target, and removes what it wrote.
func Run(ctx context.Context, options Options, targets ...Target) ([]Result, error) {
	if err := options.Check(); err != nil {
		return nil, err
	}
	var medians []Result
	for _, name := range options.Workloads {
		results, err := TakeTurns(ctx, options, options.Trials(name, targets...)...)
		if err != nil {
			return nil, err
		}
		medians = append(medians, results...)
	}
	return medians, nil
}

// Trials returns a trial of the workload for each target, whatever o.Workloads holds.
func (o Options) Trials(workload string, targets ...Target) []Trial {
	o.Workloads = []string{workload}
	source := newContent()
	var trials []Trial
	for _, target := range targets {
		trials = append(trials, Trial{Target: target.Name, Workload: workload, Run: func(round int) ([]Result, error) {
			if err := o.Check(); err != nil {
				return nil, err
			}
			return job{Options: o, target: target, data: source.variant(round)}.measure(workload)
		}})
	}
	return trials
}

func (j job) measure(workload string) ([]Result, error) {
	if j.target.Client == nil {
		// Writers that block in the kernel must not queue for Go's scheduler.
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), j.Writers+1)))
	}
	j.dir = filepath.Join(j.target.Dir, fmt.Sprintf("crfs-bench-%08x", rand.Uint32()))
	if err := j.target.mkdir(j.dir); err != nil {
		return nil, err
	}
	results, err := workloads[workload](j)
	return results, errors.Join(err, j.target.removeAll(j.dir))
}
