package rig

import (
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

// MPIRun runs a job on this host alone, and returns its output.
func (l Launch) MPIRun(t testing.TB, args ...string) string {
	t.Helper()
	l.Env = append(slices.Clip(l.Env), "OMP_NUM_THREADS=1", "TMPDIR="+testenv.Dir(t))
	options := strings.Fields(`--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1
		--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo`)
	return l.Must(t, testenv.Program(t, "mpirun", "openmpi-bin"), append(options, args...)...)
}
