package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/mount/catalog"
	"github.com/crfs/crfs/internal/vfs"
)

// age is a duration that may also be given in days.
type age time.Duration

const day = 24 * time.Hour

func (a *age) Set(text string) error {
	parsed, err := time.ParseDuration(text)
	if number, inDays := strings.CutSuffix(text, "d"); inDays {
		var days uint64
		days, err = strconv.ParseUint(number, 10, 16)
		parsed = time.Duration(days) * day
	}
	if err != nil || parsed < 0 {
		return errors.New("write an age like 30d, 12h or 90m")
	}
	*a = age(parsed)
	return nil
}

func (a age) String() string {
	if a > 0 && time.Duration(a)%day == 0 {
		return fmt.Sprintf("%dd", time.Duration(a)/day)
	}
	return time.Duration(a).String()
}

func (t *task) age(flag string) time.Duration { return time.Duration(*t.Generic(flag).(*age)) }

func pruneCommand() *cli.Command {
	return &cli.Command{
		Name:      "prune",
		Usage:     "delete the drained copies of removed checkpoints",
		ArgsUsage: "PARENT",
		Description: `It deletes, for good, what 'crfs list --removed PARENT' shows: your own removed
checkpoints, or as root everyone's, at any depth beneath PARENT. It keeps a copy
that a restored file still reads from, or that a new server would need.

Examples:
  crfs prune --dry-run /ckpt/job
  crfs prune --older-than 30d /ckpt`,
		Flags: []cli.Flag{
			&cli.GenericFlag{Name: "older-than", Value: new(age), DefaultText: "any", Usage: "only those that were removed at least `AGE` ago, such as 30d or 12h"},
			&cli.BoolFlag{Name: "dry-run", Usage: "say what would be deleted, and delete nothing"},
			timeoutFlag(queryTimeout),
		},
		Action: action(runPrune),
	}
}

type pruneReport struct {
	checkpointReport
	Pruned bool `json:"pruned"`
}

func runPrune(t *task) error {
	copies, err := t.catalog.Removed(t.Context.Context, t.dir, t.age("older-than"))
	if err != nil {
		return err
	}
	verb := "would prune"
	if !t.Bool("dry-run") {
		verb = "pruned"
		copies, err = t.catalog.Prune(t.Context.Context, copies)
	}
	var text strings.Builder
	var count, bytes int64
	reports := []pruneReport{}
	for _, cp := range copies {
		report := pruneReport{reportOf(catalog.Join(t.operands[0], cp.Path), cp), cp.Problem == "" && !t.Bool("dry-run")}
		if reports = append(reports, report); cp.Problem != "" {
			fmt.Fprintf(&text, "kept %s: %s\n", cmdline.Printable(report.Path), cp.Problem)
		} else {
			fmt.Fprintf(&text, "%s %s: %s\n", verb, cmdline.Printable(report.Path), size.Bytes(cp.Bytes))
			count, bytes = count+1, bytes+cp.Bytes
		}
	}
	fmt.Fprintf(&text, "%s %d in all: %s\n", verb, count, size.Bytes(bytes))
	return errors.Join(err, show(t, reports, text.String())) // what was deleted before a failure is shown too
}

func runListRemoved(t *task) error {
	copies, err := t.catalog.Removed(t.Context.Context, t.dir, 0)
	if err != nil {
		return err
	}
	reports, rows := []checkpointReport{}, [][]string{{"NAME", "AGE", "FILES", "SIZE", "STATE"}}
	for _, cp := range copies {
		report, state := reportOf(catalog.Join(t.operands[0], cp.Path), cp), vfs.Removed.String()
		if cp.Problem != "" {
			state += " (" + cp.Problem + ")"
		}
		since := strings.TrimSpace(humanize.RelTime(report.Time, time.Now(), "", "ahead"))
		reports, rows = append(reports, report), append(rows, []string{cmdline.Printable(cp.Path), since, fmt.Sprint(cp.Files), size.Bytes(cp.Bytes).String(), state})
	}
	return show(t, reports, cmdline.Table(rows))
}
