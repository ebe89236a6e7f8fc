package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/cmdline"
)

const helperName = "mount-helper"

// passiveOptions are for mount(8) and systemd, or describe what crfs does anyway.
var passiveOptions = strings.Fields("rw defaults auto noauto nofail _netdev nouser exec async nosuid nodev noatime nodiratime relatime")

// helperCommand takes what mount(8) passes: SOURCE DIR [-sfnv] [-o OPTIONS].
func helperCommand() *cli.Command {
	return &cli.Command{
		Name:   helperName,
		Hidden: true,
		Action: func(c *cli.Context) error {
			args, err := helperArgs(c.Args().Slice())
			if err != nil || args == nil {
				return cmdline.Usage(err)
			}
			return c.App.RunContext(c.Context, args)
		},
	}
}

// helperArgs returns the equal "crfs mount" command, or nil for a fake mount.
func helperArgs(args []string) ([]string, error) {
	var operands, options []string
	var switches string
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "-o" && i+1 < len(args):
			i++
			options = append(options, strings.Split(args[i], ",")...)
		case strings.HasPrefix(arg, "-") && strings.Trim(arg[1:], "sfnv") == "":
			switches += arg
		default:
			operands = append(operands, arg)
		}
	}
	if len(operands) != 2 {
		return nil, errors.New("usage: mount.crfs URLS|STORE|DIR MOUNTPOINT [-sfnv] [-o OPTIONS]")
	}
	command := []string{"crfs", "mount", sourceFlag(operands[0]), operands[0]}
	for _, option := range options {
		name, value, hasValue := strings.Cut(option, "=")
		flag := strings.ReplaceAll(name, "_", "-")
		switch {
		case name == "" || name == "comment" || strings.HasPrefix(name, "x-") || slices.Contains(passiveOptions, name):
		case name == "ro":
			command = append(command, "--read-only")
		case !slices.ContainsFunc(mountCommand().Flags, func(f cli.Flag) bool { return f.Names()[0] == flag }):
			if !strings.Contains(switches, "s") {
				return nil, fmt.Errorf("there is no mount option %q; the options are the flags of 'crfs mount'", name)
			}
		case hasValue:
			command = append(command, "--"+flag+"="+value)
		default:
			command = append(command, "--"+flag)
		}
	}
	if strings.Contains(switches, "f") {
		return nil, nil
	}
	return append(command, "--", operands[1]), nil
}

func sourceFlag(source string) string {
	if strings.Contains(source, "://") {
		return "--server"
	}
	if info, err := os.Stat(source); err == nil && info.IsDir() {
		return "--dir"
	}
	return "--store"
}
