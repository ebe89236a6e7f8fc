package e2e

import (
	"encoding/binary"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/rpc/crfsproto"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// posixSource is one way to make a mount.
type posixSource struct {
	name      string
	args      func(t *testing.T) []string
	writeback bool
	plainNFS  bool
}

func viaScheme(scheme string) func(t *testing.T) []string {
	return func(t *testing.T) []string {
		return []string{"--server", rig.Serve(t, rig.ServerOptions{}).URL(scheme)}
	}
}

func viaEmbedded(t *testing.T) []string {
	return []string{"--store", filepath.Join(testenv.TmpfsDir(t), "store"), "--size", "256M"}
}

func viaDir(t *testing.T) []string { return []string{"--dir", testenv.TmpfsDir(t)} }

func viaPlainNFS(t *testing.T) []string {
	return []string{"--server", hideCRFSProgram(t, rig.Serve(t, rig.ServerOptions{}).URL("tcp"))}
}

var (
	posixShm          = posixSource{name: "shm", args: viaScheme("shm")}
	posixShmWriteback = posixSource{name: "shm writeback", args: viaScheme("shm"), writeback: true}
	posixDir          = posixSource{name: "dir", args: viaDir}
	posixDirWriteback = posixSource{name: "dir writeback", args: viaDir, writeback: true}

	posixSources = []posixSource{
		posixShm, posixShmWriteback, posixDir, posixDirWriteback,
		{name: "tcp", args: viaScheme("tcp")},
		{name: "tcp writeback", args: viaScheme("tcp"), writeback: true},
		{name: "embedded", args: viaEmbedded},
		{name: "embedded writeback", args: viaEmbedded, writeback: true},
		{name: "plain NFSv3", args: viaPlainNFS, plainNFS: true},
	}
)

func (s posixSource) mount(t *testing.T, extra ...string) *rig.Mounted {
	t.Helper()
	if s.writeback {
		extra = append(extra, "--writeback")
	}
	return rig.Mount(t, append(s.args(t), extra...)...)
}

// freshDir makes a directory for one test, in which anyone may do anything.
func freshDir(t *testing.T, parent string) string {
	t.Helper()
	dir, err := os.MkdirTemp(parent, "case")
	check(t, err)
	check(t, os.Chmod(dir, 0o777))
	return dir
}

// hideCRFSProgram returns a URL at which a crfsd is only an NFSv3 server: calls
// to the CRFS program reach it under a number that it does not serve.
func hideCRFSProgram(t *testing.T, url string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { check(t, listener.Close()) })
	go func() {
		for {
			caller, err := listener.Accept()
			if err != nil {
				return
			}
			go relayRenumbered(caller, strings.TrimPrefix(url, "tcp://"))
		}
	}()
	return "tcp://" + listener.Addr().String()
}

func relayRenumbered(caller net.Conn, address string) {
	defer func() { _ = caller.Close() }()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer func() { _ = server.Close() }()
	go func() {
		_, _ = io.Copy(caller, server)
		_ = caller.Close()
	}()
	// A record's mark, and a call's XID, direction, RPC version and program.
	var start [20]byte
	for err == nil {
		if _, err = io.ReadFull(caller, start[:]); err != nil {
			return
		}
		if binary.BigEndian.Uint32(start[16:]) == crfsproto.Program {
			binary.BigEndian.PutUint32(start[16:], crfsproto.Program+1)
		}
		if _, err = server.Write(start[:]); err == nil {
			_, err = io.CopyN(server, caller, int64(binary.BigEndian.Uint32(start[:])&^(1<<31))-16)
		}
	}
}
