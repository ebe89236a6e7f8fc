package main

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/daemon"
	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/store/cluster"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:  "status",
		Usage: "show a running server and its data servers, with their state, space and rates",
		Description: `Run it on the server's host, as root or the server's user.
Exits with 3 if no server runs.

Examples:
  crfsd status --store /nvme/ckpt.store
  crfsd status --config /etc/crfs/crfsd.toml --json`,
		Flags: []cli.Flag{storeFlag(), configFlag(), cmdline.JSONFlag()},
		Action: func(c *cli.Context) error {
			path, err := storePath(c)
			if err != nil {
				return err
			}
			status, err := daemon.StatusOf(c.Context, path)
			if err != nil {
				return err
			}
			return cmdline.Print(c, status, summary(status)+"\n"+serverTable(status.Servers))
		},
	}
}

func summary(status daemon.Status) string {
	rows := [][]string{{"role", string(status.Role)}, {"store", status.Store}}
	if status.Mirror != "" {
		rows = append(rows, []string{"mirror", status.Mirror})
	}
	if len(status.NameServer) > 0 {
		rows = append(rows, []string{"name server", strings.Join(status.NameServer, ",")})
	}
	if status.DegradedFiles > 0 {
		rows = append(rows, []string{"copies", fmt.Sprintf("DEGRADED: %d files have too few, and no more can be made; add a server in another failure domain", status.DegradedFiles)})
	} else if status.ShortFiles > 0 {
		rows = append(rows, []string{"copies", fmt.Sprintf("being made for %d files", status.ShortFiles)})
	}
	return cmdline.Table(rows)
}

func serverTable(servers []cluster.Server) string {
	rows, problems := [][]string{{"SERVER", "STATE", "STORED", "FREE", "WRITE", "READ", "DOMAIN", "URLS"}}, ""
	for _, s := range servers {
		id, stored, free, write, read := fmt.Sprint(s.ID), "-", "-", "-", "-"
		switch s.State {
		case cluster.Active, cluster.Retiring:
			free, write, read = size.Bytes(s.FreeBytes).String(), size.Bytes(s.WriteRate).String()+"/s", size.Bytes(s.ReadRate).String()+"/s"
			fallthrough
		case cluster.Away, cluster.Replaced, cluster.Retired:
			stored = size.Bytes(s.StoredBytes).String()
		case daemon.Starting:
			id = "-" // a data server has yet to be told
		}
		rows = append(rows, []string{id, string(s.State), stored, free, write, read, s.Domain, strings.Join(s.URLs, ",")})
		if s.Problem != "" && len(servers) > 1 {
			problems += fmt.Sprintf("server %d: ", s.ID)
		}
		if s.Problem != "" {
			problems += oneLine(s.Problem) + "\n"
		}
	}
	if problems != "" {
		problems = "\n" + problems
	}
	return cmdline.Table(rows) + problems
}

func oneLine(text string) string { return strings.ReplaceAll(text, "\n", "; ") }
