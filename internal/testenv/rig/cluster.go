package rig

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/cli/size"
	"github.com/crfs/crfs/internal/testenv"
)

// Clustered reports whether the suite runs on clusters, which CRFS_CLUSTER asks for.
func Clustered() bool { return os.Getenv("CRFS_CLUSTER") != "" }

// Cluster is a name server, or a pair of them, and data servers. Each is a Server
// that can be killed, restarted or destroyed by itself.
type Cluster struct {
	Names []*Server
	Data  []*Server // that have not been retired

	t        testing.TB
	dir, key string
	families []*family // of every data server that it has had
}

// NewCluster returns a cluster that has no server yet. Its data servers outlast
// all that the test starts later, whenever they are added.
func NewCluster(t testing.TB) *Cluster {
	c := &Cluster{t: t, dir: testenv.TmpfsDir(t), key: rand.Text() + rand.Text()}
	t.Cleanup(func() {
		for _, f := range c.families {
			f.end()
		}
	})
	return c
}

// ServeCluster starts a name server and data servers, and waits until all take writes.
func ServeCluster(t testing.TB, name ServerOptions, data ...ServerOptions) *Cluster {
	t.Helper()
	c := NewCluster(t)
	c.AddName(name)
	for _, options := range data {
		c.Add(options)
	}
	return c
}

// Name returns the name server, or the first of a pair.
func (c *Cluster) Name() *Server { return c.Names[0] }

// AddName starts a name server.
func (c *Cluster) AddName(options ServerOptions) {
	c.t.Helper()
	s := newServer(c.t, options)
	c.Enrol(s)
	s.start()
}

// Enrol makes a lone server the name server, from its next start.
func (c *Cluster) Enrol(s *Server) {
	s.Cluster, s.role, c.Names = c, c.keyFlag(s.Launch, c.newDir(s.Launch)), append(c.Names, s)
	if !s.KeepsData {
		s.role = append(s.role, "--no-data")
	}
}

// KeyFile returns a new copy of the key.
func (c *Cluster) KeyFile() string { return c.keyFlag(Launch{}, c.newDir(Launch{}))[1] }

// keyFlag gives a server's user a copy of the key, in dir.
func (c *Cluster) keyFlag(launch Launch, dir string) []string {
	path := filepath.Join(dir, "cluster.key")
	if err := os.WriteFile(path, []byte(c.key), 0o600); err != nil {
		c.t.Fatal(err)
	}
	return []string{"--cluster-key-file", OwnedBy(c.t, launch, path)}
}

// Add starts a data server, and waits until it has joined.
func (c *Cluster) Add(options ServerOptions) *Server {
	c.t.Helper()
	dir := c.newDir(options.Launch)
	var join []string
	for _, name := range c.Names {
		join = append(join, name.Listen...)
	}
	s := &Server{ServerOptions: options.filled(c.t, dir), family: &family{t: c.t}, Cluster: c}
	s.role = append(c.keyFlag(s.Launch, dir), "--join", strings.Join(join, ","))
	c.Data, c.families = append(c.Data, s), append(c.families, s.family)
	s.start()
	return s
}

func (c *Cluster) newDir(owner Launch) string {
	dir, err := os.MkdirTemp(c.dir, "")
	if err == nil {
		err = os.Chmod(dir, 0o755)
	}
	if err != nil {
		c.t.Fatal(err)
	}
	return OwnedBy(c.t, owner, dir)
}

// Retire runs "crfsd retire" with flags, requires that it succeeds, and destroys the data server.
func (c *Cluster) Retire(data *Server, flags ...string) {
	c.t.Helper()
	name := c.primary()
	name.Must(c.t, "crfsd", slices.Concat([]string{"retire", "--store", name.Store}, flags, data.Listen[:1])...)
	data.Kill()
	if err := os.RemoveAll(data.Store); err != nil { // the test may have destroyed it
		c.t.Fatal(err)
	}
	c.Data = slices.DeleteFunc(slices.Clone(c.Data), func(s *Server) bool { return s == data })
}

// Status is a server as "crfsd status" shows it.
type Status struct {
	ID          int      `json:"id"`
	State       string   `json:"state"`
	URLs        []string `json:"urls"`
	Domain      string   `json:"failure_domain"`
	Problem     string   `json:"problem"`
	TotalBytes  int      `json:"total_bytes"`
	FreeBytes   int      `json:"free_bytes"`
	StoredBytes int      `json:"stored_bytes"`
	Objects     int      `json:"objects"`
}

// Status returns what a server says of itself and then of its data servers, or
// nothing if it does not answer.
func (s *Server) Status() []Status {
	s.t.Helper()
	var status struct{ Servers []Status }
	if result := s.Run(unlogged{s.t}, "crfsd", "status", "--json", "--store", s.Store); result.Code == 0 {
		if err := json.Unmarshal([]byte(result.Stdout), &status); err != nil {
			s.t.Fatal(err)
		}
	}
	return status.Servers
}

// unlogged keeps a command that is polled out of a failed test's log.
type unlogged struct{ testing.TB }

func (unlogged) Failed() bool { return false }

func (c *Cluster) primary() *Server {
	c.t.Helper()
	at := 0
	Eventually(c.t, "a name server serves", func() bool {
		at = slices.IndexFunc(c.Names, func(name *Server) bool {
			status := name.Status()
			return len(status) > 0 && status[0].State == "active"
		})
		return at >= 0
	})
	return c.Names[at]
}

// StatusOf returns what the name server says of the latest store at a data server's address.
func (c *Cluster) StatusOf(data *Server) (found Status) {
	c.t.Helper()
	status := c.Name().Status()
	if len(c.Names) > 1 {
		status = c.primary().Status()
	}
	for _, s := range status {
		if slices.Equal(s.URLs, data.Listen) {
			found = s
		}
	}
	return found
}

// Await waits until the name server shows data servers in a state, such as "active" or "away".
func (c *Cluster) Await(state string, data ...*Server) {
	c.t.Helper()
	for _, s := range data {
		Eventually(c.t, fmt.Sprint(s.Process, " is ", state), func() bool { return c.StatusOf(s).State == state })
	}
}

// halves describes two data servers that together are like a lone one: on its
// kind of medium, and as large. Where it has a choice of transports, the first
// is reached by shared memory and the second by TCP.
func halves(t testing.TB, lone ServerOptions) (data []ServerOptions) {
	total, err := size.Parse(cmp.Or(lone.Size, defaultSize))
	if err != nil {
		t.Fatalf("say why the server is Lone, or give it a size: %v", err)
	}
	for i := range 2 {
		half := ServerOptions{Launch: lone.Launch, Size: fmt.Sprint(int64(total) / 2)}
		if lone.Store != "" {
			half.Store = fmt.Sprint(lone.Store, ".data", i)
		}
		if i == 1 && (lone.Listen == nil || strings.HasPrefix(lone.Listen[0], "tcp://")) {
			half.Listen = []string{fmt.Sprintf("tcp://127.0.0.1:%d", FreePort(t))}
		}
		data = append(data, half)
	}
	return data
}
