package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/doctor"
	"github.com/crfs/crfs/internal/rpc/fabric/verbs"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func expectFinding(t *testing.T, launch rig.Launch, name string, verdict doctor.Verdict, pattern string) {
	t.Helper()
	var findings []doctor.Finding
	check(t, json.Unmarshal([]byte(launch.Run(t, "crfs", "doctor", "--json").Stdout), &findings))
	if !slices.ContainsFunc(findings, func(f doctor.Finding) bool {
		return f.Check == name && f.Verdict == verdict && regexp.MustCompile(pattern).MatchString(f.Detail)
	}) {
		t.Errorf("with %v %v, want %s to be %s with %q: %+v", launch.Env, launch.Prefix, name, verdict, pattern, findings)
	}
}

func TestDoctorTellsWhichAdaptersCanBeUsed(t *testing.T) {
	testenv.Require(t, verbs.Built, "install libibverbs-dev and librdmacm-dev")
	dir, standIn := testenv.Dir(t), rig.Compile(t, "adapters.c", "-shared", "-fPIC")
	for _, name := range []string{"libibverbs.so.1", "librdmacm.so.1"} {
		check(t, os.Symlink(standIn, filepath.Join(dir, name)))
	}
	for _, c := range []struct {
		env     string
		verdict doctor.Verdict
		pattern string
	}{
		{"ADAPTER=mlx5_0", doctor.OK, "^mlx5_0$"},
		{"ADAPTER=mlx5_0 CRFS_RDMA_WINDOWS=off", doctor.OK, "without memory windows"},
		{"ADAPTER=bnxt_re0", doctor.OK, "without memory windows"},
		{"ADAPTER=cxgb4_0", doctor.Warn, "iWARP.*cannot use"},
		{"ADAPTER=efa_0", doctor.Warn, "neither InfiniBand nor RoCE.*cannot use"},
		{"CRFS_RDMA_TOS=256", doctor.Warn, `CRFS_RDMA_TOS is "256"`},
		{"CRFS_RDMA_RELAXED_ORDERING=no", doctor.Warn, "give on or off"},
	} {
		expectFinding(t, rig.Launch{Env: append(strings.Fields(c.env), "LD_LIBRARY_PATH="+dir)}, "rdma", c.verdict, c.pattern)
	}
}

func TestAContainersRootIsHeldToTheLockedMemoryLimit(t *testing.T) {
	testenv.Root(t)
	const limited = "prlimit --memlock=65536"
	expectFinding(t, rig.Launch{Prefix: strings.Fields(limited)}, "memlock", doctor.OK, "no limit")
	expectFinding(t, rig.Launch{Prefix: strings.Fields(limited + " unshare --map-root-user")}, "memlock", doctor.Warn, "too little to use RDMA")
}

// Only "make test-old-kernel" reaches the refusal.
func TestDoctorNamesAMappingThatTheKernelRefuses(t *testing.T) {
	mount := posixShm.mount(t)
	putFile(t, mount.Path("f"), make([]byte, 4096))
	mapped(t, openAt(t, mount.Path("f"), os.O_RDONLY), 4096, unix.PROT_READ, unix.MAP_SHARED)
	memory, err := unix.Mmap(int(openAt(t, mount.Path("f"), os.O_RDWR).Fd()), 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err == nil {
		check(t, unix.Munmap(memory))
		return
	}
	t.Log("the kernel refuses it:", err)
	expectErrno(t, "mmap", err, unix.ENODEV)
	expectFinding(t, rig.Launch{}, "kernel", doctor.Warn, "shared mappings")
}
