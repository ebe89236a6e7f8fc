package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv/rig"
)

const endOfBlock = "end-of-a-block-of-the-page"

// page is the sh blocks of a page in docs. The lines of a text block must be
// printed, in order, by the sh block before it.
type page struct {
	commands []string
	expected [][]string // for each block of commands
}

func readPage(t *testing.T, name string) (p page) {
	text, err := os.ReadFile(filepath.Join(rig.SourceRoot(t), "docs", name))
	check(t, err)
	for _, block := range regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$").FindAllStringSubmatch(string(text), -1) {
		switch language, text := block[1], block[2]; {
		case language == "sh":
			p.commands, p.expected = append(p.commands, text), append(p.expected, nil)
		case language == "text" && len(p.commands) > 0:
			p.expected[len(p.expected)-1] = strings.Split(strings.TrimSpace(text), "\n")
		default:
			t.Fatalf("this block is neither commands nor their output:\n%s", block[0])
		}
	}
	if len(p.commands) == 0 {
		t.Fatalf("%s has no commands", name)
	}
	return p
}

func (p page) script() string { return strings.Join(p.commands, "echo "+endOfBlock+"\n") }

// expectOutput compares what the script printed with the page, both as seen through blur.
func (p page) expectOutput(t *testing.T, stdout string, blur func(string) string) {
	t.Helper()
	outputs := strings.Split(stdout, endOfBlock+"\n")
	if len(outputs) != len(p.commands) {
		t.Fatalf("%d of %d blocks ran:\n%s", len(outputs), len(p.commands), stdout)
	}
	for i, output := range outputs {
		printed := strings.Split(output, "\n")
		for _, line := range p.expected[i] {
			at := slices.IndexFunc(printed, func(got string) bool { return blur(got) == blur(line) })
			if at < 0 {
				t.Fatalf("%sdid not print %q in its place, but:\n%s", p.commands[i], line, output)
			}
			printed = printed[at+1:]
		}
	}
}
