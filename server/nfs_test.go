package server

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/crfs/crfs/internal/rpc/nfs3"
	"github.com/crfs/crfs/internal/rpc/oncrpc"
	"github.com/crfs/crfs/internal/rpc/xdr"
	"github.com/crfs/crfs/internal/store/medium/sim"
	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/vfs"
	"github.com/crfs/crfs/persist"
)

func TestNFSServesEveryProcedure(t *testing.T) {
	r := newNFSRig(t)
	r.exchange(nfs3.Procedure(nfs3.ProcNull), &xdr.Void{}, nil, &xdr.Void{})
	samples := r.samples()
	nfsEqual(t, "procedures sampled", len(samples), nfs3.ProcCount-1)
	for _, s := range samples {
		args := xdr.Append(nil, s.args)
		nfsEqual(t, "short arguments", r.send(nfs3.Procedure(s.procedure), args[:len(args)-4], s.payload).refusal.Code, oncrpc.GarbageArgs)
		nfsEqual(t, "a payload of the wrong size", r.send(nfs3.Procedure(s.procedure), args, append(s.payload, 0)).refusal.Code, oncrpc.GarbageArgs)
		r.try(nfs3.OK, s)
	}
	nfsEqual(t, "an unknown procedure", r.send(nfs3.Procedure(nfs3.ProcCount), nil, nil).refusal.Code, oncrpc.ProcedureUnavailable)
}

func TestNFSAppliesExportRulesToEveryCall(t *testing.T) {
	r := newNFSRig(t, Export{Allow: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}})
	samples, rules := r.from("192.0.2.7:700").samples(), &r.config.Exports[0]
	reload := func() { nfsEqual(t, "the reload", r.server.Reload(r.config), nil) }
	for _, s := range samples {
		r.from("198.51.100.1:700").try(nfs3.ErrAccess, s)
	}
	rules.Key = []byte("sixteen-byte-key")
	reload()
	for _, s := range samples {
		r.try(nfs3.ErrAccess, s)
	}
	rules.Key, rules.ReadOnly = nil, true
	reload()
	for _, s := range samples {
		if s.mutates {
			r.try(nfs3.ErrROFS, s)
		} else {
			r.try(nfs3.OK, s)
		}
	}
	var access nfs3.AccessResult
	r.expect(nfs3.OK, nfs3.ProcAccess, &nfs3.AccessArgs{Handle: r.root, Rights: 0x3f}, &access)
	nfsEqual(t, "rights on a read-only export", access.Rights, nfs3.MayRead|nfs3.MayLookup)
}

func TestNFSSquashesRootAndStrangers(t *testing.T) {
	r := newNFSRig(t)
	secret := r.create(r.at("secret"), 0o600)
	root, anonymous := r.as(0), r.as(0)
	anonymous.auth.Sys = false
	for name, caller := range map[string]*nfsRig{"root": root, "anonymous": anonymous} {
		caller.expect(nfs3.ErrAccess, nfs3.ProcRead, &nfs3.RangeArgs{Handle: secret, Count: 1}, new(nfs3.ReadResult))
		nfsEqual(t, name+" makes files as", r.attr(caller.create(r.at(name), 0o644)).UID, 65534)
	}
}

func TestNFSKeepsExportsApart(t *testing.T) {
	r := newNFSRig(t, Export{Name: "a"}, Export{Name: "b"})
	file, other := r.create(r.at("file"), 0o644), nfs3.Where{Dir: r.server.exports.All()[1].FS.Root(), Name: "file"}
	r.expect(nfs3.ErrXDev, nfs3.ProcRename, &nfs3.RenameArgs{From: r.at("file"), To: other}, new(nfs3.RenameResult))
	r.expect(nfs3.ErrXDev, nfs3.ProcLink, &nfs3.LinkArgs{Handle: file, To: other}, new(nfs3.LinkResult))
	var parent nfs3.LookupResult
	r.expect(nfs3.OK, nfs3.ProcLookup, new(r.at("..")), &parent)
	nfsEqual(t, "the root's parent", parent.Handle, r.root)
	nfsEqual(t, "the two share a filesystem id", r.attr(r.root).FSID == r.attr(other.Dir).FSID, false)

	r.config.Exports = r.config.Exports[1:]
	r.cutPower()
	r.expect(nfs3.ErrStale, nfs3.ProcGetAttr, &nfs3.HandleArgs{Handle: file}, new(nfs3.GetAttrResult))
}

