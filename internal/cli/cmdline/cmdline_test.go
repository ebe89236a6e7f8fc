package cmdline

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestFlagsWorkOnEitherSideOfOperands(t *testing.T) {
	for line, want := range map[string]string{
		"--size 1k --json a b":   `["a" "b"] 1024 true`,
		"a b --size 1k --json":   `["a" "b"] 1024 true`,
		"a --json b --size=1KiB": `["a" "b"] 1024 true`,
		"help -size 2 h":         `["help" "h"] 2 false`,
		"a -- --json":            `["a" "--json"] 0 false`,
		"a b --size":             "usage",
		"a b --size many":        "usage",
		"a b --what":             "usage",
		"a":                      "usage",
		"a b c":                  "usage",
	} {
		got := "usage"
		app := &cli.App{Name: "test", Writer: io.Discard, Commands: []*cli.Command{{
			Name: "copy", ArgsUsage: "FROM TO", Flags: []cli.Flag{SizeFlag("size", 0, ""), JSONFlag()},
			Action: func(c *cli.Context) error {
				operands, err := Operands(c)
				if err == nil {
					got = fmt.Sprintf("%q %d %t", operands, Size(c, "size"), c.Bool("json"))
				}
				return err
			},
		}}}
		code := ExitCode(Run(app, strings.Fields("test copy "+line)))
		if got != want || (code == BadUsage) != (want == "usage") {
			t.Errorf("%s: got %s and exit code %d; want %s", line, got, code, want)
		}
	}
}
