package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// configured returns a new configuration file, and the options of a server that reads it.
func configured(t *testing.T, text string) (path string, options rig.ServerOptions) {
	path = testenv.Dir(t) + "/crfsd.toml"
	putFile(t, path, []byte(text))
	return path, rig.ServerOptions{SquashRoot: true, Size: "64M", Args: []string{"--config", path}}
}

func TestAReloadAppliesWhatItCanAndNamesTheRest(t *testing.T) {
	t.Parallel()
	const first = "[[export]]\nname = 'a'\nquota = '1M'\n"
	path, options := configured(t, first)
	server := rig.Serve(t, options)
	mount, reload := rig.Mount(t, "--server", server.URL("tcp")+"/a"), []string{"reload", "--store", server.Store}
	expectCrfsd(t, 0, "^no setting has changed\n$", reload...)

	putFile(t, path, []byte("[[export]]\nname = 'a'\nquota = '2M'\nkey_file = 'missing'\n"))
	expectCrfsd(t, cmdline.BadUsage, "nothing was changed: .*crfsd.toml, line 4: read the key", reload...)
	server.Signal(syscall.SIGHUP)
	rig.Eventually(t, "SIGHUP is refused too", func() bool { return strings.Contains(server.Log(), `changed nothing" by=SIGHUP`) })
	if total := totalBytes(t, mount.Dir); total != 1<<20 {
		t.Fatalf("a bad file left a quota of %d", total)
	}

	putFile(t, path, []byte("lease = '9s'\ngrace = '30s'\n[limits]\nsessions = 1\nlocks = 262144\n"+strings.Replace(first, "1M", "3M", 1)))
	expectCrfsd(t, 0, `^applied limits.sessions\napplied export "a": quota\nlease needs a restart\n$`, reload...)
	expectRefusal(t, rig.Run(t, "crfs", "mount", "--foreground", "--server", server.URL("tcp"), rig.MountPoint(t)), "limit of 1 sessions")
	expectCrfsd(t, 0, "^lease needs a restart\n$", reload...)

	putFile(t, path, []byte(strings.Replace(first, "1M", "4M", 1)))
	server.Signal(syscall.SIGHUP)
	rig.Eventually(t, "SIGHUP raises the quota", func() bool { return totalBytes(t, mount.Dir) == 4<<20 })
}

func TestADryRunPrintsTheDefaultsThatAServerUses(t *testing.T) {
	t.Parallel()
	server := rig.Serve(t, rig.ServerOptions{Size: "32M", Lone: "only its settings matter"})
	var printed struct {
		Grace  string
		Limits map[string]int64
	}
	text := rig.Must(t, "crfsd", "serve", "--dry-run", "--store", server.Store, "--lease", "7s")
	check(t, json.Unmarshal([]byte(text), &printed))
	memory := fmt.Sprintf("memory=%q", size.Bytes(printed.Limits["memory_bytes"]))
	if printed.Grace != "7s" || slices.Contains(slices.Collect(maps.Values(printed.Limits)), 0) || !strings.Contains(server.Log(), memory) {
		t.Errorf("the dry run printed %s\nand the server logged %s", text, server.Log())
	}
}
