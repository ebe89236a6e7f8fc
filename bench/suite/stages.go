package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"

	"github.com/crfs/crfs/bench"
	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/pathbench"
)

// The targets, besides the peers.
const (
	bareDisk      = "bare disk"
	directDisk    = "bare disk, O_DIRECT"
	bareTmpfs     = "tmpfs"
	discarding    = "discarding FUSE"
	crfsTCP       = "crfs tcp, disk"
	crfsWriteback = "crfs tcp, disk, writeback"
	crfsShm       = "crfs shm, tmpfs"
	crfsAPI       = "crfs Go API, shm, tmpfs"
	unixSocket    = "Unix socket"
)

const (
	tcpURL  = "tcp://127.0.0.1:2049"
	writers = 4
)

// jobBytes gives each workload enough to pass the client's pool several times
// over, yet little enough for the slowest peer to finish.
var jobBytes = map[string]int64{
	"large": 1 << 30, "blcr": 512 << 20, "small": 256 << 20, "strided": 512 << 20,
	"ranges": 1 << 30, "read": 1 << 30, "mmap": 1 << 30, "fsync": 512 << 20, "storm": 512 << 20,
}

type suite struct {
	ctx         context.Context
	disk, tmpfs string
	rounds      int
	peers       []bench.Target
	cleanups    []func() error
	results     []bench.Result
}

// runStages runs the stages that only lists, or all. Targets that are compared
// share a stage, and take turns within it.
func (s *suite) runStages(only string) error {
	for _, stage := range []struct {
		name string
		run  func() error
	}{
		{"write", func() error { return errors.Join(s.diskCeiling(), s.onDisk("large", "blcr", "small", "strided")) }},
		{"restart", func() error { return s.onDisk("read", "mmap") }},
		{"files", func() error { return s.onDisk("fsync", "storm") }},
		{"memory", s.inMemory},
		{"scale", s.scale},
		{"mirror", s.mirrored},
	} {
		if only != "" && !slices.Contains(strings.Split(only, ","), stage.name) {
			continue
		}
		if err := errors.Join(stage.run(), s.stopAll()); err != nil {
			return fmt.Errorf("stage %s: %w", stage.name, err)
		}
	}
	if s.results == nil {
		return fmt.Errorf("%q names no stage; choose from write, restart, files, memory, scale and mirror", only)
	}
	return nil
}

func (s *suite) options(workload string) bench.Options {
	return bench.Options{Workloads: []string{workload}, Writers: writers, SizeBytes: jobBytes[workload], Rounds: s.rounds, Progress: cmdline.Progress}
}

// measure runs a workload on the targets, and records the results.
func (s *suite) measure(workload string, targets ...bench.Target) error {
	defer cmdline.Progress("")
	results, err := bench.Run(s.ctx, s.options(workload), targets...)
	s.results = append(s.results, results...)
	return err
}

// record notes the median of what the suite has measured by itself.
func (s *suite) record(target, workload, unit string, rounds ...float64) {
	sorted := slices.Sorted(slices.Values(rounds))
	median := (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
	s.results = append(s.results, bench.Result{Target: target, Workload: workload, Value: median, Unit: unit, Rounds: rounds})
}

func (s *suite) onDisk(workloads ...string) error {
	if _, err := s.serve(s.disk, "4G", tcpURL); err != nil {
		return err
	}
	direct, _, directErr := s.mountCRFS(crfsTCP, tcpURL)
	writeback, _, err := s.mountCRFS(crfsWriteback, tcpURL, "--writeback")
	targets := append([]bench.Target{direct, writeback, {Name: bareDisk, Dir: s.disk, DropCaches: dropCaches}}, s.peers...)
	for _, workload := range workloads {
		if err = errors.Join(err, directErr); err == nil {
			err = s.measure(workload, targets...)
		}
	}
	return err
}

func (s *suite) inMemory() error {
	url := "shm://" + filepath.Join(s.tmpfs, "sock")
	if _, err := s.serve(s.tmpfs, "2G", url); err != nil {
		return err
	}
	mount, _, mountErr := s.mountCRFS(crfsShm, url)
	discard, _, discardErr := s.mount(discarding, "bench-suite", "discard")
	discard.Discards = true
	api, err := client.Dial(s.ctx, []string{url}, client.Options{Logger: slog.New(slog.DiscardHandler)})
	if err = errors.Join(mountErr, discardErr, err); err != nil {
		return err
	}
	s.cleanups = append(s.cleanups, api.Close)
	targets := []bench.Target{mount, discard, {Name: crfsAPI, Dir: "/", Client: api}, {Name: bareTmpfs, Dir: s.tmpfs}}
	for _, workload := range []string{"large", "blcr", "small", "strided", "fsync"} {
		if err := s.measure(workload, targets...); err != nil {
			return err
		}
	}
	trip, err := pathbench.SocketRoundTrip(20000)
	s.record(unixSocket, "round trip", "µs", trip)
	return err
}

// scale repeats large with more writers and with more bytes.
func (s *suite) scale() error {
	if _, err := s.serve(s.disk, "12G", tcpURL); err != nil {
		return err
	}
	mount, process, err := s.mountCRFS(crfsTCP, tcpURL)
	if err != nil {
		return err
	}
	many, long := s.options("large"), s.options("large")
	many.Writers, long.SizeBytes = 64, 10*long.SizeBytes
	// The long job goes first, so that the others meet a store that has been written.
	err = errors.Join(s.takeTurns(mount, min(s.rounds, 3), variant{"large, 10 GiB", long}, variant{"large, 1 GiB", s.options("large")}),
		s.takeTurns(mount, s.rounds, variant{"large, 4 writers", s.options("large")}, variant{"large, 64 writers", many}, variant{"ranges", s.options("ranges")}))
	peak, peakErr := peakMiB(process.Process.Pid)
	s.record(crfsTCP, "client's peak memory", "MiB", peak)
	return errors.Join(err, peakErr)
}

type variant struct {
	name    string
	options bench.Options
}

// takeTurns alternates between variants as bench.Run does between targets,
// since a disk's speed drifts.
func (s *suite) takeTurns(target bench.Target, rounds int, variants ...variant) error {
	defer cmdline.Progress("")
	rates := make([][]float64, len(variants))
	for range rounds {
		for i, v := range variants {
			v.options.Rounds = 1
			results, err := bench.Run(s.ctx, v.options, target)
			if err != nil {
				return err
			}
			rates[i] = append(rates[i], results[0].Value)
		}
	}
	for i, v := range variants {
		s.record(target.Name, v.name, "MiB/s", rates[i]...)
	}
	return nil
}
