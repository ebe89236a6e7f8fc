//go:build compat

package compat

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestCommandsAndFlags(t *testing.T) {
	t.Parallel()
	eachRelease(t, func(t *testing.T, release rig.Launch) { expectKept(t, flagsOf(t, release), flagsOf(t, today)) })
}

// The help has two spaces or more between a flag's spellings and its meaning.
var flagLine = regexp.MustCompile(`(?m)^   (--\S+(?: \S+)*)  `)

func flagsOf(t *testing.T, launch rig.Launch) facts {
	found := facts{}
	launch.Env = []string{"SHELL=sh"}
	addFlags := func(command ...string) {
		_, options, _ := strings.Cut(ask(t, launch, command[0], append(command[1:], "--help")...).Stdout, "OPTIONS:")
		lines := flagLine.FindAllStringSubmatch(options, -1)
		if len(lines) == 0 {
			t.Fatalf("found no flag in the help of %s", command)
		}
		for _, line := range lines {
			spellings, _, repeats := strings.Cut(line[1], " [")
			for spelling := range strings.SplitSeq(spellings, ", ") {
				flag, _, takesValue := strings.Cut(spelling, " ")
				found.add("%s has %s (takes a value: %t)", command, flag, takesValue)
				if repeats {
					found.add("%s takes %s more than once", command, flag)
				}
			}
		}
	}
	for _, program := range []string{"crfs", "crfsd"} {
		addFlags(program)
		for command := range strings.FieldsSeq(ask(t, launch, program, "--generate-bash-completion").Stdout) {
			found.add("%s has the command %s", program, command)
			if command != "help" && command != "h" {
				addFlags(program, command)
			}
		}
	}
	return found
}

// TestConfigurationKeys takes the keys from the struct tags in the released
// crfsd, and finds by trial which table each belongs to and what it takes.
func TestConfigurationKeys(t *testing.T) {
	t.Parallel()
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		program, err := os.ReadFile(release.Bin + "/crfsd")
		check(t, err)
		untried := map[string]bool{}
		for _, tag := range regexp.MustCompile(`toml:"(\w+)"`).FindAllSubmatch(program, -1) {
			untried[string(tag[1])] = true
		}
		keys, dir := slices.Sorted(maps.Keys(untried)), testenv.Dir(t)
		release.Must(t, "crfsd", "keygen", dir+"/key")
		url, address := `"shm://`+dir+`/sock"`, fmt.Sprint("127.0.0.1:", rig.FreePort(t))
		values := []string{`"64M"`, `"7s"`, `7`, `true`, `"key"`, url, "[" + url + "]", `["127.0.0.0/8"]`, `["http://` + address + `"]`}

		released, now, everyKey := facts{}, facts{}, regexp.MustCompile("")
		try := func(key, setting string) rig.Result {
			text := setting
			for needed, value := range map[string]string{"store": `"store"`, "mirror": `"shm://` + dir + `/mirror"`} {
				if !strings.HasPrefix(setting, needed+" =") {
					text = needed + " = " + value + "\n" + text
				}
			}
			putFile(t, dir+"/crfsd.toml", []byte(text))
			args := []string{"serve", "--dry-run", "--config", dir + "/crfsd.toml"}
			before := ask(t, release, "crfsd", args...)
			if before.Code == 0 {
				delete(untried, key)
				label := fmt.Sprintf("the dry run of %q", setting)
				released.addJSON(t, label, before.Stdout, everyKey)
				after := ask(t, today, "crfsd", args...)
				if after.Code != 0 {
					t.Fatalf("%s failed: %s", label, after.Stderr)
				}
				now.addJSON(t, label, after.Stdout, everyKey)
				// The release printed a zero where the default applies, which is now shown.
				maps.DeleteFunc(released, func(fact string, _ bool) bool {
					return strings.HasSuffix(fact, " = 0") || strings.HasSuffix(fact, " = 0s")
				})
			}
			return before
		}
		tables := []string{""}
		for _, key := range keys {
			for _, table := range []string{"[[" + key + "]]\n", "[" + key + "]\n"} {
				if try(key, table).Code == 0 {
					tables = append(tables, table)
					break
				}
			}
		}
		for _, table := range tables {
			for _, key := range keys {
				for _, value := range values {
					if strings.Contains(try(key, table+key+" = "+value).Stderr, "there is no key") {
						break
					}
				}
			}
		}
		if len(untried) > 0 {
			t.Errorf("the release took none of the values for %v; add one that fits", untried)
		}
		expectKept(t, released, now)
	})
}

