package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

const lammpsStart = `
units lj
lattice fcc 0.8442
region box block 0 10 0 10 0 10
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 3.0 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix 1 all nve
run 20
write_restart %s
`

const lammpsResume = `
read_restart %s
fix 1 all nve
thermo 10
thermo_style custom step temp epair etotal press
thermo_modify format float %%.15g
run 20
`

// LAMMPSWrite runs a two-rank simulation that ends by writing a restart. A
// name with % gives a file per rank, and one that ends in .mpiio uses MPI-IO.
// If rankDirs are given, each rank starts in its own.
func LAMMPSWrite(t testing.TB, restart string, rankDirs ...string) {
	t.Helper()
	Launch{}.LAMMPSWrite(t, restart, rankDirs...)
}

// LAMMPSWrite starts mpirun as l says.
func (l Launch) LAMMPSWrite(t testing.TB, restart string, rankDirs ...string) {
	t.Helper()
	l.lammps(t, fmt.Sprintf(lammpsStart, restart), rankDirs)
}

var thermoTable = regexp.MustCompile(`(?s)Step +Temp[^\n]*\n(.*?)\nLoop time`)

// LAMMPSResume resumes from a restart, and returns the thermodynamic output.
func LAMMPSResume(t testing.TB, restart string, rankDirs ...string) string {
	t.Helper()
	output := Launch{}.lammps(t, fmt.Sprintf(lammpsResume, restart), rankDirs)
	table := thermoTable.FindStringSubmatch(output)
	if table == nil || strings.Count(table[1], "\n") != 2 {
		t.Fatalf("LAMMPS did not print three rows:\n%s", output)
	}
	return table[1]
}

func (l Launch) lammps(t testing.TB, script string, rankDirs []string) string {
	t.Helper()
	lmp, scratch := testenv.Program(t, "lmp", "lammps"), testenv.Dir(t)
	input := filepath.Join(scratch, "in.melt")
	if err := os.WriteFile(input, []byte(script), 0o644); err != nil {
		t.Fatal(err)
	}
	if rankDirs == nil {
		rankDirs = []string{scratch, scratch}
	}
	var args []string
	for _, dir := range rankDirs {
		args = append(args, "-np", "1", "-wdir", dir, lmp, "-log", "none", "-in", input, ":")
	}
	return l.MPIRun(t, args[:len(args)-1]...)
}

// MPIRun runs a job on this host alone, and returns its output.
func (l Launch) MPIRun(t testing.TB, args ...string) string {
	t.Helper()
	l.Env = append(slices.Clip(l.Env), "OMP_NUM_THREADS=1", "TMPDIR="+testenv.Dir(t))
	options := strings.Fields(`--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1
		--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo`)
	return l.Must(t, testenv.Program(t, "mpirun", "openmpi-bin"), append(options, args...)...)
}
