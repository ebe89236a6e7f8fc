package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/crfs/crfs/internal/cli/cmdline"
	"github.com/crfs/crfs/internal/cli/daemon"
	"github.com/crfs/crfs/internal/store/cluster"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func smallNames(args ...string) rig.ServerOptions { return rig.ServerOptions{Size: "32M", Args: args} }

func smallData(t *testing.T, args ...string) rig.ServerOptions {
	return rig.ServerOptions{Size: "64M", Listen: []string{"tcp://" + loopbackAddress(t)}, Args: args}
}

func serverStatus(t *testing.T, store string) (status daemon.Status) {
	t.Helper()
	check(t, json.Unmarshal([]byte(rig.Must(t, "crfsd", "status", "--json", "--store", store)), &status))
	return status
}

func expectCrfsd(t *testing.T, code cmdline.ExitCode, pattern string, args ...string) {
	t.Helper()
	if result := rig.Run(t, "crfsd", args...); result.Code != int(code) || !regexp.MustCompile(pattern).MatchString(result.Stdout+result.Stderr) {
		t.Errorf("crfsd %q gave %+v; want %d and %q", args, result, code, pattern)
	}
}

func TestMistakesWithAClusterGetOneLineAndChangeNothing(t *testing.T) {
	t.Parallel()
	dir, mnt := testenv.TmpfsDir(t), rig.MountPoint(t)
	ours, theirs := rig.ServeCluster(t, smallNames(), smallData(t)), rig.ServeCluster(t, rig.ServerOptions{Size: "16M"}, rig.ServerOptions{Size: "16M"})
	names, data, other, foreign := ours.Name(), ours.Data[0], theirs.Name(), theirs.Data[0]
	lone := rig.Serve(t, rig.ServerOptions{Size: "32M", Lone: "it is the mistake"})
	mount := rig.Mount(t, "--server", other.URL("tcp"))
	check(t, os.WriteFile(mount.Path("f"), testenv.Bytes(1, 1<<20), 0o644))
	mount.Unmount()
	for name, server := range map[string]*rig.Server{"names": other, "objects": foreign} {
		server.Stop()
		check(t, os.Rename(server.Store, filepath.Join(dir, name)))
	}
	// A store is large, so each command is held to the one that it names.
	stores := func(args []string) map[string]uint32 {
		if at := slices.Index(args, "--store") + 1; at > 0 && (args[at] == "names" || args[at] == "objects") {
			return fingerprint(t, filepath.Join(dir, args[at]))
		}
		return nil
	}
	self := "tcp://" + loopbackAddress(t)
	const fresh, keyed = "crfsd serve --store new --size 32M --listen SELF", " --cluster-key-file KEY"
	const joined = fresh + keyed + " --join NAMES"
	words := strings.NewReplacer("MNT", mnt, "SELF", self, "WRONG", theirs.KeyFile(), "KEY", ours.KeyFile(), "LONE_STORE", lone.Store, "NAMES_STORE", names.Store,
		"DATA_STORE", data.Store, "LONE", lone.URL("tcp"), "NAMES", names.URL("tcp"), "DATA", data.URL("tcp"))

	for _, c := range []struct {
		command string
		code    int
		want    string
	}{
		{fresh + " --join NAMES --cluster-key-file WRONG", 2, "the same --cluster-key-file"},
		{fresh + " --join NAMES --cluster-key-file absent", 2, "absent.*crfsd keygen"},
		{fresh + " --join NAMES", 2, "needs --cluster-key-file"},
		{fresh + keyed + " --join LONE", 2, "not part of a cluster"},
		{fresh + keyed + " --join DATA", 2, "must name a name server"},
		{fresh + keyed + " --join SELF", 2, "where this server listens"},
		{fresh + keyed + " --join NAMES/project", 2, "names an export"},
		{fresh + keyed + " --key-file KEY", 2, "a key of its own"},
		{fresh + keyed + " --advertise SELF", 2, "give --join too"},
		{fresh + " --no-data", 2, "cluster key"},
		{joined + " --allow 127.0.0.0/8", 2, "on the name server"},
		{joined + " --drain copies", 2, "on the name server"},
		{joined + " --mirror LONE", 2, "on the name server"},
		{joined + " --failover-timeout 1s", 2, "on the name server"},
		{joined + " --advertise localhost:2050", 2, "no scheme"},
		{joined + " --advertise tcp://0.0.0.0:2050", 2, "cannot be dialled"},
		{joined + " --advertise tcp://localhost", 2, "names no port"},
		{joined + " --dry-run", 0, `"join": \[\s+"tcp://`},
		{"crfsd serve --store names --listen SELF --join NAMES" + keyed, 2, "holds a namespace"},
		{"crfsd serve --store objects --listen SELF --join NAMES" + keyed, 2, "belongs to cluster"},
		{"crfsd serve --store objects --listen SELF", 1, "serve it with --join"},
		{"crfsd serve --store names --listen SELF", 1, "serve it with --cluster-key-file"},
		{"crfsd info --store objects", 0, `data server +1, of`},
		{"crfs mount --server DATA MNT", 1, "mount its name server"},
		{"crfsd status --store names", 3, "no crfsd serves"},
		{"crfsd status --store new", 1, "check the path"},
		{"crfsd retire --store NAMES_STORE", 2, "SERVER is missing"},
		{"crfsd retire --store NAMES_STORE 7", 2, "no data server"},
		{"crfsd retire --store NAMES_STORE 0", 2, "the name server itself"},
		{"crfsd retire --store DATA_STORE 1", 1, "beside its name server, .*tcp://"},
		{"crfsd retire --store LONE_STORE 1", 1, "lone server"},
		{"crfsd check --store LONE_STORE", 6, "in use by another process"},
		{"crfsd check --store NAMES_STORE --repair", 6, "in use by another process"},
		{"crfsd check --store DATA_STORE", 6, "beside its name server"},
		{"crfsd detach --store LONE_STORE", 6, "without --mirror"},
	} {
		args := strings.Fields(words.Replace(c.command))
		before := stores(args)
		result := rig.Launch{Dir: dir}.Run(t, args[0], args[1:]...)
		if result.Code != c.code || strings.Count(result.Stderr, "\n") != min(c.code, 1) || !regexp.MustCompile(c.want).MatchString(result.Stdout+result.Stderr) {
			t.Errorf("%s gave %+v; want %d and %q", c.command, result, c.code, c.want)
		}
		if entries, err := os.ReadDir(dir); err != nil || len(entries) != 2 || !maps.Equal(before, stores(args)) || isMounted(mnt) {
			t.Fatalf("%s changed something: %v, %v", c.command, entries, err)
		}
	}
	if servers := names.Status(); len(servers) != 2 || servers[1].State != "active" {
		t.Errorf("the cluster has become %+v", servers)
	}

	t.Run("another user", func(t *testing.T) {
		testenv.Root(t)
		result := rig.Launch{User: rig.Nobody}.Run(t, "crfsd", "retire", "--store", names.Store, "1")
		expectRefusal(t, result, "only from root and its own user")
	})
}

