package link_test

import (
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/rpc/link"
)

var goodURLs = map[string]link.URL{
	"rdma://a:1/x":                    {Scheme: "rdma", Host: "a", Port: 1, Export: "x"},
	"rdma://a":                        {Scheme: "rdma", Host: "a", Port: 20049, DefaultPort: true},
	"TCP://a/":                        {Scheme: "tcp", Host: "a", Port: 2049, DefaultPort: true},
	"tcp://[::1]":                     {Scheme: "tcp", Host: "::1", Port: 2049, DefaultPort: true},
	"tcp://:0":                        {Scheme: "tcp"},
	"tcp://[::1]:7/a/b/?mountport=20": {Scheme: "tcp", Host: "::1", Port: 7, Export: "a/b", MountPort: 20},
	"shm:///run/my job.sock":          {Scheme: "shm", Socket: "/run/my job.sock"},
	"shm:///s?export=a%26b":           {Scheme: "shm", Socket: "/s", Export: "a&b"},
}

func TestParse(t *testing.T) {
	for text, want := range goodURLs {
		if got, err := link.Parse(text); err != nil || got != want {
			t.Errorf("%s: got %#v, %v", text, got, err)
		}
	}
}

func TestParseNamesTheFault(t *testing.T) {
	for text, want := range map[string]string{
		"":                                   "no scheme",
		"host:2049":                          "no scheme",
		"nfs://host":                         `"nfs" is unknown`,
		"tcp://":                             "no host",
		"tcp://::1":                          "brackets",
		"tcp://a:65536":                      "65535",
		"tcp://a:":                           "not a number",
		"tcp://a?export=x":                   `no option "export"`,
		"tcp://a?mountport=1&mountport=2":    "twice",
		"shm:///.":                           "absolute path",
		"shm://s.sock":                       "absolute path",
		"shm:///s?mountport=1":               `no option "mountport"`,
		"shm:///" + strings.Repeat("x", 107): "at most 107",
		"tcp://a,":                           "no scheme",
	} {
		_, err := link.ParseList(text)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%q: got %v, want one line with %q", text, err, want)
		}
	}
}

func TestParseListKeepsOrder(t *testing.T) {
	urls, err := link.ParseList("rdma://a:1, tcp://b:2")
	if err != nil || len(urls) != 2 || urls[0].String() != "rdma://a:1" || urls[1].String() != "tcp://b:2" {
		t.Errorf("got %v, %v", urls, err)
	}
}

func FuzzParse(f *testing.F) {
	for text := range goodURLs {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		u, err := link.Parse(text)
		if err != nil {
			return
		}
		u.DefaultPort = false
		if again, err := link.Parse(u.String()); err != nil || again != u {
			t.Errorf("%q is %#v, which prints as %q and then is %#v, %v", text, u, u, again, err)
		}
	})
}
