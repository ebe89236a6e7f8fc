package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/vfs"
)

func commitCommand() *cli.Command {
	return &cli.Command{
		Name:      "commit",
		Usage:     "seal a directory as one checkpoint",
		ArgsUsage: "DIR [DEST]",
		Description: `All of DIR is then durable, and writes to it are refused. It can be renamed,
and rm -r removes it. Committing it again changes nothing.

The status is 6 if a file is still open for writing, and 5 if one had a failed
write, lost its writer, or had its writer killed while the commit waited.

Examples:
  crfs commit /ckpt/job/step-300
  crfs commit --snapshot /ckpt/job/work /ckpt/job/saved/step-300`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "snapshot", Usage: "seal a copy-on-write copy at DEST, and leave DIR open to its writers"},
			&cli.DurationFlag{Name: "wait", Value: vfs.WriterWait, Usage: "give open files this `DURATION` to be closed"},
			timeoutFlag(changeTimeout),
		},
		Action: action(func(t *task) error {
			if t.Bool("snapshot") {
				return t.copy("committed", t.catalog.Snapshot)
			}
			committed, err := t.catalog.Commit(t.Context.Context, t.dir, t.Duration("wait"))
			if err != nil {
				return err
			}
			return t.showDone("committed", t.operands[0], committed)
		}),
	}
}

func (t *task) copy(verb string, copy func(ctx context.Context, dir, copyPath string) (vfs.Checkpoint, error)) error {
	copyPath, err := t.copyPath()
	if err != nil {
		return err
	}
	copied, err := copy(t.Context.Context, t.dir, copyPath)
	if err != nil {
		return err
	}
	return t.showDone(verb, t.operands[1], copied)
}

func uncommitCommand() *cli.Command {
	return &cli.Command{
		Name:      "uncommit",
		Usage:     "make a checkpoint an ordinary directory again",
		ArgsUsage: "DIR",
		Description: `Its files can then be changed. A copy that has drained stays in the drain.

Example:
  crfs uncommit /ckpt/job/step-300`,
		Flags: []cli.Flag{timeoutFlag(changeTimeout)},
		Action: action(func(t *task) error {
			reopened, err := t.catalog.Uncommit(t.Context.Context, t.dir)
			if err != nil {
				return err
			}
			return t.showDone("uncommitted", t.operands[0], reopened)
		}),
	}
}

func restoreCommand() *cli.Command {
	return &cli.Command{
		Name:      "restore",
		Usage:     "make a writable copy of a checkpoint",
		ArgsUsage: "CHECKPOINT DIR",
		Description: `This is for programs that append to their files when they restart. DIR must not
exist. The copy shares the checkpoint's data, so it takes no time and no space.

Example:
  crfs restore "$(crfs latest /ckpt/job/saved)" /ckpt/job/work`,
		Flags:  []cli.Flag{timeoutFlag(changeTimeout)},
		Action: action(func(t *task) error { return t.copy("restored", t.catalog.Restore) }),
	}
}

func policyCommand() *cli.Command {
	return &cli.Command{
		Name:      "policy",
		Usage:     "show or change how a directory's checkpoints are committed and kept",
		ArgsUsage: "PARENT",
		Description: `The server applies the policy to the directories directly in PARENT. A flag that
is not given keeps its value.

Retention removes only committed checkpoints, never one that waits to drain, and
none until a newer one has verified.

Examples:
  crfs policy --keep 3 --commit-on .metadata /ckpt/job
  crfs policy --commit-on-rename 'step-*' /ckpt/job
  crfs policy --clear /ckpt/job`,
		Flags: []cli.Flag{
			&cli.IntFlag{Name: "keep", DefaultText: "all", Usage: "keep the last `N` checkpoints; 0 keeps all"},
			&cli.BoolFlag{Name: "prune-drain", Usage: "delete the drained copy of a checkpoint that --keep removes"},
			&cli.StringFlag{Name: "commit-on", Usage: "commit a directory when a file in it is renamed to `NAME`"},
			&cli.StringFlag{Name: "commit-on-rename", Usage: "commit a directory when it is renamed to match `GLOB`"},
			&cli.BoolFlag{Name: "clear", Usage: "start from no policy"},
			timeoutFlag(queryTimeout),
		},
		Action: action(runPolicy),
	}
}

type policyReport struct {
	Keep           int    `json:"keep"`
	PruneDrain     bool   `json:"prune_drain"`
	CommitOn       string `json:"commit_on"`
	CommitOnRename string `json:"commit_on_rename"`
}

func runPolicy(t *task) error {
	reply, err := t.call(t.Context.Context, t.dir, "", vfs.CheckpointRequest{Op: vfs.OpGetPolicy})
	if policy, given := t.amend(reply.Policy); err == nil && given {
		reply, err = t.call(t.Context.Context, t.dir, "", vfs.CheckpointRequest{Op: vfs.OpSetPolicy, Policy: policy})
	}
	if errors.Is(err, syscall.EINVAL) {
		return cmdline.Usage(err)
	} else if err != nil {
		return err
	}
	p := reply.Policy
	keep := "all"
	if p.Keep > 0 {
		keep = strconv.Itoa(p.Keep)
	}
	orNone := func(name string) string {
		if name == "" {
			return "-"
		}
		return printable(name)
	}
	return show(t, policyReport(p), cmdline.Table([][]string{
		{"keep", keep}, {"prune-drain", fmt.Sprint(p.PruneDrain)},
		{"commit-on", orNone(p.CommitOn)}, {"commit-on-rename", orNone(p.CommitOnRename)},
	}))
}

// amend applies the flags to a policy, and reports whether there were any.
func (t *task) amend(p vfs.Policy) (_ vfs.Policy, given bool) {
	has := func(flag string) bool {
		given = given || t.IsSet(flag)
		return t.IsSet(flag)
	}
	if has("clear") && t.Bool("clear") {
		p = vfs.Policy{}
	}
	if has("keep") {
		p.Keep = t.Int("keep")
		p.PruneDrain = p.PruneDrain && p.Keep > 0
	}
	if has("prune-drain") {
		p.PruneDrain = t.Bool("prune-drain")
	}
	if has("commit-on") {
		p.CommitOn = t.String("commit-on")
	}
	if has("commit-on-rename") {
		p.CommitOnRename = t.String("commit-on-rename")
	}
	return p, given
}
