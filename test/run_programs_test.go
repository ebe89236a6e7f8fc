package e2e

import (
	"path/filepath"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// expectSameFiles has write fill a local directory, and one on a mount both without
// and with the library. It returns the traffic of the last two.
func expectSameFiles(t *testing.T, write func(launch rig.Launch)) (without, with traffic) {
	t.Helper()
	mount, local := posixShm.mount(t), rig.Launch{Dir: testenv.Dir(t)}
	write(local)
	want := namesIn(t, local.Dir)
	if len(want) == 0 {
		t.Fatal("it wrote no file")
	}
	compare := func(launch rig.Launch) traffic {
		launch = within(t, launch, mount.Dir)
		got := trafficDuring(t, mount, func() { write(launch) })
		rig.Must(t, "diff", "-r", local.Dir, launch.Dir)
		return got
	}
	without, with = compare(rig.Launch{}), compare(rig.UnderRun(t))
	expectIntercepted(t, without, 0, 0)
	t.Logf("without the library %+v, with it %+v", without, with)
	return without, with
}

func TestRunChangesNoByteOfLAMMPS(t *testing.T) {
	restart := func(name string) func(rig.Launch) {
		return func(launch rig.Launch) { writeLAMMPSBy(t, launch, name, launch.Dir, launch.Dir) }
	}
	if without, with := expectSameFiles(t, restart("melt.%.restart")); with.requests >= without.requests {
		t.Errorf("its streams took %d requests with the library, and %d without", with.requests, without.requests)
	}
	_, with := expectSameFiles(t, restart("melt.restart.mpiio"))
	expectIntercepted(t, with, 100_000, unbounded)
}

func TestRunChangesNoByteOfFortranOrCPlusPlus(t *testing.T) {
	for compiler, source := range map[string]string{"gfortran": "checkpoint.f90", "g++": "checkpoint.cpp"} {
		t.Run(compiler, func(t *testing.T) {
			program := testenv.Dir(t) + "/checkpoint"
			rig.Must(t, testenv.Program(t, compiler, compiler), "-o", program, filepath.Join(rig.SourceRoot(t), "test/testdata", source))
			without, with := expectSameFiles(t, func(launch rig.Launch) { launch.Must(t, program) })
			expectIntercepted(t, with, without.requested*3/4, unbounded)
		})
	}
}
