// Crfs mounts a checkpoint filesystem, and works with what is on it.
// Installed under the name mount.crfs, it is also the helper for mount(8).
package main

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/rpc/fabric/verbs"
)

func main() {
	args := os.Args
	if filepath.Base(args[0]) == "mount.crfs" {
		args = slices.Concat([]string{"crfs", helperName, "--"}, args[1:])
	}
	os.Exit(cmdline.Run(newApp(), args))
}

func newApp() *cli.App {
	return &cli.App{
		Name:     "crfs",
		HelpName: "crfs",
		Usage:    "a filesystem for checkpoints",
		Version:  cmdline.Version(verbs.Built),
		Description: `Jobs write to a crfs mount as to any directory. What close or fsync has
acknowledged is durable.

Example:
  crfs mount --server rdma://ckpt1,tcp://ckpt1 /ckpt`,
		Commands: append([]*cli.Command{
			mountCommand(), umountCommand(), runCommand(), statsCommand(), quotaCommand(), doctorCommand(), benchCommand(), helperCommand(),
		}, checkpointCommands()...),
	}
}