func TestNFSReportsWhatEachChangeDid(t *testing.T) {
	r := newNFSRig(t)
	for _, s := range r.samples() {
		if !s.mutates {
			continue
		}
		changed := s.args.Subject()
		if link, ok := s.args.(*nfs3.LinkArgs); ok {
			changed = link.To.Dir
		}
		before := r.attr(changed)
		r.try(nfs3.OK, s)
		after := r.attr(changed)
		want := nfs3.WCC{
			Before: nfs3.PreOp{Present: true, Size: before.Size, Mtime: before.Mtime, Ctime: before.Ctime},
			After:  nfs3.PostOp{Present: true, Attr: after},
		}
		nfsEqual(t, fmt.Sprint("procedure ", s.procedure), nfsWCCIn(s.result), want)
		nfsEqual(t, "ctime moves", after.Ctime > before.Ctime, true)
	}
	var refused nfs3.WCCResult
	r.expect(nfs3.ErrNoEnt, nfs3.ProcRemove, new(r.at("missing")), &refused)
	nfsEqual(t, "after a refusal", refused.WCC, nfs3.WCC{After: nfs3.PostOp{Present: true, Attr: r.attr(r.root)}})
}

func nfsWCCIn(result nfs3.Result) nfs3.WCC {
	switch result := result.(type) {
	case *nfs3.WCCResult:
		return result.WCC
	case *nfs3.WriteResult:
		return result.WCC
	case *nfs3.MakeResult:
		return result.Dir
	case *nfs3.RenameResult:
		return result.ToDir
	}
	return result.(*nfs3.LinkResult).Dir
}

func TestNFSCreateModes(t *testing.T) {
	r := newNFSRig(t)
	create := func(r *nfsRig, want nfs3.Status, args nfs3.CreateArgs) (result nfs3.MakeResult) {
		t.Helper()
		r.expect(want, nfs3.ProcCreate, &args, &result)
		return result
	}
	exclusive := nfs3.CreateArgs{Where: r.at("file"), Mode: nfs3.Exclusive, Verifier: 0xfedcba9876543210}
	file := create(r, nfs3.OK, exclusive).Handle
	r.cutPower()
	nfsEqual(t, "the same verifier after a power cut", create(r, nfs3.OK, exclusive).Handle, file)
	create(r.as(nfsTestUser+1), nfs3.ErrExist, exclusive)
	for _, flipped := range []nfs3.Verifier{1, 1 << 31, 1 << 32, 1 << 63} {
		create(r, nfs3.ErrExist, nfs3.CreateArgs{Where: exclusive.Where, Mode: nfs3.Exclusive, Verifier: exclusive.Verifier ^ flipped})
	}
	create(r, nfs3.ErrExist, nfs3.CreateArgs{Where: r.at("file"), Mode: nfs3.Guarded})

	r.write(nfs3.OK, file, 0, []byte("kept"), nfs3.FileSync)
	reused := create(r, nfs3.OK, nfs3.CreateArgs{Where: r.at("file"), Change: nfsMode(0o777)})
	nfsEqual(t, "an unchecked create of what exists", fmt.Sprintf("%s %o", r.contents(reused.Handle), reused.Attr.Mode), "kept 100600")
	create(r.as(nfsTestUser+1), nfs3.ErrAccess, nfs3.CreateArgs{Where: r.at("file"), Change: vfs.Change{Fields: vfs.SetSize}})
	nfsEqual(t, "size when it truncates", create(r, nfs3.OK, nfs3.CreateArgs{Where: r.at("file"), Change: vfs.Change{Fields: vfs.SetSize}}).Attr.Size, 0)
	r.mkdir(r.at("dir"), 0o755)
	create(r, nfs3.ErrExist, nfs3.CreateArgs{Where: r.at("dir")})

	first := vfs.Change{Fields: vfs.SetMode | vfs.SetSize | vfs.SetMtime | vfs.SetUID, Mode: 0o444, Size: 9, Mtime: 5, UID: 7}
	made := create(r, nfs3.OK, nfs3.CreateArgs{Where: r.at("new"), Change: first}).Attr
	nfsEqual(t, "first attributes", fmt.Sprintf("%o %d %d %d", made.Mode, made.Size, made.Mtime, made.UID), "100444 9 5 1000")
	r.expect(nfs3.ErrBadType, nfs3.ProcMknod, &nfs3.MknodArgs{Where: r.at("node"), Type: syscall.S_IFREG}, new(nfs3.MakeResult))
}

