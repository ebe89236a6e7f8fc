package daemon

import (
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

const sampleFile = `store = "my stores/a"
size = "1.5T"
listen = ["tcp://:2049"]
lease = "10s"

[[export]]
name = "project"
allow = ["10.0.0.9/24", "10.1.0.7"]
quota = 4096
`

func load(t *testing.T, dir, text string) (Config, error) {
	path := filepath.Join(dir, "crfsd.toml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return LoadChecked(path, func(c Config) (Config, error) { return c, nil })
}

func TestLoadReadsTheSameHoweverTheFileWasSaved(t *testing.T) {
	dir := t.TempDir()
	want := Config{
		Store: dir + "/my stores/a", Size: 3 << 39, Listen: []string{"tcp://:2049"}, Lease: Duration{10 * time.Second},
		Exports: []Export{{Name: "project", Quota: 4096, Allow: []Network{{netip.MustParsePrefix("10.0.0.0/24")}, {netip.MustParsePrefix("10.1.0.7/32")}}}},
	}
	windows := strings.ReplaceAll(sampleFile, "\n", "\r\n")
	for _, text := range []string{sampleFile, windows, "\uFEFF" + windows, strings.TrimSpace(sampleFile)} {
		if got, err := load(t, dir, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %+v, %v", text, got, err)
		}
	}
}

func TestARelativeDrainStartsAtTheFilesDirectory(t *testing.T) {
	dir := t.TempDir()
	for written, want := range map[string]string{"copies": dir + "/copies", "s3://bucket/a": "s3://bucket/a"} {
		if got, err := parse(dir+"/crfsd.toml", []byte("[drain]\nlocation = '"+written+"'")); err != nil || got.Drain.Location != want {
			t.Errorf("%s gave %q, %v", written, got.Drain.Location, err)
		}
	}
}

func TestLoadNamesTheLineOfAMistake(t *testing.T) {
	for _, c := range []struct{ right, wrong, want string }{
		{"quota", "quotas", `line 9: there is no key "export.quotas"`},
		{"[[export]]", "[[exports]]", `line 6: there is no key "exports"`},
		{"1.5T", "1,5T", `line 2: "1,5T" is not a size`},
		{"4096", `"-1"`, `line 9: "-1" is not a size`},
		{`"10s"`, "10", `line 4: "10" is not a duration`},
		{"10.1.0.7", "10.1.0.*", `line 8: "10.1.0.*" is not a network`},
		{`"project"`, "project", "line 7: "},
		{`["tcp://:2049"]`, `"tcp://:2049"`, `line 3: listen takes a list of quoted strings in brackets`},
		{`["tcp://:2049"]`, `[2049]`, `line 3: listen takes a list of quoted strings in brackets`},
		{`"project"`, "7", "line 7: export.name takes one string, in quotes"},
		{"quota = 4096", `read_only = "yes"`, "line 9: export.read_only takes true or false"},
		{"quota = 4096", `copies = "2"`, "line 9: export.copies takes a whole number"},
		{"4096", "[1]", `line 9: export.quota takes a size`},
		{"quota = 4096", `user_quota = "1G"`, "line 9: export.user_quota takes a table, like [export.user_quota], with the keys bytes, files"},
		{"quota = 4096", `users = {ann = 5}`, "line 9: export.users"},
		{`lease = "10s"`, `drain = "/lustre"`, "line 4: drain takes a table, like [drain], with the keys location, rate"},
		{"[[export]]", "[[drain]]", "line 6: drain takes a table"},
		{"[[export]]", "[store2]", `line 6: there is no key`},
		{"4096", "-1", `line 9: export "project": the quota cannot be negative`},
		{"tcp://", "tpc://", "line 3: "},
		{`["tcp://:2049"]`, "[\n'tpc://:2049',\n]", "line 3: "},
		{"quota = 4096", "key_file = 'missing'\nquota = 4096", "line 9: read the key"},
		{"quota = 4096", "[[export]]\nname = 'project'\n\n", `line 10: export "project" is listed twice`},
		{`"10s"`, "\u00a0'10s'", "line 4: there is a character that is not ASCII"},
		{"store", "s\x00t\x00", "save it again as UTF-8"},
	} {
		if _, err := load(t, t.TempDir(), strings.Replace(sampleFile, c.right, c.wrong, 1)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %s: %v; want %s", c.wrong, err, c.want)
		}
	}
}

func TestThePackagedFilesAreValid(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(dir+"/cluster.key", []byte(strings.Repeat("k", 32)), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, joins := range map[string]bool{"crfsd.toml": false, "data.toml": true} {
		text, err := os.ReadFile("../../../packaging/" + name)
		if err != nil {
			t.Fatal(err)
		}
		config, err := load(t, dir, string(text))
		if err != nil || config.isDataServer() != joins {
			t.Errorf("%s gave %+v, %v", name, config, err)
		}
	}
}
