package main

import (
	"context"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/vfs"
)

func commitCommand() *cli.Command {
	return &cli.Command{
		Name:      "commit",
		Usage:     "seal a directory as one checkpoint",
		ArgsUsage: "DIR [DEST]",
		Description: `All of DIR is then durable, and writes to it are refused. It can be renamed,
and rm -r removes it. Committing it again changes nothing. A file, or a directory
under a policy with --writer, stays writable: a hidden copy of it is sealed.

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
CHECKPOINT may be a removed one, as 'crfs list --removed' names it.

Example:
  crfs restore "$(crfs latest /ckpt/job/saved)" /ckpt/job/work`,
		Flags:  []cli.Flag{timeoutFlag(changeTimeout)},
		Action: action(func(t *task) error { return t.copy("restored", t.catalog.Restore) }),
	}
}
