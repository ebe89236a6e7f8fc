package main

import (
	"fmt"
	"os"
	"time"

	"github.com/urfave/cli/v2"
	"golang.org/x/time/rate"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/mounter"
	"github.com/crfs/crfs/internal/cli/size"
)

func umountCommand() *cli.Command {
	return &cli.Command{
		Name:      "umount",
		Usage:     "make every write durable, then unmount",
		ArgsUsage: "MOUNTPOINT",
		Description: `Leaves the mount in place if it is busy (exit code 6), or if buffered writes
cannot be made durable. While it waits for them it says which, and why; it can
be interrupted, or overtaken by --force. Clears a mount whose process has died.

Example:
  crfs umount /ckpt`,
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "force", Usage: "end the mount at once; open files fail, and lose what they had not synced"},
		},
		Action: func(c *cli.Context) error {
			operands, err := cmdline.Operands(c)
			if err != nil {
				return err
			}
			// Say it again when it changes, but do not flood a log.
			var last string
			pace := rate.Sometimes{First: 2, Interval: 5 * time.Second}
			return mounter.Unmount(c.Context, operands[0], c.Bool("force"), func(waiting mounter.Waiting) {
				if text := describeWait(waiting); text != last {
					pace.Do(func() { last = text; fmt.Fprint(os.Stderr, text) })
				}
			})
		},
	}
}

func describeWait(waiting mounter.Waiting) string {
	if waiting.Unmounted {
		return "crfs: unmounted; waiting for the mount's process to end; 'crfs umount --force' ends it\n"
	}
	text := "crfs: waiting for writes to become durable; 'crfs umount --force' gives them up\n"
	for _, file := range waiting.Oldest {
		text += fmt.Sprintf("  %s: %s: %s\n", cmdline.Printable(file.Path), size.Bytes(file.Bytes), cmdline.Printable(file.Reason))
	}
	if waiting.OtherFiles > 0 {
		text += fmt.Sprintf("  and %d more: %s\n", waiting.OtherFiles, size.Bytes(waiting.OtherBytes))
	}
	return text
}
