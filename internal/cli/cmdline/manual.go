package cmdline

import (
	"fmt"
	"regexp"
	"runtime"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/crfs/crfs/internal/sys/release"
)

// Version describes this build.
func Version(hasVerbs bool) string {
	verbs := "with verbs"
	if !hasVerbs {
		verbs = "without verbs"
	}
	return fmt.Sprintf("%s (%s, %s/%s, %s)", release.Name(), runtime.Version(), runtime.GOOS, runtime.GOARCH, verbs)
}

// manualCommand prints the man page, so that it cannot drift from the help.
func manualCommand() *cli.Command {
	return &cli.Command{
		Name:   "manual",
		Hidden: true,
		Action: func(c *cli.Context) error {
			_, err := fmt.Fprint(c.App.Writer, manPage(c.App))
			return err
		},
	}
}

var controlLine = regexp.MustCompile(`(?m)^([.'])`)

func roff(text string) string {
	return controlLine.ReplaceAllString(strings.NewReplacer(`\`, `\e`, "-", `\-`).Replace(text), `\&$1`)
}

func manPage(app *cli.App) string {
	page := &strings.Builder{}
	fmt.Fprintf(page, ".TH %s 8\n.SH NAME\n%s \\- %s\n", strings.ToUpper(app.Name), app.Name, roff(app.Usage))
	fmt.Fprintf(page, ".SH SYNOPSIS\n.B %s\n.I command\n[flags] [operands]\n", app.Name)
	fmt.Fprintf(page, ".SH DESCRIPTION\n.nf\n%s\n.fi\n.SH COMMANDS\n", roff(app.Description))
	for _, command := range app.VisibleCommands() {
		if command.Name == "help" {
			continue
		}
		fmt.Fprintf(page, ".SS %s %s %s\n%s\n", app.Name, command.Name, roff(command.ArgsUsage), roff(command.Usage))
		fmt.Fprintf(page, ".PP\n.nf\n%s\n.fi\n", roff(command.Description))
		for _, flag := range command.VisibleFlags() {
			names, usage, _ := strings.Cut(flag.String(), "\t")
			fmt.Fprintf(page, ".TP\n.B %s\n%s\n", roff(names), roff(usage))
		}
	}
	page.WriteString(".SH EXIT STATUS\n0 success; 1 failure; 2 bad usage; 3 unreachable; 4 no checkpoint; 5 damaged; 6 busy.\n")
	return page.String()
}