func TestNFSRefusesBadNames(t *testing.T) {
	r := newNFSRig(t)
	for name, want := range map[string]nfs3.Status{
		"a/b": nfs3.ErrInval, "a\x00b": nfs3.ErrInval, ".": nfs3.ErrExist, "..": nfs3.ErrExist, strings.Repeat("n", 256): nfs3.ErrNameTooLong,
	} {
		for _, mode := range []nfs3.CreateMode{nfs3.Unchecked, nfs3.Guarded, nfs3.Exclusive} {
			r.expect(want, nfs3.ProcCreate, &nfs3.CreateArgs{Where: r.at(name), Mode: mode}, new(nfs3.MakeResult))
		}
	}
	long := []byte(strings.Repeat("t", vfs.MaxLinkTarget+1))
	r.expect(nfs3.ErrNameTooLong, nfs3.ProcSymlink, &nfs3.SymlinkArgs{Where: r.at("link"), Length: uint32(len(long))}, new(nfs3.MakeResult), long...)
}

func TestNFSGuardedSetAttr(t *testing.T) {
	r := newNFSRig(t)
	file := r.create(r.at("file"), 0o644)
	args := &nfs3.SetAttrArgs{Handle: file, Change: nfsMode(0o600), Guarded: true, Ctime: r.attr(file).Ctime}
	r.expect(nfs3.OK, nfs3.ProcSetAttr, args, new(nfs3.WCCResult))
	args.Change.Mode = 0o666
	r.expect(nfs3.ErrNotSync, nfs3.ProcSetAttr, args, new(nfs3.WCCResult))
	nfsEqual(t, "mode", r.attr(file).Mode, syscall.S_IFREG|0o600)
}

func TestNFSLetsTheOwnerPassTheMode(t *testing.T) {
	r := newNFSRig(t)
	file, other := r.create(r.at("file"), 0o001), r.as(nfsTestUser+1)
	truncate := &nfs3.SetAttrArgs{Handle: file, Change: vfs.Change{Fields: vfs.SetSize | vfs.SetMtimeNow, Size: 4}}
	r.write(nfs3.OK, file, 0, []byte("program"), nfs3.Unstable)
	r.expect(nfs3.OK, nfs3.ProcSetAttr, truncate, new(nfs3.WCCResult))
	nfsEqual(t, "what the owner reads", r.contents(file), "prog")
	nfsEqual(t, "what one who may execute reads", other.contents(file), "prog")
	other.write(nfs3.ErrAccess, file, 0, []byte("x"), nfs3.Unstable)
	other.expect(nfs3.ErrAccess, nfs3.ProcSetAttr, truncate, new(nfs3.WCCResult))

	var access nfs3.AccessResult
	r.expect(nfs3.OK, nfs3.ProcAccess, &nfs3.AccessArgs{Handle: file, Rights: 0x3f}, &access)
	nfsEqual(t, "what the owner may open it for", access.Rights, 0)
}

func TestNFSKeepsWhatItCallsStable(t *testing.T) {
	for _, sizeBytes := range []int{100, 300_000} { // staged, and placed straight in the store
		r := newNFSRig(t)
		data := testenv.Bytes(1, sizeBytes)
		for stability := range nfs3.FileSync + 1 {
			file := r.create(r.at(fmt.Sprint(stability)), 0o644)
			before := r.attr(file)
			written := r.write(nfs3.OK, file, 0, data, stability)
			nfsEqual(t, "placed", r.server.Stats().NFS.PlacedWrites > 0, sizeBytes > 100)
			nfsEqual(t, "called stable", written.Stability == nfs3.FileSync, stability != nfs3.Unstable)
			var committed nfs3.CommitResult
			if stability == nfs3.Unstable {
				r.expect(nfs3.OK, nfs3.ProcCommit, &nfs3.RangeArgs{Handle: file}, &committed)
				nfsEqual(t, "verifier of the commit", committed.Verifier, written.Verifier)
			}
			r.cutPower()
			nfsEqual(t, "contents after a power cut", r.contents(file) == string(data), true)
			nfsEqual(t, "identity after a power cut", [2]uint64{r.attr(file).FSID, r.attr(file).Ino}, [2]uint64{before.FSID, before.Ino})
			r.expect(nfs3.OK, nfs3.ProcCommit, &nfs3.RangeArgs{Handle: file}, &committed)
			nfsEqual(t, "the verifier stayed", committed.Verifier == written.Verifier, false)
		}
	}
}

