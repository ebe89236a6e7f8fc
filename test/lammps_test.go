package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestLAMMPSResumesAfterEverythingIsKilled(t *testing.T) {
	const restart = "melt.%.restart"
	local := filepath.Join(testenv.Dir(t), restart)
	writeLAMMPS(t, local)
	want := resumeLAMMPS(t, local)

	for _, source := range []string{"embedded", "shm", "tcp"} {
		t.Run(source, func(t *testing.T) {
			store := filepath.Join(testenv.Dir(t), "store")
			args := []string{"--store", store, "--size", "64M"}
			var server *rig.Server
			if source != "embedded" {
				server = rig.Serve(t, rig.ServerOptions{Store: store, Size: "64M"})
				args = []string{"--server", server.URL(source)}
			}
			mount := rig.Mount(t, args...)
			writeLAMMPS(t, mount.Path(restart))

			mount.Kill()
			if server != nil {
				server.Restart()
			}
			mount.Remount()
			if got := resumeLAMMPS(t, mount.Path(restart)); got != want {
				t.Errorf("from crfs:\n%s\nfrom a local directory:\n%s", got, want)
			}
		})
	}
}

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

// writeLAMMPS runs a two-rank simulation that ends by writing a restart. A
// name with % gives a file per rank, and one that ends in .mpiio uses MPI-IO.
// If rankDirs are given, each rank starts in its own.
func writeLAMMPS(t testing.TB, restart string, rankDirs ...string) {
	t.Helper()
	writeLAMMPSBy(t, rig.Launch{}, restart, rankDirs...)
}

// writeLAMMPSBy starts mpirun as l says.
func writeLAMMPSBy(t testing.TB, l rig.Launch, restart string, rankDirs ...string) {
	t.Helper()
	lammps(t, l, fmt.Sprintf(lammpsStart, restart), rankDirs)
}

var thermoTable = regexp.MustCompile(`(?s)Step +Temp[^\n]*\n(.*?)\nLoop time`)

// resumeLAMMPS resumes from a restart, and returns the thermodynamic output.
func resumeLAMMPS(t testing.TB, restart string, rankDirs ...string) string {
	t.Helper()
	output := lammps(t, rig.Launch{}, fmt.Sprintf(lammpsResume, restart), rankDirs)
	table := thermoTable.FindStringSubmatch(output)
	if table == nil || strings.Count(table[1], "\n") != 2 {
		t.Fatalf("LAMMPS did not print three rows:\n%s", output)
	}
	return table[1]
}

func lammps(t testing.TB, l rig.Launch, script string, rankDirs []string) string {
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
