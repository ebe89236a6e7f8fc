//go:build compat

package compat

import (
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

var schemes = []string{"tcp", "shm"}

// makeNameServer restarts a server as today's, and gives it two data servers.
func makeNameServer(t *testing.T, server *rig.Server) {
	server.Stop()
	server.Launch = today
	cluster := rig.NewCluster(t)
	cluster.Enrol(server)
	server.Restart()
	for range 2 {
		cluster.Add(rig.ServerOptions{Size: "64M"})
	}
}

func expectOnDataServers(t *testing.T, server *rig.Server, wantBytes int) {
	t.Helper()
	storedBytes := 0
	for _, data := range server.Cluster.Data {
		storedBytes += server.Cluster.StatusOf(data).StoredBytes
	}
	if storedBytes < wantBytes*9/10 { // a file may begin on the name server
		t.Errorf("the data servers hold %d bytes of %d", storedBytes, wantBytes)
	}
}

func TestClientsAndServersOfEitherAge(t *testing.T) {
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		key := testenv.Dir(t) + "/key"
		release.Must(t, "crfsd", "keygen", key)
		serve := func(t *testing.T, launch rig.Launch) *rig.Server {
			return rig.Serve(t, rig.ServerOptions{Launch: launch, Size: "64M", Args: []string{"--key-file", key}})
		}
		mount := func(t *testing.T, launch rig.Launch, url string) *rig.Mounted {
			return launch.Mount(t, "--server", url, "--key-file", key)
		}
		server := serve(t, release)
		released := useCheckpoints(t, release, mount(t, release, server.URL("shm")), server)

		for _, c := range []struct {
			name           string
			client, server rig.Launch
			cluster        bool
		}{{"released client", release, today, false}, {"released server", today, release, false}, {"released client of a cluster", release, today, true}} {
			for _, scheme := range schemes {
				t.Run(c.name+" over "+scheme, func(t *testing.T) {
					server := serve(t, c.server)
					if c.cluster {
						makeNameServer(t, server)
					}
					mounts := [2]*rig.Mounted{mount(t, c.client, server.URL(scheme)), mount(t, c.server, server.URL(scheme))}
					for i, name := range []string{"a", "b"} {
						writer, reader := mounts[i], mounts[1-i]
						putTree(t, writer.Path(name), uint64(i))
						expectTree(t, reader.Path(name), uint64(i))
						job := hold(t, writer.Path(name, "held"))
						expectHeld(t, reader.Path(name, "held"))
						job.finish()
						expectReleased(t, reader.Path(name, "held"))
					}
					expectKept(t, released, useCheckpoints(t, c.client, mounts[0], server))
					if c.cluster {
						expectOnDataServers(t, server, 2*largeBytes)
					}
					mounts[0].Unmount()
				})
			}
		}

		// An upgraded package leaves the old mount running, and a container may bring an old crfs.
		for _, c := range []struct {
			name           string
			command, mount rig.Launch
		}{{"released mount", today, release}, {"released commands", release, today}, {"nothing released", today, today}} {
			t.Run(c.name, func(t *testing.T) {
				server := serve(t, today)
				mounted := mount(t, c.mount, server.URL("shm"))
				expectKept(t, released, useCheckpoints(t, c.command, mounted, server))
				c.command.Must(t, "crfs", "umount", mounted.Dir)
				expectEqual(t, "the mount's exit code", mounted.Wait().Code, 0)
			})
		}
	})
}

func TestAServerIsUpgradedUnderItsMounts(t *testing.T) {
	eachRelease(t, func(t *testing.T, release rig.Launch) {
		for _, scheme := range schemes {
			t.Run(scheme, func(t *testing.T) {
				upgradeUnderAMount(t, release, scheme, func(server *rig.Server) {
					server.Stop()
					server.Launch = today
					server.Restart()
				})
			})
			t.Run(scheme+" to a name server", func(t *testing.T) {
				server := upgradeUnderAMount(t, release, scheme, func(server *rig.Server) { makeNameServer(t, server) })
				expectOnDataServers(t, server, 2*largeBytes)
				server.StopAndCheck()
			})
		}
	})
}

func upgradeUnderAMount(t *testing.T, release rig.Launch, scheme string, upgrade func(*rig.Server)) *rig.Server {
	server := rig.Serve(t, rig.ServerOptions{Launch: release, Size: "64M"})
	mount := release.Mount(t, "--server", server.URL(scheme))
	putTree(t, mount.Path("before"), 1)
	job := hold(t, mount.Path("held"))

	upgrade(server)

	other := today.Mount(t, "--server", server.URL(scheme))
	expectHeld(t, other.Path("held"))
	job.finish()
	expectReleased(t, other.Path("held"))
	expectTree(t, mount.Path("before"), 1)
	expectTree(t, other.Path("before"), 1)
	putTree(t, mount.Path("after"), 2)
	expectTree(t, other.Path("after"), 2)
	putTree(t, other.Path("today"), 3)
	expectTree(t, mount.Path("today"), 3)
	mount.Unmount()
	other.Unmount()
	return server
}
