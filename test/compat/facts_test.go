//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crfs/crfs/internal/testenv/rig"
)

// facts is what a script could rely on, one statement each. Today's programs
// may add to those of a release, and may lose none.
type facts map[string]bool

func (f facts) add(format string, args ...any) { f[fmt.Sprintf(format, args...)] = true }

func expectKept(t *testing.T, released, now facts) {
	t.Helper()
	if len(released) == 0 {
		t.Fatal("learnt nothing from the release")
	}
	for _, fact := range slices.Sorted(maps.Keys(released)) {
		if !now[fact] {
			t.Errorf("no longer true: %s", fact)
		}
	}
}

// addJSON adds the keys and types in text, and the values of the keys that
// steady matches.
func (f facts) addJSON(t *testing.T, label, text string, steady *regexp.Regexp) {
	t.Helper()
	var walk func(path string, value any)
	walk = func(path string, value any) {
		f.add("%s has %s", label, path)
		if value != nil {
			f.add("%s: %s is a %T", label, path, value)
		}
		switch value := value.(type) {
		case map[string]any:
			for key, inner := range value {
				walk(strings.TrimSuffix(path, ".")+"."+key, inner)
			}
		case []any:
			for _, inner := range value {
				walk(path+"[]", inner)
			}
		case string, float64, bool:
			if steady.MatchString(path) {
				f.add("%s: %s = %v", label, path, value)
			}
		}
	}
	var value any
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%s printed %q: %v", label, text, err)
	}
	walk(".", value)
}

// script runs commands, and keeps the facts about what they print.
type script struct {
	t      *testing.T
	launch rig.Launch
	names  map[string]string // words of a command that stand for what differs between runs
	steady *regexp.Regexp    // the JSON keys whose values are the same in every run
	facts  facts
	count  int
}

// run returns the output of a command that has to exit with code. The release
// runs every script too, which keeps the codes honest.
func (s *script) run(code int, command string) string {
	s.t.Helper()
	args := strings.Fields(command)
	for name, value := range s.names {
		for i := range args {
			args[i] = strings.ReplaceAll(args[i], name, value)
		}
	}
	result := ask(s.t, s.launch, args[0], args[1:]...)
	if result.Code != code {
		s.t.Fatalf("%s exited with %d, not %d: %s", command, result.Code, code, result.Stderr)
	}
	for name, value := range s.names {
		result.Stdout = strings.ReplaceAll(result.Stdout, value, name)
	}
	s.count++
	if slices.Contains(args, "--json") && result.Stdout != "" {
		s.facts.addJSON(s.t, fmt.Sprintf("%s (command %d)", command, s.count), result.Stdout, s.steady)
	}
	return result.Stdout
}

// monitored is the --metrics address of a program.
type monitored string

func newMonitored(t *testing.T) monitored {
	return monitored(fmt.Sprint("127.0.0.1:", rig.FreePort(t)))
}

func (m monitored) flag() string { return "--metrics=" + string(m) }

func (m monitored) get(t *testing.T, path string) (status int, body string) {
	t.Helper()
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + string(m) + path)
	check(t, err)
	text, err := io.ReadAll(response.Body)
	check(t, err)
	check(t, response.Body.Close())
	return response.StatusCode, string(text)
}

// Those of the Go runtime are not ours to keep.
var metricLine = regexp.MustCompile(`(?m)^# TYPE (crfsd?_\w+) (\w+)$`)

func (f facts) addMetrics(t *testing.T, label string, m monitored) {
	t.Helper()
	_, page := m.get(t, "/metrics")
	metrics := metricLine.FindAllStringSubmatch(page, -1)
	if len(metrics) == 0 {
		t.Fatalf("%s has no metrics: %s", label, page)
	}
	for _, metric := range metrics {
		f.add("%s has the %s %s", label, metric[2], metric[1])
	}
	status, _ := m.get(t, "/healthz")
	f.add("%s answers /healthz with %d", label, status)
}