func TestExitCodesJSONAndMetrics(t *testing.T) {
	eachRelease(t, func(t *testing.T, release rig.Launch) { expectKept(t, operate(t, release), operate(t, today)) })
}

// operate does what an operator does, in good times and bad.
func operate(t *testing.T, launch rig.Launch) facts {
	launch.Dir = testenv.TmpfsDir(t)
	s := &script{t: t, launch: launch, facts: facts{}, steady: regexp.MustCompile(`\.(state|whole|repaired|workload|unit|check|damage\[\]\.path)$`)}
	s.names = map[string]string{"EMPTY": rig.MountPoint(t), "CLOSED": fmt.Sprint("tcp://127.0.0.1:", rig.FreePort(t))}
	s.run(0, "crfs manual")
	s.run(0, "crfs mount-helper -- CLOSED EMPTY -f -o ro,allow_other,pool_size=16M,_netdev")
	s.run(2, "crfs dismount")
	s.run(2, "crfs mount --store new --size lots EMPTY")
	s.run(3, "crfs mount --foreground --server CLOSED EMPTY")
	s.run(1, "crfs umount EMPTY")
	s.run(1, "crfs latest EMPTY")
	s.run(1, "crfs doctor --json --server CLOSED")
	// Large enough for the CPU time, which is left out if it is zero, to reach a clock tick.
	s.run(0, "crfs bench --json --alone --size 128M --rounds 1 --workloads large,read,fsync .")
	s.run(2, "crfsd serve")
	s.run(0, "crfsd keygen key")
	s.run(1, "crfsd keygen key")
	s.run(0, "crfsd format --json --store store --size 64M")
	s.run(1, "crfsd format --store store")
	s.run(1, "crfsd info --store key")

	serverMetrics := newMonitored(t)
	server := rig.Serve(t, rig.ServerOptions{Launch: launch, Store: launch.Dir + "/store", Size: "none", Args: []string{serverMetrics.flag(), "--drain", testenv.Dir(t)}})
	s.run(6, "crfsd check --repair --store store")
	var mount *rig.Mounted
	var mountMetrics monitored
	for seed, source := range [][]string{
		{"dir", "--dir", testenv.TmpfsDir(t)},
		{"store", "--store", "embedded", "--size", "64M"},
		{"shm", "--server", server.URL("shm")},
		{"tcp", "--server", server.URL("tcp")},
	} {
		if mount != nil {
			mount.Unmount()
		}
		mountMetrics = newMonitored(t)
		mount = launch.Mount(t, append(source[1:], mountMetrics.flag())...)
		putTree(t, mount.Path(source[0]), uint64(seed))
		expectTree(t, mount.Path(source[0]), uint64(seed))
		s.names["MOUNT"] = mount.Dir
		s.run(0, "crfs stats --json --interval 1ms MOUNT")
		s.facts.addMetrics(t, "a mount of "+source[0], mountMetrics)
	}
	putFile(t, mount.Path("job/step/data"), []byte("drained"))
	s.run(0, "crfs commit MOUNT/job/step")
	s.run(0, "crfs wait --json MOUNT/job/step")
	s.run(0, "crfs list --json MOUNT/job")
	s.facts.addMetrics(t, "a server", serverMetrics)
	job := hold(t, mount.Path("held"))
	s.run(6, "crfs umount MOUNT")
	job.finish()

	server.Stop()
	s.run(3, "crfs latest --timeout 100ms MOUNT/job")
	s.run(0, "crfs stats --json --interval 1ms MOUNT")
	s.facts.addMetrics(t, "a mount without its server", mountMetrics)
	s.run(0, "crfs umount --force MOUNT")
	s.run(0, "crfsd info --json --store store")
	s.run(0, "crfsd check --json --store store")
	damage(t, server.Store, testenv.Bytes(3, 200)[100:])
	s.run(5, "crfsd check --json --store store")
	s.run(0, "crfsd check --json --repair --store store")

	primary, mirror := servePair(t, launch, "shm")
	s.facts.addMetrics(t, "a primary", primary.metrics)
	s.facts.addMetrics(t, "a mirror", mirror.metrics)
	s.names["MOUNT"], s.names["PRIMARY"], s.names["MIRROR"] = launch.Mount(t, "--server", primary.Listen[0]).Dir, primary.Store, mirror.Store
	s.run(0, "crfs stats --json --interval 1ms MOUNT")
	mirror.Stop()
	s.run(0, "crfsd detach --store PRIMARY")
	s.run(0, "crfsd demote --yes --store MIRROR")
	return s.facts
}

