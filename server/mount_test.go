package server

import (
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/vfs"
)

func (r *nfsRig) mount(path string) (result nfs3.MountResult) {
	r.Helper()
	r.exchange(nfs3.MountProcedure(nfs3.MountProcMount), &nfs3.PathArgs{Path: path}, nil, &result)
	return result
}

func (r *nfsRig) mounts() string {
	var result nfs3.DumpResult
	r.exchange(nfs3.MountProcedure(nfs3.MountProcDump), &xdr.Void{}, nil, &result)
	return fmt.Sprint(result.Mounts)
}

func TestMountFindsExportsAndTheirDirectories(t *testing.T) {
	r := newNFSRig(t, Export{}, Export{Name: "jobs"}, Export{Name: "keyed", Key: []byte("sixteen-byte-key")})
	jobs := r.server.exports.All()[1].FS.Root()
	run, private := r.mkdir(nfs3.Where{Dir: jobs, Name: "run"}, 0o755), r.mkdir(r.at("private"), 0o700)
	inner := r.mkdir(nfs3.Where{Dir: private, Name: "inner"}, 0o777)
	r.create(r.at("file"), 0o755)
	for path, want := range map[string]vfs.Handle{
		"/": r.root, "": r.root, "/../..": r.root, "/jobs": jobs, "jobs//run/": run, "/jobs/run/..": jobs, "/private/inner": inner,
	} {
		result := r.mount(path)
		nfsEqual(t, "root of "+path, result.Root, want)
		nfsEqual(t, "flavours of "+path, fmt.Sprint(result.Flavors), "[1]")
	}
	for path, want := range map[string]nfs3.Status{
		"/missing": nfs3.ErrNoEnt, "/jobs/private": nfs3.ErrNoEnt, "/file": nfs3.ErrNotDir,
		"/keyed": nfs3.ErrAccess, "/private/inner": nfs3.ErrAccess, strings.Repeat("a/", nfs3.MaxPath/2-1) + "aa": nfs3.ErrNameTooLong,
	} {
		nfsEqual(t, "root mounts "+path, r.as(0).mount(path).Status, want)
	}
	nfsEqual(t, "an unauthorized peer", r.from("192.0.2.1:700").mount("/").Status, nfs3.ErrAccess)

	named := newNFSRig(t, Export{Name: "only"})
	named.mkdir(named.at("dir"), 0o755)
	nfsEqual(t, "the default export", named.mount("/").Root, named.root)
	nfsEqual(t, "a path without its export", named.mount("/dir").Status, nfs3.ErrNoEnt)
}

func TestMountListsOnlyWhatTheCallerMayUse(t *testing.T) {
	r := newNFSRig(t, Export{}, Export{Name: "open", Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}})
	remote := r.from("192.0.2.1:700")
	exportsOf := func(r *nfsRig) string {
		var result nfs3.ExportResult
		r.exchange(nfs3.MountProcedure(nfs3.MountProcExport), &xdr.Void{}, nil, &result)
		return fmt.Sprint(result.Exports)
	}
	nfsEqual(t, "exports", exportsOf(r), "[{/ [localhost]} {/open [localhost 192.0.2.0/24]}]")
	nfsEqual(t, "exports, from afar", exportsOf(remote), "[{/open [localhost 192.0.2.0/24]}]")
	nfsEqual(t, "exports, to an unauthorized peer", exportsOf(r.from("198.51.100.1:700")), "[]")

	r.mount("/")
	r.mount("/open")
	remote.mount("/open")
	nfsEqual(t, "mounts", r.mounts(), "[{127.0.0.1 /} {127.0.0.1 /open} {192.0.2.1 /open}]")
	nfsEqual(t, "mounts, from afar", remote.mounts(), "[{127.0.0.1 /open} {192.0.2.1 /open}]")
	r.exchange(nfs3.MountProcedure(nfs3.MountProcUnmount), &nfs3.PathArgs{Path: "/open/"}, nil, &xdr.Void{})
	nfsEqual(t, "after UMNT", r.mounts(), "[{127.0.0.1 /} {192.0.2.1 /open}]")
	remote.exchange(nfs3.MountProcedure(nfs3.MountProcUnmountAll), &xdr.Void{}, nil, &xdr.Void{})
	nfsEqual(t, "after UMNTALL", r.mounts(), "[{127.0.0.1 /}]")
}

func TestRefusedMountsDoNotFloodTheLog(t *testing.T) {
	var log strings.Builder
	r := newNFSRig(t).from("192.0.2.1:700")
	*r.server.log = *slog.New(slog.NewTextHandler(&log, nil))
	for range 10 * refusalsLogged {
		r.exchange(nfs3.MountProcedure(nfs3.MountProcMount), &nfs3.PathArgs{Path: "/"}, nil, new(nfs3.MountResult))
	}
	if lines := strings.Count(log.String(), "--allow"); lines < refusalsLogged || lines > 2*refusalsLogged {
		t.Errorf("%d refusals were logged", lines)
	}
}
