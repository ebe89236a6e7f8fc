package main

import (
	"fmt"
	"html"
	"slices"
	"strings"

	"github.com/crfs/crfs/bench"
)

// The chart's layout, in pixels.
const (
	chartWidth  = 900
	titleHeight = 56
	labelWidth  = 170
	barWidth    = 230
	rowHeight   = 20
)

// The chart has a column for what is in memory, and one for what is durable.
var (
	inMemory = []string{crfsShmRun, crfsShm, bareTmpfs}
	// These would crowd the second, where peers go by any name.
	notCharted = []string{crfsWriteback, bareDisk, directDisk}
)

// chart draws a row of two panels for each pattern of writing, and one for restarts.
func chart(r report) string {
	body, top := &strings.Builder{}, titleHeight
	bars := func(workload string, memory bool) []bench.Result {
		return slices.DeleteFunc(slices.Clone(r.Results), func(result bench.Result) bool {
			return result.Workload != workload || slices.Contains(inMemory, result.Target) != memory || slices.Contains(notCharted, result.Target)
		})
	}
	row := func(panels ...panel) {
		height := 0
		for column, p := range panels {
			if len(p.bars) > 0 {
				fmt.Fprintf(body, "<g transform=\"translate(%d %d)\">\n%s</g>\n", column*chartWidth/2, top, p.draw())
				height = max(height, (len(p.bars)+2)*rowHeight)
			}
		}
		top += height
	}
	for _, p := range libcPatterns {
		title := p.name + ": " + p.title
		row(panel{title + ", in memory", bars(p.workload(), true)}, panel{title + ", durable on a disk", bars(p.workload(), false)})
	}
	row(panel{"cold restart by read, from a disk", bars("read", false)}, panel{"cold restart by mmap, from a disk", bars("mmap", false)})
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="12" fill="#222">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="10" y="22" font-size="15" font-weight="bold">MiB/s of an unmodified program with four ranks (each panel has its own scale)</text>
<text x="10" y="40" fill="#666">Client and server share %[3]s</text>
%[4]s</svg>
`, chartWidth, top, html.EscapeString(r.Machine), body)
}

type panel struct {
	title string
	bars  []bench.Result
}

func (p panel) draw() string {
	longest := 0.0
	for _, bar := range p.bars {
		longest = max(longest, bar.Value)
	}
	svg := &strings.Builder{}
	fmt.Fprintf(svg, "<text x=\"10\" y=\"14\" font-weight=\"bold\">%s</text>\n", p.title)
	for row, bar := range p.bars {
		colour, top, width := "#9aa3ad", (row+1)*rowHeight+2, bar.Value/longest*barWidth
		switch {
		case strings.HasPrefix(bar.Target, "crfs run"):
			colour = "#1769c2"
		case strings.HasPrefix(bar.Target, "crfs"):
			colour = "#8fb8e6"
		}
		fmt.Fprintf(svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth, top+12, html.EscapeString(bar.Target))
		fmt.Fprintf(svg, `<rect x="%d" y="%d" width="%.1f" height="15" fill="%s"/>`, labelWidth+6, top, width, colour)
		fmt.Fprintf(svg, "<text x=\"%.1f\" y=\"%d\">%.0f</text>\n", labelWidth+10+width, top+12, bar.Value)
	}
	return svg.String()
}