func TestADataServerSaysWhyItIsNotInUse(t *testing.T) {
	t.Parallel()
	c, dir, metrics, closed := rig.ServeCluster(t, smallNames()), testenv.TmpfsDir(t), loopbackAddress(t), "tcp://"+loopbackAddress(t)
	names := c.Name()
	names.Stop()
	text, err := os.ReadFile(c.KeyFile())
	check(t, err)
	check(t, os.WriteFile(dir+"/windows.key", fmt.Appendf(nil, "\uFEFF%s\r\n\r\n", bytes.TrimSpace(text)), 0o600))
	config := dir + "/data.toml"
	check(t, os.WriteFile(config, fmt.Appendf(nil, "store = 'store'\nsize = '32M'\ncluster_key_file = 'windows.key'\nfailure_domain = 'rack 4'\n"+
		"listen = ['tcp://%s']\nadvertise = ['%s']\njoin = ['%s']\nmetrics = '%s'\n", loopbackAddress(t), closed, names.URL("tcp"), metrics), 0o600))
	expectHealth := func(want string) {
		t.Helper()
		if code, body := httpGet(t, metrics, "/healthz"); code != http.StatusServiceUnavailable || !strings.Contains(body, want) {
			t.Errorf("/healthz gave %d, %q; want %q", code, body, want)
		}
	}

	data := rig.Launch{}.Start(t, "crfsd", "serve", "--config", config)
	awaitPrinted(t, data, "waiting for the name server")
	expectCrfsd(t, 0, `(?s)name server +`+names.URL("tcp")+`.* starting .*waiting for the name server: cannot reach`, "status", "--config", config)
	expectHealth("waiting for the name server")
	data.Stop()

	names.Restart()
	data = rig.Launch{}.Start(t, "crfsd", "serve", "--config", config)
	awaitPrinted(t, data, "check --advertise")
	expectHealth("check --advertise")
	expectCrfsd(t, 0, `(?s)\n1 +away .* rack 4 .*server 1: cannot reach `+closed, "status", "--store", names.Store)
	expectCrfsd(t, 0, "data server 1 is retired\n", "retire", "--store", names.Store, closed)
	if code := data.Wait().Code; code != 0 {
		t.Errorf("the retired server exited with %d", code)
	}
	expectCrfsd(t, cmdline.BadUsage, "has been retired", "serve", "--config", config)
}