// The clock stands still, or the store could commit the write by itself first.
func TestNFSNeverCommitsOnAFailedMedium(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newNFSRig(t)
		file := r.create(r.at("file"), 0o644)
		r.write(nfs3.OK, file, 0, []byte("data"), nfs3.Unstable)
		r.medium.Inject(func(op sim.Op, _, _ int64) error {
			if op == sim.Fence {
				return errors.New("the device is gone")
			}
			return nil
		})
		r.expect(nfs3.ErrIO, nfs3.ProcCommit, &nfs3.RangeArgs{Handle: file}, new(nfs3.CommitResult))
		r.medium.Inject(nil)
		r.expect(nfs3.ErrIO, nfs3.ProcCommit, &nfs3.RangeArgs{Handle: file}, new(nfs3.CommitResult))
	})
}

func TestNFSReadsAndWritesAtTheEdges(t *testing.T) {
	r := newNFSRig(t)
	file := r.create(r.at("file"), 0o644)
	r.write(nfs3.OK, file, 2<<20, []byte("tail"), nfs3.Unstable)
	nfsEqual(t, "size after an empty write", r.write(nfs3.OK, file, 9<<20, nil, nfs3.FileSync).WCC.After.Size, 2<<20+4)
	r.write(nfs3.ErrFBig, file, math.MaxInt64, []byte("x"), nfs3.Unstable)
	r.write(nfs3.ErrFBig, file, math.MaxUint64, make([]byte, 100_000), nfs3.Unstable)
	r.write(nfs3.ErrIsDir, r.root, 0, []byte("x"), nfs3.Unstable)
	for _, c := range []struct {
		offset      uint64
		count, want uint32
		eof         bool
	}{
		{0, math.MaxUint32, 1 << 20, false}, {0, 0, 0, false}, {2 << 20, 3, 3, false}, {2 << 20, 4, 4, true},
		{2 << 20, 5, 4, true}, {3 << 20, 5, 0, true}, {math.MaxInt64 - 1, 5, 0, true}, {math.MaxUint64, 5, 0, true},
	} {
		var result nfs3.ReadResult
		data := r.expect(nfs3.OK, nfs3.ProcRead, &nfs3.RangeArgs{Handle: file, Offset: c.offset, Count: c.count}, &result)
		nfsEqual(t, fmt.Sprint(c), fmt.Sprint(len(data), result.Count, result.EOF), fmt.Sprint(c.want, c.want, c.eof))
	}
}

func TestNFSSaysLaterWhileRoomIsBeingMade(t *testing.T) {
	r := newNFSRig(t, Export{QuotaBytes: 1 << 20})
	old, file, data := r.create(r.at("old"), 0o644), r.create(r.at("file"), 0o644), make([]byte, 700<<10)
	r.write(nfs3.OK, old, 0, data, nfs3.FileSync)
	r.write(nfs3.ErrDQuot, file, 0, data, nfs3.FileSync)
	r.store.SetTier(roomIsComing{})
	again := r.repeating()
	again.write(nfs3.ErrJukebox, file, 0, data, nfs3.FileSync)
	r.expect(nfs3.OK, nfs3.ProcRemove, new(r.at("old")), new(nfs3.WCCResult))
	again.write(nfs3.OK, file, 0, data, nfs3.FileSync)
}

