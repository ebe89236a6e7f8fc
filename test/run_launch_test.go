package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/cli/doctor"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// expectOneFile runs the scenario that writes one file, and requires that so many bytes are intercepted.
func expectOneFile(t *testing.T, launch rig.Launch, mount *rig.Mounted, program string, intercepted int) {
	t.Helper()
	got := trafficDuring(t, mount, func() {
		expectEqual(t, "the program's end", within(t, launch, mount.Dir).Run(t, program, "one-file"), rig.Result{})
	})
	expectEqual(t, "bytes intercepted and requested", [2]int{got.intercepted, got.requested}, [2]int{intercepted, oneFileBytes - intercepted})
}

// inside returns launch behind a command that execs the rest.
func inside(launch rig.Launch, command ...string) rig.Launch {
	launch.Prefix = slices.Concat(command, launch.Prefix)
	return launch
}

func TestRunInEverySetting(t *testing.T) {
	program, run := rig.Compile(t, "scenarios.c"), rig.UnderRun(t)
	t.Run("writeback mount", func(t *testing.T) { expectOneFile(t, run, posixShmWriteback.mount(t), program, 0) })
	t.Run("static program", func(t *testing.T) {
		expectOneFile(t, run, posixShm.mount(t), rig.Compile(t, "scenarios.c", "-static"), 0)
	})
	t.Run("another clock", func(t *testing.T) {
		testenv.Root(t)
		mount := posixShm.mount(t)
		for _, seconds := range []string{"5", "-5"} {
			expectOneFile(t, inside(run, "unshare", "--time", "--fork", "--monotonic="+seconds), mount, program, 0)
		}
	})
	t.Run("under mpirun", func(t *testing.T) {
		mount := posixShm.mount(t)
		rig.Launch{}.MPIRun(t, slices.Concat([]string{"-np", "2", "-wdir", mount.Dir}, run.Prefix, []string{program, "one-file"})...)
		expectIntercepted(t, trafficOf(t, mount), 2*oneFileBytes, 2*oneFileBytes)
	})
	t.Run("around mpirun", func(t *testing.T) {
		mount := posixShm.mount(t)
		run.MPIRun(t, "-np", "2", "-wdir", mount.Dir, program, "one-file")
		expectIntercepted(t, trafficOf(t, mount), 2*oneFileBytes, 2*oneFileBytes)
	})

	user := run
	user.User = rig.Nobody
	container := inside(user, "unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc", "--net",
		"sh", "-ec", `mount --bind "$PWD" "$0"; cd "$0"; exec "$@"`, testenv.Dir(t))
	for name, mountIt := range map[string]func(t *testing.T) *rig.Mounted{
		"root's mount": func(t *testing.T) *rig.Mounted { return posixShm.mount(t, "--allow-other") },
		"their own mount": func(t *testing.T) *rig.Mounted {
			owner := rig.Launch{User: rig.Nobody}
			return owner.Mount(t, "--dir", rig.OwnedBy(t, owner, testenv.TmpfsDir(t)))
		},
	} {
		t.Run("an ordinary user on "+name, func(t *testing.T) {
			testenv.Root(t)
			mount, owner := mountIt(t), rig.Launch{User: rig.Nobody}
			if name == "root's mount" {
				check(t, os.Chmod(mount.Dir, 0o777))
			}
			for i, launch := range []rig.Launch{user, container} {
				inside(launch, "env", "-C", mount.Dir).Must(t, program, "one-file")
				stats := owner.Must(t, "crfs", "stats", "--json", "--interval=1ms", mount.Dir)
				if want := fmt.Sprintf(`"intercepted_bytes_total": %d,`, (i+1)*oneFileBytes); !strings.Contains(stats, want) {
					t.Errorf("the stats lack %s\n%s", want, stats)
				}
			}
		})
	}
}

