// Suite is the program behind "make bench". It starts crfs in each of its
// configurations, measures them beside ceilings and peers in one run, and
// writes JSON, a table and a chart.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/bench"
	"github.com/crfs/crfs/internal/cli/cmdline"
)

// report is everything that one run measured.
type report struct {
	Machine string         `json:"machine"`
	Results []bench.Result `json:"results"`
	Goals   []goal         `json:"goals"`
}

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
					&cli.StringFlag{Name: "only", Usage: "run only the stages in this `LIST`"},
					&cli.IntFlag{Name: "rounds", Value: 5, Usage: "take medians of `N` rounds"},
					&cli.StringFlag{Name: "out", Value: "dist/bench", Usage: "write the report to `DIR`"},
				},
				Action: run,
			},
			{Name: "discard", Hidden: true, Action: func(c *cli.Context) error { return serveDiscard(c.Args().First()) }},
		},
	}
	os.Exit(cmdline.Run(app, os.Args))
}

func run(c *cli.Context) (err error) {
	s := &suite{ctx: c.Context, disk: c.String("disk"), tmpfs: c.String("tmpfs"), rounds: c.Int("rounds")}
	for _, peer := range c.StringSlice("peer") {
		name, dir, _ := strings.Cut(peer, "=")
		s.peers = append(s.peers, bench.Target{Name: name, Dir: dir, DropCaches: dropCaches})
	}
	if s.rounds < 1 {
		return errors.New("--rounds must be at least 1")
	}
	defer func() { err = errors.Join(err, s.stopAll()) }()
	if err := s.runStages(c.String("only")); err != nil {
		return err
	}
	machine, err := describeMachine()
	if err != nil {
		return err
	}
	return report{Machine: machine, Results: s.results, Goals: s.goals()}.write(c.String("out"))
}

func (r report) write(dir string) error {
	table := r.Machine + "\n\n" + bench.Table(r.Results) + "\n" + goalTable(r.Goals)
	fmt.Print(table)
	encoded, err := json.MarshalIndent(r, "", "  ")
	return errors.Join(err, os.MkdirAll(dir, 0o755),
		os.WriteFile(filepath.Join(dir, "results.json"), append(encoded, '\n'), 0o644),
		os.WriteFile(filepath.Join(dir, "results.txt"), []byte(table), 0o644),
		os.WriteFile(filepath.Join(dir, "chart.svg"), []byte(chart(r)), 0o644))
}
