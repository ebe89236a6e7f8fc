package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/crfs/crfs/bench"
)

// report is everything that one run measured.
type report struct {
	Machine string         `json:"machine"`
	Shrink  int64          `json:"shrink"` // sizes were divided by this
	Results []bench.Result `json:"results"`
	Goals   []goal         `json:"goals"`
	Stages  []stageOutcome `json:"stages"`
	Notes   []string       `json:"notes,omitempty"`
}

type stageOutcome struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
	Error   string  `json:"error,omitempty"`
}

func (o stageOutcome) String() string {
	if o.Error != "" {
		return fmt.Sprintf("Stage %s FAILED after %.0f s: %s", o.Name, o.Seconds, o.Error)
	}
	return fmt.Sprintf("Stage %s took %.0f s", o.Name, o.Seconds)
}

func (r report) text() string {
	lines := []string{r.Machine, "", bench.Table(r.Results), goalTable(r.Goals)}
	for _, outcome := range r.Stages {
		lines = append(lines, outcome.String())
	}
	return strings.Join(append(lines, r.Notes...), "\n") + "\n"
}

func (r report) save(dir string) error {
	encoded, err := json.MarshalIndent(r, "", "  ")
	return errors.Join(err, os.MkdirAll(dir, 0o755),
		os.WriteFile(filepath.Join(dir, "results.json"), append(encoded, '\n'), 0o644),
		os.WriteFile(filepath.Join(dir, "results.txt"), []byte(r.text()), 0o644),
		os.WriteFile(filepath.Join(dir, "chart.svg"), []byte(chart(r)), 0o644))
}
