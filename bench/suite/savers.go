package main

import (
	"embed"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
)

//go:embed programs
var programs embed.FS

var errNotInstalled = errors.New("not installed")

// saver is a real program that saves its state. It prints "saving" before the
// call, and "saved" once the file is closed.
type saver struct {
	workload string
	stream   bool // it writes through stdio
	// prepare is given the directory of the programs' sources.
	prepare func(s *suite, sources string) (saveCommand, error)
}

// saveCommand returns the command line that saves about so many bytes.
type saveCommand func(file, bytes string) []string

var savers = []saver{
	{"LAMMPS write_restart", true, (*suite).prepareLAMMPS},
	{"gfortran write", false, (*suite).prepareFortran},
	{"torch.save", false, (*suite).prepareTorch},
}

func installed(program string) error {
	_, err := exec.LookPath(program)
	if errors.Is(err, exec.ErrNotFound) {
		return fmt.Errorf("%s is %w", program, errNotInstalled)
	}
	return err
}

func (s *suite) prepareLAMMPS(sources string) (saveCommand, error) {
	return func(file, bytes string) []string {
		// Open MPI is to start no daemon and try no network.
		return []string{
			"env", "OMPI_MCA_ess_singleton_isolated=1", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self", "OMP_NUM_THREADS=1",
			"lmp", "-log", "none", "-nocite", "-in", filepath.Join(sources, "save.lmp"), "-var", "file", file, "-var", "bytes", bytes,
		}
	}, installed("lmp")
}

func (s *suite) prepareFortran(sources string) (saveCommand, error) {
	if err := installed("gfortran"); err != nil {
		return nil, err
	}
	_, err := s.output(sources, "gfortran", "-O2", "-o", "save", "save.f90")
	return func(file, bytes string) []string { return []string{filepath.Join(sources, "save"), file, bytes} }, err
}

func (s *suite) prepareTorch(sources string) (saveCommand, error) {
	if err := installed(s.python); err != nil {
		return nil, err
	}
	found, err := s.output("", s.python, "-c", "import importlib.util; print(importlib.util.find_spec('torch'))")
	if err == nil && strings.TrimSpace(found) == "None" {
		err = fmt.Errorf("torch is %w for %s; see --python", errNotInstalled, s.python)
	}
	return func(file, bytes string) []string {
		return []string{s.python, filepath.Join(sources, "save.py"), file, bytes}
	}, err
}
