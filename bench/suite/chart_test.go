package main

import (
	"strings"
	"testing"

	"github.com/crfs/crfs/bench"
)

func TestTheChartKeepsMemoryApartFromWhatIsDurable(t *testing.T) {
	const left, right = "in memory", "durable on a disk"
	for target, want := range map[string]string{
		crfsShmRun: left, crfsShm: left, bareTmpfs: left, crfsTCPRun: right, crfsTCP: right, "a peer": right,
	} {
		svg := chart(report{Results: []bench.Result{{Target: target, Workload: largeWrites.workload(), Value: 1}}})
		if !strings.Contains(svg, ">"+target+"<") || !strings.Contains(svg, want) || strings.Count(svg, "<g ") != 1 {
			t.Errorf("%s is not shown just %s:\n%s", target, want, svg)
		}
	}
}