// useCheckpoints does what a job's script does, with the crfs that launch runs.
// The server has no drain, so that no state depends on timing.
func useCheckpoints(t *testing.T, launch rig.Launch, mount *rig.Mounted, server *rig.Server) facts {
	job := mount.Path("job")
	s := &script{t: t, launch: launch, facts: facts{}, names: map[string]string{"JOB": job}}
	s.steady = regexp.MustCompile(`\.(path|name|state|files|bytes|size|crc32c|whole|keep|prune_drain|commit_on\w*)$`)
	expectLatest := func(want string) {
		t.Helper()
		rig.Eventually(t, want+" is the latest", func() bool { return ask(t, launch, "crfs", "latest", job).Stdout == job+"/"+want+"\n" })
	}
	putTree(t, job+"/first", 100)
	s.run(4, "crfs latest --json JOB")
	s.run(4, "crfs verify JOB/first")
	s.run(1, "crfs commit JOB/absent")
	s.run(0, "crfs commit --json JOB/first")
	expectEqual(t, "a checkpoint refuses a write", os.IsPermission(os.WriteFile(job+"/first/small", nil, 0)), true)
	s.run(0, "crfs verify --json --manifest JOB/first")
	s.facts.add("the manifest is %q", s.run(0, "crfs verify --manifest JOB/first"))
	s.run(1, "crfs wait JOB/first")
	s.run(0, "crfs restore --json JOB/first JOB/work")
	expectTree(t, job+"/work", 100)

	writer := hold(t, job+"/work/held")
	s.run(6, "crfs commit --wait 10ms JOB/work")
	s.run(0, "crfs commit --json --snapshot JOB/work JOB/snapshot")
	expectFile(t, job+"/snapshot/held", []byte("before"))
	writer.finish()
	s.run(0, "crfs commit --wait 1m JOB/work")
	expectLatest("work")
	s.run(0, "crfs uncommit --json JOB/work")
	expectLatest("snapshot")

	s.run(0, "crfs policy --json --keep 9 --commit-on done --commit-on-rename step-* JOB")
	putFile(t, job+"/marked/new", nil)
	check(t, os.Rename(job+"/marked/new", job+"/marked/done"))
	expectLatest("marked")
	last := testenv.Bytes(101, 100_000)
	putFile(t, job+"/new/data", last)
	check(t, os.Rename(job+"/new", job+"/step-1"))
	expectLatest("step-1")
	s.run(0, "crfs policy --json JOB")
	s.run(0, "crfs list --json JOB")

	damage(t, server.Store, last[5000:5064])
	s.run(5, "crfs verify --json JOB/step-1")
	s.run(5, "crfs restore JOB/step-1 JOB/again")
	s.run(0, "crfs latest --json --verify --set-aside JOB")
	s.run(0, "crfs policy --json --keep 1 JOB")
	rig.Eventually(t, "retention removes the oldest", func() bool {
		_, err := os.Stat(job + "/first")
		return os.IsNotExist(err)
	})
	s.run(0, "crfs policy --json --clear JOB")
	s.run(0, "crfs stats JOB")
	return s.facts
}
