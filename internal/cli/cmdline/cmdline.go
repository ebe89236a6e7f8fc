// Package cmdline is what crfs and crfsd share above urfave/cli: flags on either
// side of a path, one-line errors, exit codes, logging and generated manuals.
package cmdline

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/cli/size"
)

const completionFlag = "--generate-bash-completion"

// Run runs app, prints any error as one line, and returns the exit code.
func Run(app *cli.App, args []string) int {
	app.EnableBashCompletion = true
	app.DisableSliceFlagSeparator = true // a path may hold a comma
	app.ExitErrHandler = func(*cli.Context, error) {}
	app.OnUsageError = onUsageError
	app.Action = noSuchCommand
	app.Commands = append(app.Commands, manualCommand())
	for _, command := range app.Commands {
		command.OnUsageError = onUsageError
		command.HideHelpCommand = true // or a directory could not be called "help"
	}
	args, err := flagsFirst(app, args)
	if err == nil {
		logs := new(repeats)
		err = app.RunContext(context.WithValue(context.Background(), repeatsKey{}, logs), args)
		logs.close()
	}
	if _, fromLibrary := err.(cli.ExitCoder); fromLibrary { //nolint:errorlint // only the library's come unwrapped
		err = usageError(app.Name, err)
	}
	if err != nil && !errors.Is(err, errReported) {
		fmt.Fprintf(os.Stderr, "%s: %s\n", app.Name, strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	return int(CodeOf(err))
}

func onUsageError(c *cli.Context, err error, _ bool) error {
	return usageError(c.Command.HelpName, err)
}

func noSuchCommand(c *cli.Context) error {
	if c.NArg() > 0 {
		return usageError(c.App.Name, fmt.Errorf("there is no command %q", c.Args().First()))
	}
	return errors.Join(cli.ShowAppHelp(c), Usage(errors.New("name a command")))
}

// flagsFirst moves a command's flags ahead of its operands, where the parser
// looks for them.
func flagsFirst(app *cli.App, args []string) ([]string, error) {
	if len(args) < 3 || app.Command(args[1]) == nil || app.Command(args[1]).SkipFlagParsing || args[len(args)-1] == completionFlag {
		return args, nil
	}
	flags, operands := slices.Clone(args[:2]), []string{"--"}
	for i := 2; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "--":
			return slices.Concat(flags, operands, args[i+1:]), nil
		case len(arg) < 2 || arg[0] != '-':
			operands = append(operands, arg)
		case arg == "--help" || arg == "-h":
			return append(flags[:2], arg), nil
		case !takesValue(app.Command(args[1]), strings.TrimLeft(arg, "-")):
			flags = append(flags, arg)
		case i+1 == len(args):
			return nil, usageError(app.Name+" "+args[1], fmt.Errorf("%s needs a value", arg))
		default:
			flags = append(flags, arg, args[i+1])
			i++
		}
	}
	return append(flags, operands...), nil
}

func takesValue(command *cli.Command, name string) bool {
	return slices.ContainsFunc(command.Flags, func(flag cli.Flag) bool {
		documented, ok := flag.(cli.DocGenerationFlag)
		return ok && documented.TakesValue() && slices.Contains(flag.Names(), name)
	})
}

// Operands returns the command's operands, which must be those that its
// ArgsUsage names.
func Operands(c *cli.Context) ([]string, error) {
	want := strings.Fields(c.Command.ArgsUsage)
	switch {
	case c.NArg() < len(want):
		return nil, usageError(c.Command.HelpName, fmt.Errorf("%s is missing", want[c.NArg()]))
	case c.NArg() > len(want):
		return nil, usageError(c.Command.HelpName, fmt.Errorf("%q is one operand too many", c.Args().Get(len(want))))
	case slices.Contains(c.Args().Slice(), ""):
		return nil, usageError(c.Command.HelpName, errors.New("an operand is empty"))
	}
	return c.Args().Slice(), nil
}

// SizeFlag returns a flag that takes a size; fallback is its default.
func SizeFlag(name string, fallback size.Bytes, usage string) cli.Flag {
	flag := &cli.GenericFlag{Name: name, Value: &fallback, Usage: usage}
	if fallback == 0 {
		flag.DefaultText = "none"
	}
	return flag
}

// Size returns the value of a SizeFlag.
func Size(c *cli.Context, name string) size.Bytes { return *c.Generic(name).(*size.Bytes) }

// JSONFlag returns the flag that asks for output fit for a program.
func JSONFlag() cli.Flag { return &cli.BoolFlag{Name: "json", Usage: "print JSON"} }

// PrintJSON writes value to the command's output.
func PrintJSON[T any](c *cli.Context, value T) error {
	encoder := json.NewEncoder(c.App.Writer)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// Print writes value as JSON if the command was given JSONFlag, and otherwise text.
func Print[T any](c *cli.Context, value T, text string) error {
	if c.Bool("json") {
		return PrintJSON(c, value)
	}
	_, err := fmt.Fprint(c.App.Writer, text)
	return err
}

// LogFlags returns the flags that Logger reads.
func LogFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "log-level", Value: "info", Usage: "log from `LEVEL` up: debug, info, warn or error"},
		&cli.BoolFlag{Name: "log-json", Usage: "log JSON instead of text"},
	}
}

// Logger returns a logger that writes to standard error, and summarises repeats.
// The command must be under Run.
func Logger(c *cli.Context) (*slog.Logger, error) {
	var level slog.Level
	if level.UnmarshalText([]byte(c.String("log-level"))) != nil {
		return nil, Usage(fmt.Errorf("%q is not a log level; use debug, info, warn or error", c.String("log-level")))
	}
	options := &slog.HandlerOptions{Level: level}
	var handler slog.Handler = slog.NewTextHandler(os.Stderr, options)
	if c.Bool("log-json") {
		handler = slog.NewJSONHandler(os.Stderr, options)
	}
	return slog.New(summariser{Handler: handler, repeats: c.Context.Value(repeatsKey{}).(*repeats)}), nil
}
