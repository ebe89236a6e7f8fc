// Suite is the program behind "make bench". It starts crfs in each of its
// configurations, measures them beside ceilings and peers in one run, and
// writes JSON, a table and a chart.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/bench"
	"github.com/crfs/crfs/internal/cli/cmdline"
)

func main() {
	app := &cli.App{
		Name:  "bench-suite",
		Usage: "measure crfs beside its peers",
		Commands: []*cli.Command{
			{
				Name: "run",
				Flags: []cli.Flag{
					&cli.StringFlag{Name: "disk", Required: true, Usage: "a `DIR` on the disk"},
					&cli.StringFlag{Name: "tmpfs", Required: true, Usage: "a `DIR` on tmpfs"},
					&cli.StringSliceFlag{Name: "peer", Usage: "a mounted peer, as `NAME=DIR`"},
					&cli.StringFlag{Name: "only", Value: stageNames(), Usage: "run only the stages in this `LIST`"},
					&cli.IntFlag{Name: "rounds", Value: 3, Usage: "take medians of `N` rounds"},
					&cli.Int64Flag{Name: "shrink", Value: 1, Usage: "divide sizes by `N`, to try the suite out"},
					&cli.StringFlag{Name: "python", Value: "python3", Usage: "the `PROGRAM` that can import torch"},
					&cli.StringFlag{Name: "out", Value: "dist/bench", Usage: "write the report to `DIR`"},
				},
				Action: run,
			},
		},
	}
	os.Exit(cmdline.Run(app, os.Args))
}

func run(c *cli.Context) error {
	s := &suite{ctx: c.Context, disk: c.String("disk"), tmpfs: c.String("tmpfs"), python: c.String("python"), rounds: c.Int("rounds")}
	for _, peer := range c.StringSlice("peer") {
		name, dir, _ := strings.Cut(peer, "=")
		s.peers = append(s.peers, bench.Target{Name: name, Dir: dir, DropCaches: dropCaches})
	}
	if s.Shrink = c.Int64("shrink"); s.rounds < 1 || s.Shrink < 1 {
		return errors.New("--rounds and --shrink must be at least 1")
	}
	if s.Shrink > 1 {
		s.Notes = append(s.Notes, fmt.Sprintf("Sizes were divided by up to %d, so these are not figures to quote", s.Shrink))
	}
	chosen, err := chooseStages(c.String("only"))
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	s.bin = filepath.Dir(self)
	if s.Machine, err = describeMachine(); err != nil {
		return err
	}
	failures := s.runStages(chosen, c.String("out"))
	_, err = fmt.Print(s.text())
	return errors.Join(failures, err)
}
