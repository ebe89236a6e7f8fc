package main

import (
	"fmt"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/daemon"
	"github.com/crfs/crfs/internal/store/cluster"
)

type comparison struct {
	Servers []cluster.Agreement `json:"servers"`
}

// checkServed is "check" for a store that is in use. If that is not by a name
// server, it returns inUse.
func checkServed(c *cli.Context, path string, inUse error) error {
	status, err := daemon.StatusOf(c.Context, path, daemon.StatusCall{})
	if err != nil || status.Role == daemon.LoneServer {
		return inUse
	}
	if err := status.CheckNameServer(); err != nil {
		return cmdline.WithCode(cmdline.Busy, fmt.Errorf("%s is in use: %w, or stop this server to check its own store", path, err))
	}
	cmdline.Progress("comparing extents and objects")
	servers, err := daemon.Compare(c.Context, path)
	cmdline.Progress("")
	if err != nil {
		return err
	}
	rows := [][]string{{"SERVER", "OBJECTS", "MISSING", "UNUSED"}}
	var missing, unasked int
	var problems string
	for _, s := range servers {
		row := []string{fmt.Sprint(s.Server), fmt.Sprint(s.Objects), fmt.Sprint(s.Missing), fmt.Sprint(s.Unused)}
		if missing += s.Missing; s.Error != "" {
			unasked++
			row, problems = append(row[:1], "-", "-", "-"), problems+oneLine(s.Error)+"\n"
		}
		rows = append(rows, row)
	}
	text := cmdline.Table(rows) + problems
	if missing+unasked == 0 {
		text += "extents and objects agree\n"
	}
	switch err := cmdline.Print(c, comparison{append([]cluster.Agreement{}, servers...)}, text); {
	case err != nil:
		return err
	case missing > 0:
		return cmdline.WithCode(cmdline.Damaged, fmt.Errorf("%d objects that files need are missing; 'crfs verify' names the checkpoints", missing))
	case unasked > 0:
		return cmdline.WithCode(cmdline.Unreachable, fmt.Errorf("%d of the data servers could not be asked", unasked))
	}
	return nil
}
