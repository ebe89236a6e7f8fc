package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestTheAlertRulesPassPromtool(t *testing.T) {
	t.Parallel()
	rig.Must(t, testenv.Program(t, "promtool", "prometheus"), "test", "rules", rig.SourceRoot(t)+"/test/testdata/alerts_test.yml")
}

// prometheus is the address of a real one.
type prometheus string

// startPrometheus has the shipped rules, without the minutes for which each waits.
func startPrometheus(t *testing.T, targets []string) prometheus {
	dir, address := testenv.TmpfsDir(t), loopbackAddress(t)
	rules, err := os.ReadFile(rig.SourceRoot(t) + "/packaging/monitoring/alerts.yml")
	check(t, err)
	putFile(t, dir+"/alerts.yml", regexp.MustCompile(`(?m)^ +for: .*\n`).ReplaceAll(rules, nil))
	putFile(t, dir+"/prometheus.yml", fmt.Appendf(nil, `
global: {scrape_interval: 1s, evaluation_interval: 250ms}
rule_files: [alerts.yml]
scrape_configs: [{job_name: crfsd, static_configs: [{targets: ["%s"]}]}]`, strings.Join(targets, `", "`)))
	rig.Launch{}.Start(t, testenv.Program(t, "prometheus", "prometheus"),
		"--config.file", dir+"/prometheus.yml", "--storage.tsdb.path", dir+"/data", "--web.listen-address", address)
	return prometheus(address)
}

// count returns how many series a query gives, which is none until Prometheus is ready.
func (p prometheus) count(t *testing.T, query string) int {
	t.Helper()
	response, err := http.Get("http://" + string(p) + "/api/v1/query?query=" + url.QueryEscape(query))
	if err != nil {
		return 0
	}
	defer func() { check(t, response.Body.Close()) }()
	if response.StatusCode == http.StatusServiceUnavailable {
		return 0
	}
	var answer struct {
		Error string
		Data  struct{ Result []json.RawMessage }
	}
	if check(t, json.NewDecoder(response.Body).Decode(&answer)); answer.Error != "" {
		t.Fatalf("%s: %s", query, answer.Error)
	}
	return len(answer.Data.Result)
}

func (p prometheus) await(t *testing.T, queries ...string) {
	t.Helper()
	for _, query := range queries {
		rig.Eventually(t, query+" gives a series", func() bool { return p.count(t, query) > 0 })
	}
}

func firing(alert string) string {
	return fmt.Sprintf(`ALERTS{alertstate="firing", alertname=~%q}`, alert)
}

// dashboardQueries returns them as Grafana sends them, with all of each variable chosen.
func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct{ Targets []struct{ Expr string } }
	}
	text, err := os.ReadFile(rig.SourceRoot(t) + "/packaging/monitoring/dashboard.json")
	check(t, err)
	check(t, json.Unmarshal(text, &dashboard))
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`).ReplaceAllString(variable.Query, `$1{$2!=""}`))
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$instance", ".*", "$export", ".*", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	expectAtLeast(t, "queries", len(queries), max(1, len(dashboard.Panels)))
	return queries
}

func TestPrometheusAnswersTheDashboardAndRaisesTheAlertsOfARealCluster(t *testing.T) {
	t.Parallel()
	targets := []string{loopbackAddress(t), loopbackAddress(t), loopbackAddress(t), loopbackAddress(t)}
	p, c, drain := startPrometheus(t, targets), rig.NewCluster(t), testenv.Dir(t)+"/drain"
	check(t, os.Mkdir(drain, 0o755))
	urls := []string{"tcp://" + loopbackAddress(t), "tcp://" + loopbackAddress(t)}
	for i := range urls {
		options := smallNames("--mirror", urls[1-i], "--drain", drain, "--quota", "1G", "--metrics", targets[i])
		options.Listen = urls[i : i+1]
		c.AddName(options)
	}
	primary, standby := settled(t, pairServer{Server: c.Names[0]}, pairServer{Server: c.Names[1]})
	for _, target := range targets[2:] {
		c.Add(smallData(t, "--metrics", target))
	}
	mount := rig.Mount(t, "--server", strings.Join(urls, ","))
	save := func(step string) {
		putFile(t, mount.Path(step+"/state"), testenv.Bytes(1, 4<<20))
		commitDir(t, mount.Path(step))
	}
	save("job/1")
	rig.Must(t, "crfs", "wait", mount.Path("job/1"))
	p.await(t, `sum(up) == 4`, `crfsd_export_evictable_bytes{export="/"} == 4 * 2^20`, `crfsd_export_written_bytes_total == 4 * 2^20`)
	p.await(t, dashboardQueries(t)...)
	p.await(t, "absent("+firing(".+")+")")
	_, metrics := httpGet(t, targets[slices.Index(c.Names, primary.Server)], "/metrics")
	rules, err := os.ReadFile(rig.SourceRoot(t) + "/packaging/monitoring/alerts.yml")
	check(t, err)
	for _, name := range regexp.MustCompile(`crfsd_\w+`).FindAllString(string(rules), -1) {
		if !strings.Contains(metrics, "# TYPE "+name+" ") {
			t.Errorf("a rule needs %s, which the server lacks", name)
		}
	}

	fillUp(t, mount.Path("hog"), syscall.ENOSPC)
	p.await(t, firing("CrfsStoreNearlyFull"))
	check(t, os.Remove(mount.Path("hog")))

	check(t, os.Rename(drain, drain+".away"))
	save("job/2")
	p.await(t, firing("CrfsDrainFailing"), `crfsd_export_undrained_bytes == 4 * 2^20`)

	for _, data := range c.Data {
		data.Kill()
	}
	p.await(t, firing("CrfsDataServerAway"), firing("CrfsServerDown"), `crfsd_export_unprotected_bytes == 4 * 2^20`)

	standby.Kill()
	p.await(t, firing("CrfsMirrorStale"))
	mount.Kill()
	primary.Kill()
}
