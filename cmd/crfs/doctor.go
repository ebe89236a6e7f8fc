package main

import (
	"errors"
	"log/slog"
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/doctor"
	"github.com/crfs/crfs/internal/cli/stack"
	"github.com/crfs/crfs/internal/rpc/link"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:  "doctor",
		Usage: "check this node for FUSE, its kernel, libcrfs.so, RDMA, locked memory and persistent memory",
		Description: `Gives the remedy for each finding. Exits with 1 if one would stop a mount.

Example:
  crfs doctor --server rdma://ckpt1,tcp://ckpt1`,
		Flags:  append([]cli.Flag{&cli.StringFlag{Name: "server", Usage: "also try each of these `URLS`, and their data servers"}, keyFileFlag(), cmdline.JSONFlag()}, tlsFlags()...),
		Action: runDoctor,
	}
}

func runDoctor(c *cli.Context) error {
	if _, err := cmdline.Operands(c); err != nil {
		return err
	}
	key, err := stack.ReadKey(c.String("key-file"))
	if err != nil {
		return err
	}
	certificates, err := tlsOption(c, slog.Default())
	if err != nil {
		return err
	}
	findings := doctor.Node()
	if c.IsSet("server") {
		urls, err := link.ParseList(c.String("server"))
		if err != nil {
			return cmdline.Usage(err)
		}
		for _, url := range urls {
			findings = append(findings, doctor.Server(c.Context, url, key, certificates))
		}
		if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Check == "server" && f.Verdict == doctor.OK }) {
			findings = append(findings, doctor.DataServers(c.Context, urls, key, certificates)...)
		}
	}
	err = cmdline.Print(c, findings, findingsTable(findings))
	if slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Verdict == doctor.Fail }) {
		return errors.Join(err, errors.New("some checks failed"))
	}
	return err
}

func findingsTable(findings []doctor.Finding) string {
	var rows [][]string
	for _, f := range findings {
		if rows = append(rows, []string{string(f.Verdict), f.Check, f.Detail}); f.Remedy != "" {
			rows = append(rows, []string{"", "", "remedy: " + f.Remedy})
		}
	}
	return cmdline.Table(rows)
}