func TestARetirementOutlastsItsCommandAndARestart(t *testing.T) {
	t.Parallel()
	c := rig.ServeCluster(t, smallNames(), smallData(t))
	names, leaving := c.Name(), c.Data[0]
	mount, kept := rig.Mount(t, "--server", names.URL("tcp")), testenv.Bytes(1, 12<<20)
	check(t, os.WriteFile(mount.Path("kept"), kept, 0o644))
	expectCrfsd(t, cmdline.Failed, "add a server", "retire", "--store", names.Store, "127.0.0.1")
	staying := c.Add(smallData(t))
	c.Await("active", staying)
	expectCrfsd(t, cmdline.BadUsage, "data server 1 or 2", "retire", "--store", names.Store, "127.0.0.1")

	var job errgroup.Group
	var done atomic.Bool
	defer done.Store(true)
	job.Go(func() (err error) {
		for err == nil && !done.Load() {
			err = os.WriteFile(mount.Path("job"), kept[:1<<20], 0o644)
		}
		return err
	})
	rig.Eventually(t, "the job shows in the rates", func() bool {
		return serverStatus(t, staying.Store).Servers[0].WriteRate > 0 && serverStatus(t, names.Store).Servers[2].WriteRate > 0
	})

	staying.Pause() // so nothing can move yet
	retire := func() *rig.Process {
		command := rig.Launch{}.Start(t, "crfsd", "retire", "--store", names.Store, leaving.URL("tcp"))
		awaitPrinted(t, command, "emptying data server 1")
		return command
	}
	command := retire()
	command.Signal(syscall.SIGINT)
	expectRefusal(t, command.Wait(), "still being retired")
	if state := serverStatus(t, names.Store).Servers[1].State; state != cluster.Retiring {
		t.Fatalf("without its command, the server is %s", state)
	}
	command = retire()
	names.Kill()
	awaitPrinted(t, command, "waiting for the name server")
	staying.Signal(syscall.SIGCONT)
	names.Restart()
	if result := command.Wait(); result.Code != 0 || result.Stdout != "data server 1 is retired\n" {
		t.Fatalf("retire: %+v", result)
	}
	done.Store(true)
	check(t, job.Wait())
	if code := leaving.Wait().Code; code != 0 {
		t.Errorf("the retired server exited with %d", code)
	}
	mount.Remount()
	expectFile(t, mount.Path("kept"), kept)
	expectFile(t, mount.Path("job"), kept[:1<<20])
	expectCrfsd(t, 0, "extents and objects agree", "check", "--store", names.Store)
}

