package main

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

func TestTheLibcProgramCatchesWrongFiles(t *testing.T) {
	s := &suite{ctx: t.Context(), bin: testenv.Dir(t)}
	sources, err := filepath.Glob("../libc/*.c")
	if err == nil {
		_, err = s.output("", append([]string{testenv.Program(t, "gcc", "gcc"), "-D_GNU_SOURCE", "-o", s.program("bench-libc")}, sources...)...)
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, p := range libcPatterns {
		job := libcJob{pattern: p.name, dir: testenv.TmpfsDir(t), ranks: 2, shareBytes: 1<<20 + 1}
		if stall, end, err := s.timeLibc(s.libcCommand("write", job)); err != nil || stall <= 0 || end < stall {
			t.Fatalf("%s: %v s, %v s, %v", p.name, stall, end, err)
		}
		path := filepath.Join(job.dir, "0")
		right, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		flipped := slices.Clone(right)
		flipped[job.shareBytes-1] ^= 1
		for name, data := range map[string][]byte{"right": right, "flipped": flipped, "short": right[:job.shareBytes-1]} {
			if err := os.WriteFile(path, data, 0o600); err != nil {
				t.Fatal(err)
			}
			checks := [][]string{s.libcCommand("verify", job), s.libcCommand("restart", job)}
			for _, pattern := range loadPatterns {
				if load := job; p == largeWrites {
					load.pattern = pattern
					checks = append(checks, s.libcCommand("load", load))
				}
			}
			for _, argv := range checks {
				if _, err := s.output("", argv...); (err == nil) != (name == "right") {
					t.Errorf("%q of the %s file: %v", argv[1:3], name, err)
				}
			}
		}
	}
}