func TestRunFollowsAShellsRedirections(t *testing.T) {
	const script = `
		big() { printf "%200000s\n" "$1"; }
		exec 3>a 4>b
		for i in 1 2 3; do big "a$i" >&3; big "b$i" >&4; echo "line $i" >&3; done
		{ big first; dd if=a bs=256k status=none; (big subshell); echo last; } >c
		big appended >>c; big over 1<>c; big replaced >b; big "old descriptor" >&4
		exec 3>&- 4>&-; exec 3>d; echo small >&3; big piped | cat >&3
		cksum a b c d`
	mount := posixShm.mount(t)
	for _, shell := range []string{"dash", "bash"} {
		want := rig.Launch{Dir: testenv.Dir(t)}.Must(t, testenv.Program(t, shell, shell), "-ec", script)
		expectIntercepted(t, trafficDuring(t, mount, func() {
			expectEqual(t, shell+"'s files", within(t, rig.UnderRun(t), mount.Dir).Must(t, shell, "-ec", script), want)
		}), 600_000, unbounded)
	}
}

func TestRunBecomesItsCommand(t *testing.T) {
	mount, run := posixShm.mount(t), rig.UnderRun(t)
	library := filepath.Join(filepath.Dir(run.Prefix[0]), "libcrfs.so")
	run.Env = []string{"LD_PRELOAD=libm.so.6"}
	nested := inside(run, run.Prefix...)
	shell := nested.Start(t, "sh", "-c", `echo $$ "$LD_PRELOAD" "$@"; grep -q libm.so /proc/$$/maps && exit 42`, "sh", "--help", "-x", "")
	expectEqual(t, "the result", shell.Wait(), rig.Result{Stdout: fmt.Sprintf("%d libm.so.6:%s --help -x \n", shell.PID(), library), Code: 42})
	expectOneFile(t, run, mount, rig.Compile(t, "scenarios.c"), oneFileBytes)

	putFile(t, mount.Path("plain"), make([]byte, oneFileBytes/3))
	if table := rig.Must(t, "crfs", "stats", "--interval=1ms", mount.Dir); !regexp.MustCompile(`intercepted share +75\.0%`).MatchString(table) {
		t.Errorf("crfs stats says:\n%s", table)
	}
	expectStatus(t, 2, "name a command", "run")
	expectStatus(t, 1, "no-such-program", "run", "no-such-program")
}

func TestRunSaysOnceThatTheLibraryIsMissing(t *testing.T) {
	mount, crfs := posixShm.mount(t), rig.CopyOfCrfs(t)+"/crfs"
	result := rig.Launch{Dir: mount.Dir}.Run(t, crfs, "run", crfs, "run", rig.Compile(t, "scenarios.c"), "one-file")
	if result.Code != 0 || strings.Count(result.Stderr, "\n") != 1 || !strings.Contains(result.Stderr, "libcrfs.so") {
		t.Errorf("it gave %+v", result)
	}
	expectIntercepted(t, trafficOf(t, mount), 0, 0)
}

func TestDoctorChecksTheLibrary(t *testing.T) {
	cc, dir := testenv.Program(t, "cc", "gcc"), rig.CopyOfCrfs(t)
	library := dir + "/libcrfs.so"
	expect := func(verdict doctor.Verdict, detail string) {
		t.Helper()
		var findings []doctor.Finding
		check(t, json.Unmarshal([]byte(rig.Launch{Bin: dir}.Run(t, "crfs", "doctor", "--json").Stdout), &findings))
		if !slices.ContainsFunc(findings, func(f doctor.Finding) bool {
			return f.Check == "library" && f.Verdict == verdict && strings.Contains(f.Detail, detail)
		}) {
			t.Errorf("no finding is %s with %q: %+v", verdict, detail, findings)
		}
	}
	expect(doctor.Warn, "exists")
	putFile(t, library, []byte("no library"))
	expect(doctor.Warn, "does not load")
	for source, detail := range map[string]string{"const int crfs_protocol = 99;": "protocol 99", "int other;": "names none"} {
		rig.Launch{Stdin: source}.Must(t, cc, "-shared", "-fPIC", "-o", library, "-xc", "-")
		expect(doctor.Warn, detail)
	}
	rig.Must(t, "cp", rig.Binary(t, "libcrfs.so"), library)
	expect(doctor.OK, library)
}