func TestTheOperatorSeesWhichDataServerIsAway(t *testing.T) {
	t.Parallel()
	namesAddress, dataAddress := loopbackAddress(t), loopbackAddress(t)
	c := rig.ServeCluster(t, smallNames("--metrics", namesAddress), smallData(t, "--metrics", dataAddress))
	names, data := c.Name(), c.Data[0]
	mount, content := rig.Mount(t, "--server", names.URL("tcp")), testenv.Bytes(1, 8<<20)
	check(t, os.WriteFile(mount.Path("f"), content, 0o644))
	if stats := statsOf(t, mount.Dir); stats["remote_data_servers_connections"].Value != 1 || stats["remote_data_servers_written_bytes_total"].Value < 4<<20 {
		t.Errorf("stats are %v", stats)
	}
	awaitPage := func(address, path, want string) {
		t.Helper()
		rig.Eventually(t, path+" says "+want, func() bool {
			_, body := httpGet(t, address, path)
			return strings.Contains(body, want)
		})
	}
	awaitPage(namesAddress, "/metrics", "\ncrfsd_server_cluster_servers 1\n")
	awaitPage(dataAddress, "/metrics", "\ncrfsd_data_server_id 1\n")
	awaitPage(dataAddress, "/healthz", "ok\n")

	mount.Remount()
	data.Kill()
	reader := rig.Launch{}.Start(t, "cat", mount.Path("f"))
	awaitPage(namesAddress, "/healthz", "server 1 is away")
	awaitPage(namesAddress, "/metrics", "\ncrfsd_server_cluster_servers_away 1\n")
	rig.Eventually(t, "crfs stats names the server", func() bool { return strings.Contains(statsOf(t, mount.Dir)["problem"].Text, "server 1 is away") })
	expectCrfsd(t, cmdline.Unreachable, `"error": "list the objects of server 1`, "check", "--json", "--store", names.Store)
	expectCrfsd(t, cmdline.Failed, "is away.*--force", "retire", "--store", names.Store, "1")

	data.Restart()
	if reader.Wait().Stdout != string(content) {
		t.Error("the reader that waited did not get the file")
	}
	awaitPage(namesAddress, "/healthz", "ok\n")

	data.Kill()
	c.Await("away", data)
	expectCrfsd(t, 0, `is retired, without \S+ MiB that files need`, "retire", "--store", names.Store, "1", "--force")
	expectCrfsd(t, cmdline.Damaged, `"missing": [1-9]`, "check", "--json", "--store", names.Store)
}

func TestDoctorNamesADataServerThatOnlyTheNameServerReaches(t *testing.T) {
	t.Parallel()
	testenv.Root(t)
	names := rig.ServeCluster(t, smallNames(), smallData(t)).Name()
	doctor := []string{"doctor", "--server", names.URL("shm")}
	if output := rig.Must(t, "crfs", doctor...); !regexp.MustCompile(`ok +data-servers .* 1 of 1`).MatchString(output) {
		t.Errorf("beside the servers:\n%s", output)
	}
	if output := newNetHost(t).Must(t, "crfs", doctor...); !regexp.MustCompile(`warn +data-servers .*relay for server 1`).MatchString(output) {
		t.Errorf("on a host with no network:\n%s", output)
	}
}

func TestAPairOfNameServersKeepsItsDataServersThroughAFailover(t *testing.T) {
	t.Parallel()
	c, endpoint, peer := rig.NewCluster(t), "http://"+loopbackAddress(t), "http://"+loopbackAddress(t)
	rig.Launch{}.Start(t, testenv.Program(t, "etcd", "etcd-server"), "--data-dir", testenv.TmpfsDir(t), "--logger", "zap", "--log-level", "error",
		"--listen-client-urls", endpoint, "--advertise-client-urls", endpoint,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	urls := []string{"tcp://" + loopbackAddress(t), "tcp://" + loopbackAddress(t)}
	for i := range urls {
		options := smallNames("--mirror", urls[1-i], "--etcd", endpoint, "--failover-timeout", "2s")
		options.Listen = urls[i : i+1]
		c.AddName(options)
	}
	c.Add(smallData(t))
	mount, content := rig.Mount(t, "--server", strings.Join(urls, ",")), testenv.Bytes(1, 12<<20)
	check(t, os.WriteFile(mount.Path("before"), content, 0o644))
	primary, standby := settled(t, pairServer{Server: c.Names[0]}, pairServer{Server: c.Names[1]})
	expectCrfsd(t, 0, `(?s)mirror +standby.*\n0 +standby`, "status", "--store", standby.Store)
	expectCrfsd(t, cmdline.Failed, "beside the primary", "retire", "--store", standby.Store, "1")

	primary.Kill()
	check(t, os.WriteFile(mount.Path("after"), content, 0o644))
	c.Add(smallData(t))
	c.Await("active", c.Data...)
	if status := standby.Status(); len(status) != 3 || status[1].StoredBytes < 16<<20 {
		t.Errorf("after the failover: %+v", status)
	}
	mount.Remount()
	expectFile(t, mount.Path("before"), content)
	expectFile(t, mount.Path("after"), content)
	expectCrfsd(t, 0, "extents and objects agree", "check", "--store", standby.Store)
}
