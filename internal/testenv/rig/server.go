package rig

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
)

// ServerOptions describes a crfsd. Its zero value is a small store on tmpfs,
// served on shm and on loopback TCP, with root not squashed.
type ServerOptions struct {
	Launch
	Store      string
	Size       string   // "none" passes no --size
	Listen     []string // URLs
	SquashRoot bool
	Rpcbind    bool // only where the test runs an rpcbind of its own
	Args       []string

	Lone      string // why this server stays alone when the suite runs on clusters
	KeepsData bool   // of a name server, which otherwise has --no-data
	Domain    string // the failure domain of a data server
}

// Server is a crfsd that can be killed and started again.
type Server struct {
	*Process
	ServerOptions
	*family
	Cluster *Cluster // nil for a lone server

	role []string // the flags that make it a name server or a data server
	// standsIn is set if the test asked for one server, and got a cluster.
	standsIn bool
}

// Serve starts a crfsd and waits until it is ready. If the suite runs on
// clusters, that is a name server with two data servers of half its size.
func Serve(t testing.TB, options ServerOptions) *Server {
	t.Helper()
	if Clustered() && options.Lone == "" {
		s := ServeCluster(t, options, halves(t, options)...).Name()
		s.standsIn = true
		return s
	}
	s := newServer(t, options)
	s.start()
	return s
}

// ServePair starts two servers that are told to mirror each other. If the suite runs on
// clusters they are its name server, and data says where the data servers run.
func ServePair(t testing.TB, a, b ServerOptions, data ...ServerOptions) (*Server, *Server) {
	t.Helper()
	if !Clustered() || a.Lone != "" {
		return Serve(t, a), Serve(t, b)
	}
	c := NewCluster(t)
	c.AddName(a)
	c.AddName(b)
	if data == nil {
		data = halves(t, a)
	}
	for _, options := range data {
		c.Add(options)
	}
	return c.Names[0], c.Names[1]
}

func newServer(t testing.TB, options ServerOptions) *Server {
	dir := OwnedBy(t, options.Launch, testenv.TmpfsDir(t))
	return &Server{ServerOptions: options.filled(t, dir), family: newFamily(t)}
}

const defaultSize = "256M"

// filled supplies the defaults, with files in dir.
func (o ServerOptions) filled(t testing.TB, dir string) ServerOptions {
	o.Store = cmp.Or(o.Store, filepath.Join(dir, "store"))
	o.Size = cmp.Or(o.Size, defaultSize)
	if o.Listen == nil {
		o.Listen = []string{"shm://" + filepath.Join(dir, "sock"), fmt.Sprintf("tcp://127.0.0.1:%d", FreePort(t))}
	}
	return o
}

// All returns the server and, if it is part of a cluster, the data servers.
func (s *Server) All() []*Server {
	if s.Cluster == nil {
		return []*Server{s}
	}
	return append([]*Server{s}, slices.DeleteFunc(slices.Clone(s.Cluster.Data), func(data *Server) bool { return data == s })...)
}

// whole returns all that the test takes to be this server.
func (s *Server) whole() []*Server {
	if s.standsIn {
		return s.All()
	}
	return []*Server{s}
}

// Restart kills the server if it runs, and starts it with its present options.
// A cluster that stands in for a lone server is restarted as a whole.
func (s *Server) Restart() {
	s.t.Helper()
	for _, server := range s.whole() {
		server.Kill()
	}
	for _, server := range s.whole() {
		server.start()
	}
}

// Relaunch is Restart of this one process, and does not wait until it is ready.
func (s *Server) Relaunch() {
	s.t.Helper()
	s.Kill()
	s.Process = s.Launch.start(s.family, "crfsd", s.commandLine()...)
}

// Destroy kills what Restart would, and deletes the stores.
func (s *Server) Destroy() {
	s.t.Helper()
	for _, server := range s.whole() {
		server.Kill()
		if err := os.Remove(server.Store); err != nil {
			s.t.Fatal(err)
		}
	}
}

// StopAndCheck stops the server and its data servers, and requires that their stores are sound.
func (s *Server) StopAndCheck() {
	s.t.Helper()
	for _, server := range s.All() {
		server.Stop()
		server.Must(s.t, "crfsd", "check", "--store", server.Store)
	}
}

func (s *Server) start() {
	s.t.Helper()
	s.Process = s.startReady(s.family, "crfsd", s.commandLine()...)
}

func (s *Server) commandLine() []string {
	args := append([]string{"serve", "--store", s.Store}, s.role...)
	if s.Size != "none" {
		args = append(args, "--size", s.Size)
	}
	for _, url := range s.Listen {
		args = append(args, "--listen", url)
	}
	if !s.Rpcbind {
		args = append(args, "--no-rpcbind")
	}
	if !s.SquashRoot && !slices.Contains(s.role, "--join") {
		args = append(args, "--no-root-squash")
	}
	if s.Domain != "" {
		args = append(args, "--failure-domain", s.Domain)
	}
	return append(args, s.Args...)
}

// URL returns the server's address for a scheme: "shm", "tcp" or "rdma".
func (s *Server) URL(scheme string) string {
	s.t.Helper()
	for _, url := range s.Listen {
		if strings.HasPrefix(url, scheme+"://") {
			return url
		}
	}
	s.t.Fatalf("the server does not listen on %s", scheme)
	return ""
}

// OwnedBy gives path to the user of launch, and returns it.
func OwnedBy(t testing.TB, launch Launch, path string) string {
	t.Helper()
	if launch.User != nil {
		if err := os.Chown(path, int(launch.User.Uid), int(launch.User.Gid)); err != nil {
			t.Fatal(err)
		}
	}
	return path
}

var (
	firstPort  = rand.Int32N(portCount)
	portsTried atomic.Int32
)

// Below the ephemeral range, so that no connection takes a port from a server
// that is restarting.
const lowestPort, portCount = 21000, 11000

// FreePort returns a loopback TCP port that is free, and never the same twice.
func FreePort(t testing.TB) int {
	t.Helper()
	for range 100 {
		port := lowestPort + int(firstPort+portsTried.Add(1))%portCount
		if canBind(port) && reserve(t, port) {
			return port
		}
	}
	t.Fatal("found no free port")
	return 0
}

// reserve keeps a port from the tests of other packages, which would find it free
// whenever its server is down.
func reserve(t testing.TB, port int) bool {
	claim, err := net.Listen("unix", fmt.Sprint("@crfs-test-port-", port))
	if err == nil {
		t.Cleanup(func() { _ = claim.Close() }) // it carried nothing
	}
	return err == nil
}

// canBind does not listen: a process that another test is starting would inherit
// the socket for a moment, and keep the port from its server.
func canBind(port int) bool {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	return errors.Join(
		syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1),
		syscall.Bind(fd, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}),
		syscall.Close(fd),
	) == nil
}
