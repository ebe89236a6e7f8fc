package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestQuotasAndRemovedCheckpointsOnEveryKindOfServer(t *testing.T) {
	testenv.Root(t)
	for name, serve := range map[string]func(*testing.T, rig.ServerOptions) *rig.Server{
		"alone": func(t *testing.T, options rig.ServerOptions) *rig.Server { return rig.Serve(t, options) },
		"a pair": func(t *testing.T, options rig.ServerOptions) *rig.Server {
			primary, _, _ := localPair(t, "tcp", testenv.TmpfsDir, options)
			return primary.Server
		},
		"a cluster": func(t *testing.T, options rig.ServerOptions) *rig.Server {
			return rig.ServeCluster(t, options, rig.ServerOptions{}, rig.ServerOptions{}).Name()
		},
	} {
		t.Run(name, func(t *testing.T) {
			config := testenv.Dir(t) + "/crfsd.toml"
			check(t, os.WriteFile(config, fmt.Appendf(nil, `
drain = { location = %q }
[[export]]
user_quota = { bytes = "2M", files = 20 }
users = { 1001 = { bytes = "8M" } }
`, testenv.Dir(t)), 0o600))
			server := serve(t, rig.ServerOptions{Size: "64M", SquashRoot: true, Args: []string{"--config", config}})
			useAsTwoUsers(t, rig.Mount(t, "--server", server.URL("tcp"), "--allow-other"))
		})
	}
}

func useAsTwoUsers(t *testing.T, mount *rig.Mounted) {
	ann, bob := rig.Launch{User: &syscall.Credential{Uid: 1000, Gid: 1000}}, rig.Launch{User: &syscall.Credential{Uid: 1001, Gid: 1001}}
	data, job := testenv.Bytes(1, 3<<20), mount.Path("job")
	write := func(uid int, path string, data []byte) (err error) {
		asUser(t, uid, nil, func() { err = os.WriteFile(path, data, 0o644) })
		return err
	}
	expectErrno(t, "a write past the default", write(1000, mount.Path("big"), data), unix.EDQUOT)
	check(t, write(1001, mount.Path("bigger"), data))
	var accounts []map[string]json.RawMessage
	check(t, json.Unmarshal([]byte(bob.Must(t, "crfs", "quota", "--json", mount.Path("bigger"))), &accounts))
	own := accounts[0]
	expectEqual(t, "the account", fmt.Sprintf("%s %s %s %s %s", own["id"], own["bytes"], own["limit_bytes"], own["files"], own["limit_files"]), "1001 3145728 8388608 1 20")
	ann.Must(t, "rm", mount.Path("big"))

	// Together they are three times her quota, so her own must be evicted.
	for step := range 4 {
		dir := fmt.Sprint(job, "/", step)
		ann.Must(t, "mkdir", "-p", dir)
		check(t, write(1000, dir+"/data", data[step:][:3<<19]))
		ann.Must(t, "crfs", "commit", dir)
	}
	ann.Must(t, "crfs", "wait", job+"/3")
	says := func(user rig.Launch, want string, args ...string) {
		t.Helper()
		if got := user.Must(t, "crfs", args...); !strings.Contains(got, want) {
			t.Errorf("crfs %v printed %q, without %q", args, got, want)
		}
	}
	says(ann, "2 MiB (75%)", "quota", job)
	ann.Must(t, "rm", "-r", job)
	says(bob, "[]", "list", "--removed", "--json", job)
	says(ann, `"state": "removed"`, "list", "--removed", "--json", job)
	says(ann, "pruned 0 in all", "prune", "--older-than", "1d", job)
	says(ann, "would prune 4 in all: 6 MiB", "prune", "--dry-run", job)
	says(ann, "restored", "restore", job+"/1", mount.Path("back"))
	expectFile(t, mount.Path("back/data"), data[1:][:3<<19])
	says(ann, "pruned 3 in all", "prune", job)
	expectStatus(t, cmdline.BadUsage, "an age like", "prune", "--older-than", "soon", job)
	says(ann, "30d", "policy", "--prune-after", "30d", mount.Path("back"))
}

func TestAFileThatRetentionRemovedIsRestoredByItsOwnName(t *testing.T) {
	r := newRuled(t, rig.ServerOptions{Size: "32M", Args: []string{"--drain", testenv.Dir(t)}}, "--keep", "1")
	for _, name := range []string{"1.pt", "2.pt"} {
		r.put(name, "weights "+name)
		rig.Must(t, "crfs", "commit", r.path(name))
		rig.Must(t, "crfs", "wait", r.path(name))
	}
	rig.Eventually(t, "the first is removed", func() bool { return strings.Contains(rig.Must(t, "crfs", "list", "--removed", r.parent), "1.pt ") })
	rig.Must(t, "crfs", "restore", r.path("1.pt"), r.path("1.pt"))
	expectFile(t, r.path("1.pt"), []byte("weights 1.pt"))
}