func TestNFSListingsFitAndResume(t *testing.T) {
	for procedure, plus := range map[uint32]bool{nfs3.ProcReadDir: false, nfs3.ProcReadDirPlus: true} {
		r := newNFSRig(t)
		dir := r.mkdir(r.at("dir"), 0o744)
		want := []string{".", ".."}
		for i := range 60 {
			want = append(want, fmt.Sprint(i, strings.Repeat("n", i*4)))
			r.create(nfs3.Where{Dir: dir, Name: want[len(want)-1]}, 0o644)
		}
		args, result := nfs3.ReadDirArgs{Plus: plus, Dir: dir, MaxBytes: 110}, nfs3.ReadDirResult{Plus: plus}
		r.expect(nfs3.ErrTooSmall, procedure, &args, &result)
		r.as(nfsTestUser+1).expect(nfs3.OK, procedure, &nfs3.ReadDirArgs{Plus: plus, Dir: dir, MaxBytes: 4096}, &result)
		nfsEqual(t, "a handle for one who may not search", result.Entries[2].Handle, "")
		nfsEqual(t, "the parent", result.Entries[1].Ino, r.attr(r.root).Ino)

		var got []string
		for args.MaxBytes, result.EOF = 300, false; !result.EOF; args.MaxBytes = 700 {
			r.expect(nfs3.OK, procedure, &args, &result)
			nfsEqual(t, "the reply fits", len(xdr.Append(nil, &result)) <= int(args.MaxBytes), true)
			for _, entry := range result.Entries {
				got, args.Cookie = append(got, entry.Name), entry.Cookie
				nfsEqual(t, "has a handle and attributes", entry.Handle != "" && entry.Attr.Ino == entry.Ino, plus)
				if len(got) > 2 { // as rm -r does
					r.expect(nfs3.OK, nfs3.ProcRemove, &nfs3.Where{Dir: dir, Name: entry.Name}, new(nfs3.WCCResult))
				}
			}
			if len(got) > 20 && len(got) < 25 {
				r.cutPower()
			}
		}
		slices.Sort(got)
		slices.Sort(want)
		nfsEqual(t, "names", fmt.Sprint(got), fmt.Sprint(want))
	}
}

// FuzzNFS requires one well-formed answer to any call, and no harm to the store.
func FuzzNFS(f *testing.F) {
	r := newNFSRig(f, Export{NoRootSquash: true})
	samples := r.samples()
	for _, s := range samples {
		// Handles differ from store to store, so an input names its first by number.
		rest := xdr.Append(nil, s.args)[len(xdr.Append(nil, &nfs3.HandleArgs{Handle: s.args.Subject()})):]
		f.Add(uint8(s.procedure-1), uint8(s.procedure-1), rest, s.payload)
	}
	f.Fuzz(func(t *testing.T, procedure, subject uint8, rest, payload []byte) {
		caller := r.as(uint32(len(rest) / 4 % 2 * nfsTestUser))
		caller.TB = t
		s := samples[int(procedure)%len(samples)]
		args := append(xdr.Append(nil, &nfs3.HandleArgs{Handle: samples[int(subject)%len(samples)].args.Subject()}), rest...)
		if x := caller.send(nfs3.Procedure(s.procedure), args, payload); x.refusal.Code == 0 {
			caller.must(xdr.Decode(x.results, s.result))
		}
		nfs3.ArgsPayloadAt(s.procedure, args)
		caller.send(nfs3.Procedure(uint32(procedure)), rest, payload)
		caller.send(nfs3.MountProcedure(uint32(procedure%8)), rest, nil)
		caller.must(r.store.Err())
	})
}

func TestNFSSeesWritesThatKeepTheFilesTimes(t *testing.T) {
	r := newNFSRig(t)
	file := r.create(r.at("file"), 0o644)
	export, err := r.store.ExportOf(file)
	r.must(err)
	native, born, err := export.Reopen(vfs.Cred{}, file, vfs.Write)
	r.must(err)
	write := func() nfs3.Attr {
		_, err := native.In(persist.Request{Time: born.Ctime + 1}).Write(vfs.NewBatch([]byte("x"), 0))
		r.must(err)
		return r.attr(file)
	}
	first, second := write(), write()
	nfsEqual(t, "mtime", second.Mtime, first.Mtime)
	nfsEqual(t, "ctime moves", second.Ctime > first.Ctime, true)

	var result nfs3.WCCResult
	args := &nfs3.SetAttrArgs{Handle: file, Change: nfsMode(0o600), Guarded: true, Ctime: first.Ctime}
	r.expect(nfs3.ErrNotSync, nfs3.ProcSetAttr, args, &result)
	args.Ctime = second.Ctime
	r.expect(nfs3.OK, nfs3.ProcSetAttr, args, &result)
	nfsEqual(t, "ctime before", result.WCC.Before.Ctime, second.Ctime)
}

// roomIsComing has a full store defer its writers.
type roomIsComing struct{ persist.Tier }

func (roomIsComing) Full(persist.Shortage) bool { return true }
