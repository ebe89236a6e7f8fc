package rig

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

func hasCompiler() bool {
	_, err := exec.LookPath("cc")
	return err == nil
}

func buildLibrary(dir string, variables ...string) error {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return fmt.Errorf("find the source: %w", err)
	}
	build := exec.Command("make", append([]string{"library", "BIN=" + dir}, variables...)...)
	build.Dir = filepath.Dir(strings.TrimSpace(string(module)))
	if output, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build the library: %w\n%s", err, output)
	}
	return nil
}

// CopyOfCrfs returns a directory that holds crfs, and no library.
func CopyOfCrfs(t testing.TB) string {
	t.Helper()
	dir := testenv.Dir(t)
	Must(t, "cp", Binary(t, "crfs"), dir)
	return dir
}

// UnderRun returns what starts programs by "crfs run". With cflags, it has a
// library of its own that is built with them.
func UnderRun(t testing.TB, cflags ...string) Launch {
	t.Helper()
	testenv.Require(t, hasCompiler(), "install gcc")
	crfs := Binary(t, "crfs")
	if len(cflags) > 0 {
		dir := CopyOfCrfs(t)
		if err := buildLibrary(dir, "CFLAGS="+strings.Join(cflags, " ")); err != nil {
			t.Fatal(err)
		}
		crfs = filepath.Join(dir, "crfs")
	}
	return Launch{Prefix: []string{crfs, "run"}}
}

// Compile builds a C program from test/testdata, and returns its path.
func Compile(t testing.TB, source string, cflags ...string) string {
	t.Helper()
	program := filepath.Join(testenv.Dir(t), strings.TrimSuffix(source, ".c"))
	Must(t, testenv.Program(t, "cc", "gcc"), slices.Concat(cflags,
		[]string{"-std=gnu11", "-D_GNU_SOURCE", "-pthread", "-o", program, filepath.Join(SourceRoot(t), "test/testdata", source)})...)
	return program
}
