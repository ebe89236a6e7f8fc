package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/bench"
	"github.com/crfs/crfs/internal/cli/cmdline"
)

const (
	listedFiles = 20000
	// The mounts' own processes keep attributes this long, whatever the kernel drops.
	attributeLifetime = time.Second
	lsOutside         = "ls -l DIR"
	lsInside          = "ls -l"
)

// crowd is a directory of many empty files.
type crowd struct {
	target   bench.Target
	dir      string
	names    []string // sorted
	lastUsed time.Time
}

func (s *suite) newCrowd(target bench.Target) (*crowd, error) {
	defer cmdline.Progress("")
	cmdline.Progress("making files on " + target.Name)
	dir, err := os.MkdirTemp(target.Dir, "crowd")
	if err != nil {
		return nil, err
	}
	s.cleanups = append(s.cleanups, func() error { return os.RemoveAll(dir) })
	c := &crowd{target: target, dir: dir}
	var group errgroup.Group
	group.SetLimit(writers)
	for i := range s.shrunk(listedFiles, 10) {
		name := fmt.Sprintf("rank%05d", i)
		c.names = append(c.names, name)
		group.Go(func() error { return os.WriteFile(filepath.Join(dir, name), nil, 0o644) })
	}
	err = group.Wait()
	c.lastUsed = time.Now()
	return c, err
}

// timeCold runs a command in workDir, from a cold cache.
func (s *suite) timeCold(c *crowd, workDir string, argv ...string) (result bench.Result, output string, err error) {
	time.Sleep(time.Until(c.lastUsed.Add(attributeLifetime)))
	if err := c.target.DropCaches(); err != nil {
		return result, "", err
	}
	// Loading the program from the disk is no part of the time.
	if _, err := s.output("", argv[0], "--version"); err != nil {
		return result, "", err
	}
	start := time.Now()
	output, err = s.output(workDir, argv...)
	c.lastUsed = time.Now()
	return milliseconds(c.lastUsed.Sub(start)), output, err
}

// checkListed requires a line that ends with each name.
func (c *crowd) checkListed(output string) error {
	var listed []string
	for line := range strings.Lines(output) {
		if name := strings.TrimSpace(line[strings.LastIndexAny(line, " /")+1:]); strings.HasPrefix(name, "rank") {
			listed = append(listed, name)
		}
	}
	if slices.Sort(listed); !slices.Equal(listed, c.names) {
		return fmt.Errorf("the %d names listed are not the %d made", len(listed), len(c.names))
	}
	return nil
}

func (s *suite) listTrial(c *crowd, workload, workDir string, argv ...string) bench.Trial {
	return bench.Trial{Target: c.target.Name, Workload: workload, Run: func(round int) ([]bench.Result, error) {
		if round == 0 {
			return nil, nil // making the files was the warm-up
		}
		result, output, err := s.timeCold(c, workDir, argv...)
		if err != nil {
			return nil, err
		}
		return []bench.Result{result}, c.checkListed(output)
	}}
}

func (s *suite) removeCrowd(c *crowd) error {
	result, _, err := s.timeCold(c, "", "rm", "-rf", c.dir)
	if err != nil {
		return err
	}
	if _, err := os.Lstat(c.dir); !errors.Is(err, fs.ErrNotExist) {
		return errors.Join(fmt.Errorf("rm -rf left %s", c.dir), err)
	}
	s.record(c.target.Name, "rm -rf", result.Unit, result.Value)
	return nil
}

// listing times the system's own programs. Making the files takes longer than
// all else, so they are made once, and rm has a single round.
func (s *suite) listing() error {
	mount, err := s.startOnDisk()
	if err != nil {
		return err
	}
	var crowds []*crowd
	var outside, inside, usage []bench.Trial
	for _, target := range append([]bench.Target{mount}, s.peers...) {
		c, err := s.newCrowd(target)
		if err != nil {
			return err
		}
		crowds = append(crowds, c)
		outside = append(outside, s.listTrial(c, lsOutside, "", "ls", "-l", c.dir))
		inside = append(inside, s.listTrial(c, lsInside, c.dir, "ls", "-l"))
		usage = append(usage, s.listTrial(c, "du", "", "du", "-a", c.dir))
	}
	err = errors.Join(s.takeTurns(s.rounds, outside...), s.takeTurns(s.rounds, inside...), s.takeTurns(s.rounds, usage...))
	for _, c := range crowds {
		err = errors.Join(err, s.removeCrowd(c))
	}
	return err
}
