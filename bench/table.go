package bench

import (
	"fmt"
	"slices"

	"github.com/crfs/crfs/internal/cli/cmdline"
)

// Table lays results out for a terminal.
func Table(results []Result) string {
	rows := [][]string{{"WORKLOAD", "TARGET", "MEDIAN", "RANGE", "STALL s", "DURABLE s", "CPU s/GiB"}}
	for _, r := range results {
		rows = append(rows, []string{
			r.Workload, r.Target, fmt.Sprintf("%.1f %s", r.Value, r.Unit), fmt.Sprintf("%.0f-%.0f", slices.Min(r.Rounds), slices.Max(r.Rounds)),
			optional(r.StallSeconds), optional(r.DurableSeconds), optional(r.CPUSecondsPerGiB),
		})
	}
	return cmdline.Table(rows)
}

func optional(value float64) string {
	if value == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2f", value)
}
