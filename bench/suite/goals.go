package main

import (
	"fmt"
	"math"

	"github.com/crfs/crfs/client"
	"github.com/crfs/crfs/internal/cli/cmdline"
)

// goal is a ratio that crfs aims for.
type goal struct {
	Measure string  `json:"measure"`
	Against string  `json:"against"`
	Ratio   float64 `json:"ratio"`
	Aim     float64 `json:"aim"`
	AtMost  bool    `json:"at_most"` // a smaller ratio is better
	Met     bool    `json:"met"`
}

// figure is a median, or zero if its stage did not run.
type figure struct {
	name  string
	value float64
}

func (s *suite) figure(target, workload string) figure {
	for _, r := range s.Results {
		if r.Target == target && r.Workload == workload {
			return figure{workload + " on " + target, r.Value}
		}
	}
	return figure{}
}

func (s *suite) bestPeer(workload string, lessIsBetter bool) (best figure) {
	for _, peer := range s.peers {
		if f := s.figure(peer.Name, workload); f.value > 0 && (best.value == 0 || f.value < best.value == lessIsBetter) {
			best = f
		}
	}
	return best
}

func (s *suite) goals() (goals []goal) {
	// A negative aim is a ratio to stay under.
	add := func(ours, theirs figure, aim float64) {
		if ours.value > 0 && theirs.value > 0 {
			g := goal{Measure: ours.name, Against: theirs.name, Ratio: ours.value / theirs.value, Aim: math.Abs(aim), AtMost: aim < 0}
			g.Met = g.Ratio >= g.Aim != g.AtMost
			goals = append(goals, g)
		}
	}
	overPeers := func(target, workload string, aim float64) {
		add(s.figure(target, workload), s.bestPeer(workload, aim < 0), aim)
	}
	over := func(target, other, workload string, aim float64) {
		add(s.figure(target, workload), s.figure(other, workload), aim)
	}
	for _, p := range libcPatterns {
		over(crfsShmRun, bareTmpfs, p.workload(), 1)
	}
	for _, p := range libcPatterns {
		overPeers(crfsTCPRun, p.workload(), p.aimOverPeers)
	}
	over(tmpfsRun, bareTmpfs, overheadWorkload, 0.95)
	for _, pattern := range loadPatterns {
		add(s.figure(crfsLimited, sharedWorkload(pattern, manyReaders)), s.figure(crfsLimited, sharedWorkload(pattern, 1)), -1.5)
	}
	overPeers(crfsTCP, "read", 2)
	overPeers(crfsTCP, lsOutside, -1)
	overPeers(crfsTCP, lsInside, -1)

	overPeers(crfsWriteback, smallWrites.workload(), 5)
	overPeers(crfsTCP, "mmap", 1)
	overPeers(crfsTCP, "storm create", 1)
	over(crfsAPI, bareTmpfs, "large", 0.8)
	over(crfsAPI, bareTmpfs, "blcr", 0.8)
	add(s.figure(crfsAPI, "fsync"), s.figure(unixSocket, "round trip"), -2)
	add(s.figure(crfsTCP, "large, 64 writers"), s.figure(crfsTCP, "large, 4 writers"), 0.8)
	add(s.figure(crfsTCP, "large, 10 GiB"), s.figure(crfsTCP, "large, 1 GiB"), 0.8)
	add(s.figure(crfsTCP, "ranges"), s.figure(crfsTCP, "large, 4 writers"), 0.8)
	add(s.figure(crfsTCP, "client's peak memory"), figure{"pool + 64 MiB", client.DefaultPoolBytes>>20 + 64}, -1)
	over(crfsMirrored, crfsUnmirrored, "large", 0.45)
	add(s.figure(crfsMirrored, "failover"), figure{"10 s", 10}, -1)
	over(crfsEncrypted, crfsPlain, "large", 0.6)

	for _, layout := range clusterLayouts {
		for _, step := range []string{" write", " restart", " drain"} {
			for _, size := range clusterSizes[1:] {
				over(clusterName(size.servers), clusterName(1), layout.workload+step, size.aim)
			}
			over(crfsApart, crfsLone, layout.workload+step, 0.8)
		}
	}
	over(localAndLazy, acrossTheLink, "checkpoint stall", -0.1)
	over(localAndLazy, loneOverShm, "checkpoint stall", -1.3)
	over(twoCopies, oneCopy, "checkpoint rate", 0.45)
	over(twoCopies, oneLink, "rebuild", -0.5)
	for _, target := range []string{nameOnTmpfs, nameOnDisk} {
		for _, workload := range []string{publishing, mapping} {
			add(s.figure(target, workload+" stands for"), figure{"200 GB/s", 200}, 1)
		}
	}
	return goals
}

func goalTable(goals []goal) string {
	rows := [][]string{{"MEASURE", "AGAINST", "RATIO", "AIM", ""}}
	for _, g := range goals {
		bound, verdict := "≥", "met"
		if g.AtMost {
			bound = "<"
		}
		if !g.Met {
			verdict = "MISSED"
		}
		rows = append(rows, []string{g.Measure, g.Against, fmt.Sprintf("%.2f", g.Ratio), fmt.Sprint(bound, " ", g.Aim), verdict})
	}
	return cmdline.Table(rows)
}
