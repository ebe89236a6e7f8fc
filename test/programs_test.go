package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// crashAll kills the server and both nodes, and starts them again.
func (c twoNodes) crashAll() {
	c.a.Kill()
	c.b.Kill()
	c.server.Restart()
	c.a.Remount()
	c.b.Remount()
}

// crashable does not keep new locks waiting long for nodes that were killed.
var crashable = rig.ServerOptions{Args: []string{"--grace=1s"}}

func TestLAMMPSRestartsThroughMPIIOWithRanksOnTwoMounts(t *testing.T) {
	const restart = "melt.restart.mpiio"
	c, local := newTwoNodes(t, crashable), testenv.Dir(t)
	writeLAMMPS(t, restart, local, local)
	writeLAMMPS(t, restart, c.a.Dir, c.b.Dir)
	for _, node := range []*rig.Mounted{c.a, c.b} {
		if written := statsOf(t, node.Dir)["written_bytes_total"].Value; written < 100_000 {
			t.Errorf("one node wrote only %v bytes", written)
		}
	}
	expectRingsIfUnderRun(t, c.a, c.b)
	c.crashAll()
	if got, want := resumeLAMMPS(t, restart, c.b.Dir, c.a.Dir), resumeLAMMPS(t, restart, local, local); got != want {
		t.Errorf("from crfs:\n%s\nfrom a local directory:\n%s", got, want)
	}
}

// h5pyJob checks the steps that a file holds, and adds one more.
const h5pyJob = `
import sys, h5py, numpy
def weights(step): return numpy.random.default_rng(step).random((300, 1000))
with h5py.File(sys.argv[1], "a") as f:
    step = len(f)
    for earlier in range(step):
        assert (f[str(earlier)][...] == weights(earlier)).all() and f[str(earlier)].attrs["step"] == earlier
    f.create_dataset(str(step), data=weights(step), chunks=(30, 100)).attrs["step"] = step
    print(step)
`

func TestH5pyResumesOnEitherNode(t *testing.T) {
	const python = "/usr/bin/python3"
	testenv.Require(t, exec.Command(python, "-c", "import h5py").Run() == nil, "install python3-h5py")
	c := newTwoNodes(t, crashable, "--writeback")
	for i, node := range []*rig.Mounted{c.a, c.b, c.a, c.b} {
		if i == 3 {
			expectRingsIfUnderRun(t, c.a, c.b)
			c.crashAll()
		}
		if got := rig.Must(t, python, "-c", h5pyJob, node.Path("state.h5")); got != string(rune('0'+i))+"\n" {
			t.Fatalf("run %d resumed at step %q", i, got)
		}
		awaitReleases(t, node) // HDF5 does not wait for the last run's lock
	}
}

func TestFioVerifiesAfterACrash(t *testing.T) {
	fio, c := testenv.Program(t, "fio", "fio"), newTwoNodes(t, crashable)
	run := func(dir, phase string) {
		rig.Must(t, fio, strings.Fields("--directory="+dir+" --size=8M --verify=crc32c --verify_state_save=0 --verify_fatal=1 --end_fsync=1 "+phase+`
			--name=sequential --rw=write --bs=1M
			--name=unaligned --rw=randwrite --bs=47008 --numjobs=2
			--name=direct --rw=randwrite --bs=16k --direct=1 --ioengine=libaio --iodepth=8
			--name=synced --rw=randwrite --bs=64k --sync=1
			--name=mapped --rw=randwrite --bs=8k --ioengine=mmap`)...)
	}
	run(c.a.Dir, "--do_verify=1")
	expectRingsIfUnderRun(t, c.a)
	c.crashAll()
	run(c.b.Dir, "--verify_only")
}

// oddities adds what a source tree lacks.
const oddities = `
ln -s ../nowhere dangling; echo twice >linked; ln linked link; mkfifo fifo; mkdir -m 3750 special
truncate -s 3M sparse; echo end >>sparse; touch -d '2001-02-03 04:05:06.123456789' "$(printf 'caf\351\n')"
setfattr -n user.note -v kept linked; chmod 4511 linked; chown 123:456 sparse; chmod 555 .
`

func TestArchiversCopyASourceTree(t *testing.T) {
	testenv.Root(t)
	testenv.Program(t, "rsync", "rsync")
	testenv.Program(t, "setfattr", "attr")
	c, source := newTwoNodes(t, crashable), filepath.Join(testenv.Dir(t), "tree")
	rig.Must(t, "cp", "-a", filepath.Join(rig.SourceRoot(t), "internal"), source)
	rig.Launch{Dir: source}.Must(t, "sh", "-ec", oddities)
	describe := func(dir string) string {
		return rig.Launch{Dir: dir}.Must(t, "sh", "-ec", `export LC_ALL=C
			find . -printf '%p %y %m %U %G %T@ %l\n' ! -type d -printf '%p %s %n\n' | sort
			find . -type f -exec cksum {} + | sort; getfattr -d linked`)
	}
	copiers := map[string]string{
		"tar":   `mkdir "$1"; tar --format=posix --xattrs -cSf - . | tar --xattrs -xpf - -C "$1"`,
		"cp":    `cp -a . "$1"`,
		"rsync": `rsync -aHXS --modify-window=-1 ./ "$1"`,
	}
	for name, script := range copiers {
		rig.Launch{Dir: source}.Must(t, "bash", "-eo", "pipefail", "-c", script, name, c.a.Path(name))
	}
	c.crashAll()
	want := strings.Split(describe(source), "\n")
	for name := range copiers {
		got := strings.Split(describe(c.b.Path(name)), "\n")
		for i := range want {
			if i >= len(got) || got[i] != want[i] {
				t.Fatalf("the copy by %s has %q where the source has %q", name, got[min(i, len(got)-1)], want[i])
			}
		}
	}
}
