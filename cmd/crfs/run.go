package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/preload"
)

// warnedVariable keeps the runs inside a run from repeating a warning.
const warnedVariable = "CRFS_RUN_WARNED"

func runCommand() *cli.Command {
	return &cli.Command{
		Name:      "run",
		Usage:     "run a program with its writes taking a shortcut past FUSE",
		ArgsUsage: "COMMAND...",
		Description: `Runs the command, and its children, with libcrfs.so preloaded. Their writes to
any crfs mount then go through shared memory. Without the library, and for a
static program, writes go through FUSE as usual.

Example:
  mpirun -n 64 crfs run ./simulate --save /ckpt/job`,
		SkipFlagParsing: true,
		Action:          run,
	}
}

func run(c *cli.Context) error {
	args := c.Args().Slice()
	if len(args) > 0 && (args[0] == "--help" || args[0] == "-h") {
		return cli.ShowSubcommandHelp(c)
	}
	if len(args) > 0 && args[0] == "--" {
		args = args[1:]
	}
	if len(args) == 0 {
		return cmdline.Usage(errors.New("name a command to run; see 'crfs run --help'"))
	}
	program, err := exec.LookPath(args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) { // a shell would follow PATH there too
		return err
	}
	switch library, missing := preload.Find(); {
	case missing == nil:
		err = os.Setenv(preload.Variable, preload.Add(os.Getenv(preload.Variable), library))
	case os.Getenv(warnedVariable) == "":
		fmt.Fprintf(os.Stderr, "crfs: writes will go through FUSE: %v\n", missing)
		err = os.Setenv(warnedVariable, "1")
	default:
		err = nil
	}
	if err != nil {
		return err
	}
	return fmt.Errorf("run %q: %w", program, syscall.Exec(program, args, os.Environ()))
}
